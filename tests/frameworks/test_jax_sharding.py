"""Sharded arrays, against NumPy calls. JAX fixes its devices at startup, so these tests run in a subprocess."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.assertions import assert_close
from tests.support.jax_cases import CASES, IMAGES, LAST, add_gradients, assert_matches_numpy, make_arguments
from tests.support.processes import start_python, wait_for_output

DEVICE_COUNT = 4
parametrize_cases = pytest.mark.parametrize("name", CASES)


def make_mesh():
    return jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu")[:DEVICE_COUNT])


def shard_array(array, *partition):
    return jax.device_put(array, NamedSharding(make_mesh(), P(*partition)))


def convolve_with_lax(x, w):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def test_in_a_process_with_several_devices():
    arguments = ["-q", f"{__file__}::TestSeveralDevices"]
    code = f"import pytest, sys; sys.stdout = sys.stderr; sys.exit(pytest.main({arguments}))"
    process = start_python(code, JAX_NUM_CPU_DEVICES=str(DEVICE_COUNT), JAX_PLATFORMS="cpu")
    report = process.communicate()[1]
    assert process.returncode == 0 and " passed" in report and "skipped" not in report, report


PENDING_CALLS = """
import time
import jax, numpy as np, vicinal as vc

@vc.register_kernel("avg_pool", "slow")
def fill_slowly(plan, x, y):
    time.sleep(0.1)  # so that calls are pending at exit
    y.fill(0)
    print("called", flush=True)

x = jax.device_put(np.ones((2, 256, 256, 1), "f"), jax.NamedSharding(jax.make_mesh((2,), ("a",)), jax.P("a")))
pool = jax.jit(lambda x: vc.avg_pool2d(x, 1))
with vc.use_backend("slow"):
    for _ in range(5):
        pool(jax.numpy.sin(x))
