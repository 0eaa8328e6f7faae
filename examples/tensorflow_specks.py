"""Learn the opening that removes bright impulse noise from an image, with a GradientTape inside tf.function."""

import numpy as np
import skimage.data
import tensorflow as tf

import vicinal as vc


def main(steps=150):
    """Return the mean absolute error on the held-out lower half, before and after training."""
    clean = skimage.data.camera()[::2, ::2, None].astype(np.float32) / 255
    noisy = np.where(np.random.default_rng(0).random(clean.shape) < 0.1, 1, clean)
    (x, test_x), (y, test_y) = np.split(noisy, 2), np.split(clean, 2)
    heights = tf.Variable(tf.zeros((5, 5, 1)))

    def compute_error(x, y):
        return tf.reduce_mean(tf.abs(vc.opening(x, heights) - y))

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            loss = compute_error(x, y)
        heights.assign_sub(tape.gradient(loss, heights))

    before = float(compute_error(test_x, test_y))
    for _ in range(steps):
        train_step()
    return before, float(compute_error(test_x, test_y))


if __name__ == "__main__":
    print("mean absolute error: {:.4f} with a flat box, {:.4f} with the learned element".format(*main()))
