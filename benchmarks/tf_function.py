"""TensorFlow: a dilation's training step against `tf.nn.dilation2d`, and call times relative to NumPy arrays.

"In a model" means that a matrix product precedes the call. In a graph, `tf.timestamp` before and after the call
times it, which excludes the fixed overhead of `tf.function`.
"""

import tensorflow as tf

import vicinal as vc
from benchmarks.adapters import CallAfterSetup, compare_with_numpy
from benchmarks.harness import BenchmarkCase, format_shape, make_random_array, run_cases
from benchmarks.morphology import WORKLOADS


def _make_training_step(dilate, x, target, initial_heights):
    """The step computes both gradients of a squared error, as a hidden layer does, and updates the heights."""
    heights = tf.Variable(initial_heights)

    @tf.function(input_signature=[tf.TensorSpec((None, *x.shape[1:]))] * 2)
    def train_step(x, target):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = dilate(x, heights)
        dx, dheights = tape.gradient(y, [x, heights], y - target)
        heights.assign_sub(1e-9 * dheights)
        return dx, dheights

    return lambda: train_step(x, target)


def _dilate_with_tensorflow(x, heights):
    return tf.nn.dilation2d(x, heights, [1] * 4, "SAME", "NHWC", [1] * 4)


def _generate_cases():
    for shape, kernel_size in WORKLOADS:
        operands = (
            tf.constant(make_random_array(*shape)),
            tf.constant(make_random_array(*shape)),
            make_random_array(kernel_size, kernel_size, shape[-1]),
        )
        ours, peer = (_make_training_step(dilate, *operands) for dilate in (vc.dilation2d, _dilate_with_tensorflow))
        label = f"{format_shape(shape)} k={kernel_size}"
        yield BenchmarkCase("dilation training step", label, {"tf.function": ours}, {"tensorflow": peer})


class _CallTimedInGraph(CallAfterSetup):
    def __call__(self):
        self.times.append(float(self.call()[0]))


def _make_calls(function, arrays, constants, dy):
    *inputs, dy = (tf.experimental.dlpack.from_dlpack(array.__dlpack__()) for array in (*arrays, *constants, dy))
    matrix = tf.ones((256, 256))

    def compute_gradients(dy, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs[: len(arrays)])
            y = function(*inputs)
        return y, tape.gradient(y, inputs[: len(arrays)], dy)

    @tf.function
    def model(matrix, *inputs):
        product = matrix @ matrix
        with tf.control_dependencies([product]):
            start = tf.timestamp()
        with tf.control_dependencies([start]):
            y = function(*inputs)
        with tf.control_dependencies([y]):
            return tf.timestamp() - start, product, y

    traced, traced_gradients = tf.function(function), tf.function(compute_gradients)
    return {
        ("forward", "eager"): lambda: function(*inputs),
        ("forward", "eager in a model"): CallAfterSetup(lambda: matrix @ matrix, lambda: function(*inputs)),
        ("forward", "tf.function"): lambda: traced(*inputs),
        ("forward", "tf.function in a model"): _CallTimedInGraph(None, lambda: model(matrix, *inputs)),
        ("with gradients", "eager"): lambda: compute_gradients(dy, *inputs),
        ("with gradients", "tf.function"): lambda: traced_gradients(dy, *inputs),
    }


def main():
    run_cases(_generate_cases())
    compare_with_numpy(_make_calls)
