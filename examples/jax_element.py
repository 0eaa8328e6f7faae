"""Recover the structuring element that a photograph was dilated by, from the photograph and the result."""

import jax
import jax.numpy as jnp
from skimage import data

import vicinal as vc


@jax.jit
def update_heights(heights, image, target):
    gradient = jax.grad(lambda heights: jnp.square(vc.dilation2d(image, heights) - target).mean())(heights)
    return heights - 3 * gradient


def main(steps=300):
    """Return the maximum absolute error of the heights, before and after training."""
    image = jnp.asarray(data.astronaut()[::4, ::4] / 255, jnp.float32)
    true_heights = -0.2 * jax.random.uniform(jax.random.key(0), (3, 3, 3))
    target, heights = vc.dilation2d(image, true_heights), jnp.zeros_like(true_heights)
    for _ in range(steps):
        heights = update_heights(heights, image, target)
    return float(abs(true_heights).max()), float(abs(heights - true_heights).max())


if __name__ == "__main__":
    print("maximum error {:.4f} before training, {:.4f} after".format(*main()))