"""


def test_script_with_pending_calls_exits():
    assert (
        wait_for_output(start_python(PENDING_CALLS, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")).count("called") == 10
    )


class TestSeveralDevices:
    __test__ = jax.config.jax_num_cpu_devices >= DEVICE_COUNT

    @parametrize_cases
    def test_results_and_gradients_keep_explicit_shardings(self, name):
        function, arrays = CASES[name][0], make_arguments(name)
        x = shard_array(arrays[0], "a", "b")
        results = jax.jit(add_gradients(function))(x, arrays[1])
        assert_matches_numpy(results, function, arrays)
        assert all(result.sharding.is_equivalent_to(x.sharding, result.ndim) for result in results[:2])
        assert all(result.sharding.is_fully_replicated for result in results[2:])

    @parametrize_cases
    @pytest.mark.parametrize("mode", ["explicit", "shard_map"])
    def test_accelerator_lowering(self, name, mode):
        """An export for the CPU contains the same operations as one for CUDA, and can be run."""
        function, (x, weights) = CASES[name][0], make_arguments(name)
        split = jax.shard_map(function, mesh=make_mesh(), in_specs=(P("a"), P()), out_specs=P("a"))
        compiled = jax.jit(add_gradients(split if mode == "shard_map" else function))
        arrays = shard_array(x, "a"), shard_array(weights)
        assert "callback" not in compiled.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
        assert_matches_numpy(jax.export.export(compiled)(*arrays).call(*arrays), function, (x, weights))

    @pytest.mark.parametrize("partition", [(("a", "b"),), (None, "a", "b"), ("b", None, "a"), ()])
    def test_shardings_equal_those_of_lax_eagerly_and_under_jit(self, partition):
        with jax.set_mesh(make_mesh()):
            x, w = shard_array(make_normal(*IMAGES), *partition), shard_array(make_normal(3, 3, 2, 2))
            y = jax.jit(convolve_with_lax)(x, w)
            for function in (add_gradients(vc.conv2d), jax.jit(add_gradients(vc.conv2d))):
                results = function(x, w)
                assert list(map(jax.typeof, results)) == list(map(jax.typeof, (y, x, w)))
                assert_close(results[0], y, 1e-5)

    def test_sharded_weights_sharded_channels_and_indivisible_outputs(self):
        x, w = make_normal(*IMAGES), make_normal(2, 2, 2, 3)
        arrays = shard_array(x, None, "a", None, "b"), shard_array(w, "a", None, "b")
        y, *gradients = results = jax.jit(add_gradients(vc.conv2d))(*arrays)
        assert_matches_numpy(results, vc.conv2d, (x, w))
        assert y.sharding.is_fully_replicated and list(map(jax.typeof, gradients)) == list(map(jax.typeof, arrays))

    def test_reduced_weight_gets_an_unreduced_gradient(self):
        x, w = make_normal(*IMAGES), make_normal(3, 3, 2, 2)
        with jax.set_mesh(make_mesh()):
            arrays = shard_array(x, "a"), jax.device_put(w, P(reduced={"a"}))
            y, dx, dw = jax.jit(add_gradients(vc.conv2d))(*arrays)
            assert dw.sharding.spec.unreduced == {"a"}
            assert_matches_numpy([y, dx, jax.reshard(dw, P())], vc.conv2d, (x, w))

    def test_each_device_computes_only_its_samples(self):
        x, w = shard_array(make_normal(*IMAGES), ("a", "b")), make_normal(3, 3, 2, 2)
        program = jax.jit(add_gradients(vc.conv2d)).lower(x, w).compile().as_text()
        assert "all-reduce" in program and "all-gather" not in program

    @pytest.mark.parametrize("partition", [("a",), ("a", "b"), (None, "b")])
    def test_vmap_of_gradients(self, partition):
        x, w = make_normal(2, *IMAGES), make_normal(3, 3, 2, 2)
        results = jax.jit(jax.vmap(add_gradients(vc.conv2d), (0, None)))(shard_array(x, *partition), w)
        for index in range(2):
            assert_matches_numpy([np.asarray(result)[index] for result in results], vc.conv2d, (x[index], w))

    def test_forward_mode_and_second_derivatives(self):
        def compute_hvp(x, w):
            return jax.jvp(add_gradients(lambda x, w: vc.conv2d(vc.erosion2d(x, w[0]), w)), (x, w), (x, w))[1]

        x, w = make_normal(*IMAGES), make_normal(2, 2, 2, 2)
        expected = jax.jit(compute_hvp)(x, w)
        for actual, array in zip(jax.jit(compute_hvp)(shard_array(x, "a"), w), expected, strict=True):
            assert_close(actual, array, 1e-4)

    def test_calls_that_cannot_be_sharded_by_sample(self):
        def find_indices(images, clouds):
            argmax = vc.max_pool2d(images, 2, return_argmax=True, include_batch_in_index=True, **LAST)[1]
            return argmax, vc.idiss_sample(clouds, vc.knn(clouds, 3)[0], 4, seed=1)

        arrays = make_normal(*IMAGES), make_normal(4, 12, 3)
        results = jax.jit(find_indices)(*(shard_array(array, "a") for array in arrays))
        for actual, expected in zip(results, find_indices(*arrays), strict=True):
            np.testing.assert_array_equal(actual, expected)

    def test_one_cloud_sharded_by_points(self):
        points = make_normal(12, 3)
        sharded = shard_array(points, "a")
        np.testing.assert_array_equal(vc.voxel_sample(sharded, 1.0), vc.voxel_sample(points, 1.0))
        neighbors = vc.knn(sharded, 3, queries=shard_array(points, "b"))[0]
        assert jax.typeof(neighbors).sharding.spec == P("b", None)
        np.testing.assert_array_equal(neighbors, vc.knn(points, 3)[0])

    def test_filter_gradient_is_summed_over_shards(self):
        x, dy = make_normal(*IMAGES), make_normal(4, 6, 6, 2)
        compute = functools.partial(vc.conv2d_backprop_filter, filter_shape=(3, 3, 2, 2))
        assert_close(compute(shard_array(x, "a"), jnp.asarray(dy)), compute(x, dy), 1e-5)

    def test_shard_map_over_one_of_two_axes(self):
        x, heights = make_arguments("dilation2d")
        with jax.set_mesh(make_mesh()):
            split = jax.shard_map(vc.dilation2d, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})
            results = jax.jit(add_gradients(split))(shard_array(x, "a", "b"), heights)
        assert_matches_numpy(results, vc.dilation2d, (x, heights))
