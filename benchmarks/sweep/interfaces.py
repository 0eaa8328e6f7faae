"""A case's call through each framework, as that framework's users run it."""

import jax
import jax.numpy as jnp
import tensorflow as tf

import vicinal as vc
from benchmarks.sweep.cases import make_torch_peer


def _bind_constants(case, arrays):
    """Return the differentiated arrays, and the call as a function of only those."""
    return arrays[: case.grad_count], lambda *leaves: case.call(*leaves, *arrays[case.grad_count :])


def _make_numpy_call(case, needs_grad):
    if not needs_grad:
        return lambda: case.call(*case.arrays)
    leaves, call = _bind_constants(case, case.arrays)
    dy = call(*leaves) * 0 + 1
    return lambda: vc.grads(call)(leaves, dy)


def _make_torch_call(case, needs_grad):
    return make_torch_peer(case.call, case.arrays, case.grad_count)(needs_grad)


def _make_jax_call(case, needs_grad):
    def compute_gradients(dy, *arrays):
        leaves, call = _bind_constants(case, arrays)
        return jax.vjp(call, *leaves)[1](dy)

    if any(array.dtype == float for array in case.arrays):  # JAX disables float64 by default
        return None
    arrays = [jnp.asarray(array) for array in case.arrays]
    arguments = [jnp.ones_like(case.call(*arrays)), *arrays] if needs_grad else arrays
    call = jax.jit(compute_gradients if needs_grad else case.call) if _is_traceable(case) else case.call
    return lambda: jax.block_until_ready(call(*arguments))


def _make_tensorflow_call(case, needs_grad):
    def compute_gradients(dy, *arrays):
        leaves, call = _bind_constants(case, arrays)
        return tf.gradients(call(*leaves), leaves, dy)

    arrays = [tf.constant(array) for array in case.arrays]
    if not needs_grad:
        return lambda: case.call(*arrays)
    arguments = tf.ones_like(case.call(*arrays)), *arrays
    graph = tf.function(compute_gradients, autograph=False).get_concrete_function(*arguments)
    return lambda: graph(*arguments)


def _is_traceable(case):
    return getattr(case.call, "func", None) is not vc.voxel_sample


INTERFACES = {
    "numpy": _make_numpy_call,
    "torch": _make_torch_call,
    "jax": _make_jax_call,
    "tensorflow": _make_tensorflow_call,
}
