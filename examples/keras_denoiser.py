"""Train an opening and a closing with `fit` to remove salt-and-pepper noise from an image, on any Keras back end."""

import keras
import numpy as np
import skimage.data
from skimage.util import random_noise, view_as_blocks

from vicinal.keras import Closing2D, Opening2D


def main(epochs=10):
    """Return the mean absolute error on the held-out patches, before and after training."""
    keras.utils.set_random_seed(0)
    clean = view_as_blocks(skimage.data.astronaut() / np.float32(255), (32, 32, 3)).reshape(-1, 32, 32, 3)
    noisy = random_noise(clean, "s&p", rng=0, amount=0.1)
    model = keras.Sequential([keras.Input((None, None, 3)), Opening2D(3), Closing2D(3)])
    model.compile(keras.optimizers.Adam(0.01), "mean_absolute_error")
    before = model.evaluate(noisy[1::2], clean[1::2], verbose=0)
    model.fit(noisy[::2], clean[::2], batch_size=16, epochs=epochs, verbose=0)
    return before, model.evaluate(noisy[1::2], clean[1::2], verbose=0)


if __name__ == "__main__":
    print("mean absolute error: {:.4f} with flat boxes, {:.4f} with the learned elements".format(*main()))
