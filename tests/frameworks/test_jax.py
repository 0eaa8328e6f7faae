"""JAX's transforms, against NumPy calls, finite differences and JAX's native operations."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close
from tests.support.differentiable_cases import (
    CASES,
    CROSS,
    LAST,
    NEIGHBORS,
    compute_central_difference,
    make_arguments,
    make_numpy_gradient_function,
)
from tests.support.processes import ROOT, start_python, wait_for_output
from vicinal.runtime import registry

parametrize_cases = pytest.mark.parametrize("name", CASES)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def make_gradient_function(name):
    f = CASES[name][0]
    return lambda *arrays: jax.grad(lambda arrays: jnp.sin(f(*arrays)).sum())(list(arrays))


def assert_all_close(actual_arrays, expected_arrays, tolerance=1e-6):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, tolerance, tolerance)


@parametrize_cases
def test_values_and_gradients_eagerly(name, x64):
    f, arrays = CASES[name][0], make_arguments(name)
    y = f(*map(jnp.asarray, arrays))
    assert isinstance(y, jax.Array)
    assert_close(y, f(*arrays), 1e-12)
    assert_all_close(
        make_gradient_function(name)(*map(jnp.asarray, arrays)), make_numpy_gradient_function(name)(*arrays)
    )


@parametrize_cases
def test_forward_mode_and_second_derivatives_under_jit(name, x64):
    f, arrays, directions = CASES[name][0], make_arguments(name), make_arguments(name, 8)

    @jax.jit
    def compute_derivatives(arrays):
        def compute_loss_jvp(arrays):
            return jax.jvp(lambda *arrays: jnp.sin(f(*arrays)).sum(), arrays, directions)[1]

        forward_over_reverse = jax.jvp(make_gradient_function(name), arrays, directions)[1]
        return jax.jvp(f, arrays, directions)[1], forward_over_reverse, jax.grad(compute_loss_jvp)(arrays)

    tangent, *hvps = compute_derivatives(arrays)
    assert_close(tangent, compute_central_difference(f, arrays, directions), 1e-6)
    for hvp in hvps:
        assert_all_close(hvp, compute_central_difference(make_numpy_gradient_function(name), arrays, directions), 1e-5)


@parametrize_cases
def test_vmap_over_the_first_argument_or_all(name, x64):
    f, examples = CASES[name][0], [make_arguments(name, seed) for seed in (1, 2, 3)]
    stacked, shared = [np.stack(column, -1) for column in zip(*examples)], examples[0][1:]

    @jax.jit
    def run_mapped(stacked):
        map_first_argument = jax.vmap(lambda x: f(x, *shared), -1)
        per_example_gradients = jax.vmap(make_gradient_function(name), -1)(*stacked)
        return (
            map_first_argument(stacked[0]),
            jax.grad(lambda x: jnp.sin(map_first_argument(x)).sum())(stacked[0]),
            per_example_gradients,
        )

    y, dx, per_example_gradients = run_mapped(stacked)
    for index, example in enumerate(examples):
        assert_close(y[index], f(example[0], *shared), 1e-12)
        assert_all_close([dx[..., index]], make_numpy_gradient_function(name)(example[0], *shared)[:1])
        assert_all_close(
            [gradient[index] for gradient in per_example_gradients], make_numpy_gradient_function(name)(*example)
        )


def test_convolution_matches_lax_through_hessians_scans_and_transposes():
    def convolve_with_lax(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def apply_transforms(conv, x, w):
        def scan_convolutions(w):
            return jax.lax.scan(jax.checkpoint(lambda x, _: (jnp.tanh(conv(x, w)), None)), x, length=3)[0].sum()

        return jax.hessian(scan_convolutions)(w), jax.linear_transpose(lambda x: conv(x, w), x)(x)[0]

    x, w, apply_transforms = (
        make_normal(1, 4, 3, 2),
        jnp.asarray(make_normal(2, 2, 2, 2)) / 2,
        jax.jit(apply_transforms, static_argnums=0),
    )
    assert_all_close(
        apply_transforms(lambda x, w: vc.conv2d(x, w, 1, "same"), x, w), apply_transforms(convolve_with_lax, x, w), 1e-4
    )
    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(lambda x: vc.dilation2d(x, CROSS), x)(x)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint32", "float16", "bfloat16"])
def test_other_dtypes(dtype):
    x = jnp.asarray(abs(make_normal(6, 7) * 40) // 8).astype(dtype)
    expected = vc.morphological_gradient(np.asarray(x), CROSS)
    for f in (vc.morphological_gradient, jax.jit(vc.morphological_gradient)):
        y = f(x, CROSS)
        assert y.dtype == x.dtype and (y == expected).all()


@pytest.mark.parametrize("include_batch", [False, True])
def test_indices_under_jit_and_vmap(include_batch):
    def compute_indices(x):
        argmax = vc.max_pool2d(x, 2, return_argmax=True, include_batch_in_index=include_batch, **LAST)[1]
        points = x.reshape(-1, 3)
        neighbors = vc.knn(points, 3, batch=np.arange(len(points)) // 12)[0]
        ragged = vc.farthest_point_sample(points, ratio=0.5, batch=np.arange(len(points)) // 12)
        return argmax, neighbors, ragged, vc.idiss_sample(points, neighbors, 5, seed=3)

    stacked = make_normal(3, 2, 4, 4, 3)
    for actual, *expected in zip(jax.jit(jax.vmap(compute_indices))(stacked), *map(compute_indices, stacked)):
        assert actual.dtype == jnp.int32 and (actual == np.stack(expected)).all()


def test_empty_arrays():
    f = jax.jit(jax.value_and_grad(lambda w: vc.conv2d(jnp.zeros((0, 4, 4, 2)), w).sum()))
    assert not f(make_normal(3, 3, 2, 2))[1].any()


def test_seeds_and_sizes_that_depend_on_the_data():
    points = jnp.asarray(make_normal(40, 3))
    neighbors = vc.knn(points, 4)[0]
    sample_points = jax.jit(lambda seed: vc.idiss_sample(points, neighbors, 10, seed=seed))
    first, second = sample_points(jax.random.key(0)), sample_points(jax.random.key(1))
    assert (
        len(set(first.tolist())) == 10
        and (first != second).any()
        and (first == sample_points(jax.random.PRNGKey(0))).all()
    )
    assert len(vc.idiss_sample(points, neighbors, 10)) == 10
    assert (vc.voxel_sample(points, 1.0) == vc.voxel_sample(np.asarray(points), 1.0)).all()
    with pytest.raises(ValueError, match=r"^idiss_sample: seed is None"):
        sample_points(None)
    with pytest.raises(ValueError, match=r"^voxel_sample: .*traced"):
        jax.jit(lambda points: vc.voxel_sample(points, 1.0))(points)
    with pytest.raises(ValueError, match="batch is being traced"):
        jax.jit(lambda batch: vc.farthest_point_sample(points, 2, batch=batch))(np.zeros(40, int))


def test_inputs_are_not_silently_downcast():
    features, far = jnp.ones((5, 3)), make_normal(5, 2, dtype=float) + 5e6
    with pytest.raises(TypeError, match=r"positions has dtype float64.*subtract an origin"):
        vc.knn_interpolate(features, far, far)
    with pytest.raises(ValueError, match="neighbors holds 4294967296"):
        vc.flex_pool(features, np.full((5, 1), 2**32))
    with pytest.raises(ValueError, match=r"integers up to ±2\*\*23"):
        vc.dilation2d(jnp.zeros((2, 2, 1), jnp.int32), [[[2**24 + 1]]])
    with jax.enable_x64(True):
        assert_close(vc.knn_interpolate(features, far, far), features, 1e-6)


def test_invalid_calls_raise_eagerly_and_under_jit():
    x = jnp.ones((4, 3))
    with pytest.raises(IndexError, match=r"^flex_pool: neighbors holds 4 in row 3"):
        vc.flex_pool(x, NEIGHBORS)
    with pytest.raises(jax.errors.JaxRuntimeError, match="flex_pool: neighbors holds 4 in row 3"):
        jax.jit(vc.flex_pool)(x, NEIGHBORS).block_until_ready()
    with pytest.raises(ValueError, match=r"^conv2d: x has shape \(4, 3\)"):
        jax.jit(vc.conv2d)(x, x)
    with pytest.raises(TypeError, match="mix torch tensors and JAX arrays"):
        vc.flex_pool(x, torch.tensor(NEIGHBORS))


def test_kernels_use_jax_buffers_and_jit_follows_the_backend(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    addresses, x, f = [], jnp.ones((200, 200)), lambda x: vc.avg_pool2d(x, 1)

    @vc.register_kernel("avg_pool", "spy")
    def record_addresses(plan, x, y):
        addresses.append((x.ctypes.data, y.ctypes.data))
        y.fill(7)

    for run in (f, jax.jit(f)):
        assert (run(x) == 1).all()
        with vc.use_backend("spy"):
            y = run(x)
        assert (y == 7).all() and addresses.pop() == (x.unsafe_buffer_pointer(), y.unsafe_buffer_pointer())
        assert (run(x) == 1).all()


@parametrize_cases
def test_accelerator_lowering_has_no_host_callback(name):
    f, arrays = CASES[name][0], make_arguments(name)
    evaluate = jax.jit(lambda *arrays: (f(*arrays), make_gradient_function(name)(*arrays)))
    with jax.enable_x64(True):
        assert "callback" not in evaluate.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


def test_accelerator_lowering_rejects_a_host_backend():
    with vc.use_backend("cpu"), pytest.raises(NotImplementedError, match="on the CPU only"):
        jax.jit(lambda x: vc.avg_pool2d(x, 2)).trace(make_normal(4, 4)).lower(lowering_platforms=("tpu",))


def test_several_devices():
    code = """
