"""A small network that removes salt-and-pepper noise, trained with NumPy alone."""

from collections.abc import Iterator
from typing import NamedTuple

import autograd.numpy as anp
import numpy as np
from skimage import color, data, filters, metrics, util

import vicinal as vc

NOISE_FRACTION = 0.3  # of the pixels, which are set to black or white
_TRAINING_PHOTOGRAPHS = ("camera", "chelsea", "coffee", "coins", "rocket", "brick", "gravel")
_CHANNEL_COUNT, _BATCH_SIZE, _PATCH_SIZE = 32, 8, 32
_PEAK_LEARNING_RATE = 6e-3


def _load_photograph(name: str) -> np.ndarray:
    image = getattr(data, name)()
    return util.img_as_float32(color.rgb2gray(image) if image.ndim == 3 else image)


def _add_noise(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return util.random_noise(images, "s&p", rng=random, amount=NOISE_FRACTION).astype(np.float32)


def _predict(noisy: np.ndarray, *weights: np.ndarray) -> np.ndarray:
    """A convolution, a top-hat transform that isolates the outliers, and two convolutions that cancel them."""
    first, first_bias, erosion_heights, dilation_heights, second, second_bias, last = weights
    features = vc.conv2d(4 * noisy - 2, first, padding="same", bias=first_bias, activation="relu")
    outliers = features - vc.dilation2d(vc.erosion2d(features, erosion_heights), dilation_heights)
    mixed = vc.conv2d(outliers, second, padding="same", bias=second_bias, activation="relu")
    return noisy + vc.conv2d(mixed, last, padding="same")


class Network:
    def __init__(self) -> None:
        self._random = random = np.random.default_rng(0)

        def make_filter(in_channels: int, out_channels: int, gain: float = 1) -> np.ndarray:
            return random.normal(0, gain * (2 / (9 * in_channels)) ** 0.5, (3, 3, in_channels, out_channels))

        def make_heights() -> np.ndarray:
            return random.uniform(-2, 0, (3, 3, _CHANNEL_COUNT))

        bias = np.zeros(_CHANNEL_COUNT)
        weights = (
            make_filter(1, _CHANNEL_COUNT),
            bias,
            make_heights(),
            make_heights(),
            make_filter(_CHANNEL_COUNT, _CHANNEL_COUNT),
            bias,
            make_filter(_CHANNEL_COUNT, 1, 0.05),
        )
        self.weights = [weight.astype(np.float32) for weight in weights]

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return _predict(image[..., None], *self.weights)[..., 0].clip(0, 1)

    def train(self, steps: int) -> Iterator[float]:
        """Run Adam, yielding the recent training PSNR after each step."""
        photographs = [_load_photograph(name) for name in _TRAINING_PHOTOGRAPHS]
        means, squares = ([np.zeros_like(weight) for weight in self.weights] for _ in range(2))
        running_error = 0.0
        for step in range(1, steps + 1):
            error, gradients = self._compute_gradients(
                np.stack([self._sample_patch(photographs) for _ in range(_BATCH_SIZE)])
            )
            learning_rate = _PEAK_LEARNING_RATE * min(step / 50, 1 - (step - 1) / steps)
            for weight, gradient, mean, square in zip(self.weights, gradients, means, squares):
                mean += 0.1 * (gradient - mean)
                square += 0.01 * (gradient * gradient - square)
                weight -= learning_rate * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
            running_error += (error - running_error) / min(step, 50)
            yield -10 * np.log10(running_error)

    def _sample_patch(self, photographs: list[np.ndarray]) -> np.ndarray:
        photograph = photographs[self._random.integers(len(photographs))]
        top, left = self._random.integers(np.subtract(photograph.shape, _PATCH_SIZE))
        patch = np.rot90(
            photograph[top : top + _PATCH_SIZE, left : left + _PATCH_SIZE, None], int(self._random.integers(4))
        )
        return 1 - patch if self._random.random() < 0.5 else patch

    def _compute_gradients(self, clean: np.ndarray) -> tuple[float, list[np.ndarray]]:
        noisy = _add_noise(clean, self._random)
        return vc.value_and_grads(lambda *weights: anp.mean((_predict(noisy, *weights) - clean) ** 2))(self.weights)


class Evaluation(NamedTuple):
    clean: np.ndarray
    images: dict[str, np.ndarray]

    def compute_psnr(self, image: np.ndarray) -> float:
        return metrics.peak_signal_noise_ratio(self.clean, image, data_range=1)


def evaluate_on_unseen_photograph(network: Network) -> Evaluation:
    """Compare `network` with the median filter whose size gives the highest PSNR on this photograph."""
    evaluation = Evaluation(_load_photograph("astronaut"), {})
    noisy = _add_noise(evaluation.clean, np.random.default_rng(1))
    medians = {size: filters.median(noisy, np.ones((size, size), bool)) for size in (3, 5, 7)}
    size = max(medians, key=lambda size: evaluation.compute_psnr(medians[size]))
    return evaluation._replace(
        images={"noisy input": noisy, f"median filter, {size}×{size}": medians[size], "trained network": network(noisy)}
    )
