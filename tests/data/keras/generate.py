"""Writes this directory's files. They were made with vicinal 0.2.0, and must stay as that version saved them."""

from pathlib import Path

import keras
import numpy as np

import vicinal as vc
from vicinal import keras as layers

DIRECTORY = Path(__file__).parent


def build_model():
    """A model with every layer class, and one output per branch."""
    image, volume = keras.Input((6, 5, 2)), keras.Input((2, 4, 3, 3))
    cloud = features, positions, neighbors = (
        keras.Input((7, 2)),
        keras.Input((7, 3)),
        keras.Input((7, 3), dtype="int32"),
    )
    first = {"data_format": "channels_first"}
    outputs = [
        layers.Dilation2D(3, 2, [(0, 1), (2, 0)], footprint=vc.diamond(1))(image),
        layers.Erosion2D((2, 3), padding="valid", dilation_rate=(2, 1))(image),
        layers.Opening2D(2, kernel_constraint="non_neg")(image),
        layers.Closing2D(3)(image),
        layers.Dilation3D(2, **first)(volume),
        layers.Erosion3D(2, strides=(2, 1, 1), **first)(volume),
        layers.Opening3D(2, **first)(volume),
        layers.Closing3D(2, **first)(volume),
        layers.FlexConv(3, "relu", kernel_regularizer="l2")(*cloud),
        layers.FlexConvTranspose(2, use_bias=False)(*cloud, centers=positions / 2),
        layers.FlexPool()(features, neighbors),
    ]
    return keras.Model([image, volume, *cloud], outputs)


def write_files():
    model, generator = build_model(), np.random.default_rng(0)
    model.set_weights([generator.standard_normal(weight.shape) for weight in model.weights])
    inputs = [generator.standard_normal((1, *x.shape[1:]), np.float32) for x in model.inputs[:-1]]
    inputs.append(vc.knn(inputs[-1], 3)[0])
    model.save(DIRECTORY / "model.keras")
    model.save_weights(DIRECTORY / "model.weights.h5")
    np.savez(DIRECTORY / "inputs.npz", *inputs)
    np.savez(DIRECTORY / "outputs.npz", *model.predict(inputs, verbose=0))


if __name__ == "__main__":
    write_files()