import jax, numpy as np, pytest, vicinal as vc
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
x, heights = np.random.rand(2, 6, 6, 3).astype("f"), np.random.rand(3, 3, 3).astype("f")
first, second = jax.devices()
assert vc.dilation2d(jax.device_put(x, second), heights).devices() == {second}
with pytest.raises(ValueError, match="^dilation2d: .*devices"):
    vc.dilation2d(jax.device_put(x, second), jax.device_put(heights, first))
mesh = Mesh([first, second], "batch")
expected = vc.grads(vc.dilation2d)([x, heights])
split = jax.shard_map(vc.dilation2d, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
for f in (vc.dilation2d, jax.jit(vc.dilation2d), jax.jit(split)):
    sharded = jax.device_put(x, NamedSharding(mesh, P("batch")))
    for actual, gradient in zip(jax.grad(lambda *arrays: f(*arrays).sum(), (0, 1))(sharded, heights), expected):
        assert (actual == gradient).all()
print("equal")
"""
    assert wait_for_output(start_python(code, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")) == "equal"


def test_example_reduces_its_loss():
    before, after = runpy.run_path(ROOT / "examples/jax_element.py")["main"]()
    assert after < before / 10


def test_numpy_operand_may_change_before_the_backward_pass():
    memory, x = np.zeros(256, np.uint8), jnp.ones((1, 2, 2, 1))
    filter = np.ndarray((1, 1, 1, 1), np.float32, memory, -memory.ctypes.data % 64)  # JAX adopts aligned memory
    filter[...] = 1
    pull_backs = jax.vjp(lambda x: vc.conv2d(x, filter), x)[1], jax.vjp(vc.conv2d, x, filter)[1]
    filter[...] = 5
    for pull_back in pull_backs:
        np.testing.assert_array_equal(pull_back(x)[0], x)


def test_missing_interface_names_the_version():
    code = """
import sys, jax, pytest, vicinal as vc
sys.modules["jax.experimental.buffer_callback"] = None
with pytest.raises(ImportError) as error:
    vc.avg_pool2d(jax.numpy.ones((2, 2)), 2)
print(error.value)
"""
    message = wait_for_output(start_python(code))
    assert message.startswith(f"jax {jax.__version__} lacks") and message.endswith("jax 0.10 to 0.11")


def test_results_can_be_donated_and_constants_changed():
    x, heights = jnp.asarray(make_normal(200, 200, 3)), make_normal(3, 3, 3)
    expected, y = vc.dilation2d(np.asarray(x), heights), vc.dilation2d(x, heights)
    heights[...] = 0
    doubled = jax.jit(lambda y: 2 * y, donate_argnums=0)(y)
    del y
    vc.dilation2d(x, heights)
    assert (doubled == 2 * expected).all()
