"""One driver per framework: `run` calls a function on a dict of NumPy arrays, and `vjp` differentiates inside it."""

import numpy as np

import vicinal as vc


def _convert_to_numpy(results, array_type, convert=np.asarray):
    assert all(isinstance(result, array_type) for result in results.values()), (
        f"a result is not a {array_type.__name__}"
    )
    return {name: convert(result) for name, result in results.items()}


class NumPy:
    is_tracing = False

    def run(self, program, arrays):
        return _convert_to_numpy(program(dict(arrays)), np.ndarray)

    def vjp(self, f, sources, dy):
        return vc.value_and_grads(f)(sources, dy)


class Torch:
    is_tracing = False

    def __init__(self, device="cpu"):
        self.device = device

    def run(self, program, arrays):
        import torch

        results = program({name: torch.tensor(array.copy(), device=self.device) for name, array in arrays.items()})
        assert {result.device.type for result in results.values()} == {torch.device(self.device).type}
        return _convert_to_numpy(results, torch.Tensor, lambda result: result.numpy(force=True))

    def vjp(self, f, sources, dy):
        import torch

        leaves = [source.detach().requires_grad_() for source in sources]
        y = f(*leaves)
        return y, torch.autograd.grad(y, leaves, dy)


class Jax:
    def __init__(self, jit=False):
        self.is_tracing = jit

    def run(self, program, arrays):
        import jax

        with jax.enable_x64(any(array.dtype.itemsize == 8 for array in arrays.values())):
            arrays = {name: jax.numpy.asarray(array) for name, array in arrays.items()}
            return _convert_to_numpy((jax.jit(program) if self.is_tracing else program)(arrays), jax.Array)

    def vjp(self, f, sources, dy):
        import jax

        y, pull_back = jax.vjp(f, *sources)
        return y, pull_back(dy)


class TensorFlow:
    """In a graph, axis 0 is dynamic for each array that has the rank of the first array and is not in WEIGHTS."""

    WEIGHTS = ("filter", "depthwise_filter", "pointwise_filter", "footprint", "theta", "beta")

    def __init__(self, graph=False, jit_compile=False):
        self.is_tracing, self.jit_compile = graph or jit_compile, jit_compile

    def run(self, program, arrays):
        import tensorflow as tf

        tensors = {name: tf.constant(array) for name, array in arrays.items()}
        if not self.is_tracing:
            return _convert_to_numpy(program(tensors), tf.Tensor)
        rank = next(iter(arrays.values())).ndim
        specs = {name: tf.TensorSpec.from_tensor(tensor) for name, tensor in tensors.items()}
        for name, array in arrays.items():
            if array.ndim == rank and name not in self.WEIGHTS:
                specs[name] = tf.TensorSpec((None, *array.shape[1:]), array.dtype)
        traced = tf.function(lambda arrays: program(dict(arrays)), [specs], False, self.jit_compile)
        return _convert_to_numpy(traced(tensors), tf.Tensor)

    def vjp(self, f, sources, dy):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = f(*sources)
        return y, tape.gradient(y, sources, dy)
