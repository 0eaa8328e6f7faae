"""The time of a call through PyTorch and JAX, relative to the same call on NumPy arrays.

"In a model" means that a matrix product precedes the call. Under `jax.jit` a second product follows it, and the time
of the two products is subtracted. All interfaces read the same memory, because alignment and page size alone change
a gather's time by a third.
"""

import statistics
import timeit
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import torch

import vicinal as vc
from benchmarks.harness import RNG, make_random_array, measure_median_times
from vicinal.runtime.allocator import empty


def _generate_workloads():
    positions = RNG.random((30_011, 3), np.float32)
    neighbors = vc.knn(positions, 16)[0]
    yield "conv2d 8x28x28x128", lambda x, w: vc.conv2d(x, w, 1, "same"), [(8, 28, 28, 128), (3, 3, 128, 128)], []
    yield "depthwise 8x56x56x96 k=7", vc.depthwise_conv2d, [(8, 56, 56, 96), (7, 7, 96, 1)], []
    yield "dilation2d 8x56x56x64 k=7", vc.dilation2d, [(8, 56, 56, 64), (7, 7, 64)], []
    yield "dilation2d 16x112x112x64 k=3", vc.dilation2d, [(16, 112, 112, 64), (3, 3, 64)], []
    yield "flex_pool 30011x96", vc.flex_pool, [(30_011, 96)], [neighbors]
    yield (
        "flex_conv 30011x32",
        lambda x, theta, beta, *cloud: vc.flex_conv(x, *cloud, theta, beta),
        [(30_011, 32), (3, 32, 32), (32, 32)],
        [positions, neighbors],
    )


def _copy_aligned(array):
    """JAX shares a buffer without copying only if it is aligned to a cache line."""
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


class CallAfterSetup:
    """Runs `setup`, then `call`, and appends the seconds of `call` alone to `times`."""

    def __init__(self, setup, call):
        self.setup, self.call, self.times = setup, call, []

    def __call__(self):
        self.setup()
        self.times.append(timeit.timeit(self.call, number=1))


def _make_numpy_calls(function, arrays, constants, dy):
    value_and_grads = vc.value_and_grads(lambda *arrays: function(*arrays, *constants))
    return {"forward": lambda: function(*arrays, *constants), "with gradients": lambda: value_and_grads(arrays, dy)}


def _make_torch_calls(function, arrays, constants, dy):
    inputs, dy = [torch.from_numpy(array) for array in (*arrays, *constants)], torch.from_numpy(dy)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[: len(arrays)]]
    compiled, matrix = torch.compile(function, fullgraph=True, dynamic=False), torch.ones(256, 256)

    def compute_gradients(function):
        return torch.autograd.grad(function(*leaves, *inputs[len(leaves) :]), leaves, dy)

    return {
        ("forward", "torch"): lambda: function(*inputs),
        ("forward", "torch.compile"): lambda: compiled(*inputs),
        ("forward", "torch in a model"): CallAfterSetup(lambda: matrix @ matrix, lambda: function(*inputs)),
        ("with gradients", "torch"): lambda: compute_gradients(function),
        ("with gradients", "torch.compile"): lambda: compute_gradients(compiled),
    }


def _make_jax_calls(function, arrays, constants, dy):
    (arrays, constants, dy), matrix = jax.device_put((arrays, constants, dy), may_alias=True), jnp.ones((256, 256))

    def compute_gradients(arrays, constants, dy):
        y, vjp = jax.vjp(lambda *arrays: function(*arrays, *constants), *arrays)
        return y, vjp(dy)

    def model(function, matrix, x, weights, constants):
        """The barriers stop XLA from reordering the three operations."""
        matrix, x = jax.lax.optimization_barrier((matrix @ matrix, x))
        matrix, y = jax.lax.optimization_barrier((matrix, function(x, *weights, *constants) if function else None))
        return matrix @ matrix, y

    def make_blocking_call(function, *arguments):
        return lambda: jax.block_until_ready(function(*arguments))

    model, operands = jax.jit(model, static_argnums=0), (matrix, arrays[0], arrays[1:], constants)
    return {
        ("forward", "jax"): make_blocking_call(function, *arrays, *constants),
        ("forward", "jax.jit"): make_blocking_call(jax.jit(function), *arrays, *constants),
        ("forward", "jax.jit in a model"): make_blocking_call(model, function, *operands),
        ("baseline", "jax.jit in a model"): make_blocking_call(model, None, *operands),
        ("with gradients", "jax"): make_blocking_call(compute_gradients, arrays, constants, dy),
        ("with gradients", "jax.jit"): make_blocking_call(jax.jit(compute_gradients), arrays, constants, dy),
    }


def compare_with_numpy(*call_factories):
    ratios = defaultdict(list)
    for label, function, shapes, constants in _generate_workloads():
        arrays, constants = (
            [_copy_aligned(make_random_array(*shape)) for shape in shapes],
            list(map(_copy_aligned, constants)),
        )
        operands = function, arrays, constants, _copy_aligned(make_random_array(*function(*arrays, *constants).shape))
        calls = _make_numpy_calls(*operands)
        for make_calls in call_factories:
            calls |= make_calls(*operands)
        for call in calls.values():
            call()
        times = measure_median_times(calls)
        times |= {key: statistics.median(call.times) for key, call in calls.items() if isinstance(call, CallAfterSetup)}
        for mode in ("forward", "with gradients"):
            cells = []
            for interface in (key[1] for key in times if key[0] == mode):
                baseline = times.get(("baseline", interface), 0)
                ratios[mode, interface].append((times[mode, interface] - baseline) / times[mode])
                cells.append(f"{interface} {ratios[mode, interface][-1]:.2f}")
            print(f"{label:29} {mode:14} numpy {times[mode] * 1e3:6.2f} ms |", " | ".join(cells), flush=True)
    for (mode, interface), values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{mode} through {interface}: {mean:.2f} of NumPy's time, worst {max(values):.2f}")


def main():
    compare_with_numpy(_make_torch_calls, _make_jax_calls)
