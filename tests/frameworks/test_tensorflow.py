"""TensorFlow's gradient tapes, tracing and SavedModel export, which the conformance suite does not cover."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import vicinal as vc
from tests.support.arrays import make_integers, make_normal
from tests.support.assertions import assert_close
from tests.support.processes import ROOT, start_python, wait_for_output
from vicinal.keras import Opening2D

X, HEIGHTS, FILTER = make_normal(3, 6, 7, 2), make_normal(2, 2, 2), make_normal(3, 3, 2, 2)
FEATURES, POSITIONS, THETA, BETA = make_normal(9, 2), make_normal(9, 3), make_normal(3, 2, 4), make_normal(2, 4)
NEIGHBORS = vc.knn(POSITIONS, 3)[0]
IMAGES = tf.TensorSpec((None, None, None, 2))
MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}


def run_grid_model(x, heights, filter):
    y = vc.conv2d(vc.erosion2d(x, heights, 2), filter, padding="same", activation="leakyrelu")
    return vc.avg_pool2d(y * y, 2, padding="same")


def run_cloud_model(features, positions, theta):
    neighbors = vc.knn(positions, 3)[0]
    y = vc.flex_pool(vc.flex_conv(features, positions, neighbors, theta, BETA), neighbors)
    return vc.knn_interpolate(y * y, positions, POSITIONS[:4] / 2)


MODELS = {"grid": (run_grid_model, [X, HEIGHTS, FILTER]), "cloud": (run_cloud_model, [FEATURES, POSITIONS, THETA])}


def compute_gradients(f, *sources):
    with tf.GradientTape() as tape:
        tape.watch(sources)
        y = f(*sources)
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(y, sources)]


def assert_all_close(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert_close(actual, expected, 2e-5)


def get_op_types(function):
    graph = function.graph.as_graph_def()
    return {node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
def test_tape_outside_the_function_gets_every_gradient(name, mode):
    f, arrays = MODELS[name]
    assert_all_close(compute_gradients(MODES[mode](f), *map(tf.Variable, arrays)), vc.grads(f)(arrays))


@pytest.mark.parametrize("tapes", ["eager", "inside a graph", "outside a graph", "one on each side"])
@pytest.mark.parametrize("name", MODELS)
def test_second_derivatives(name, tapes):
    f, arrays = MODELS[name]
    specs = [tf.TensorSpec((None, *arrays[0].shape[1:])), *(tf.TensorSpec(array.shape) for array in arrays[1:])]
    inner = tf.function(f, specs) if tapes == "outside a graph" else f

    def compute_penalty(x, *rest):
        return compute_gradients(lambda x: inner(x, *rest), x)[0] ** 2

    def compute_second_derivatives(*tensors):
        return compute_gradients(
            tf.function(compute_penalty) if tapes == "one on each side" else compute_penalty, *tensors
        )

    expected = vc.grads(lambda x, *rest: vc.grad(lambda x: f(x, *rest))(x) ** 2)(arrays)
    assert_all_close(
        (tf.function(compute_second_derivatives) if tapes == "inside a graph" else compute_second_derivatives)(
            *map(tf.constant, arrays)
        ),
        expected,
    )


def test_forward_mode_and_jacobians():
    x, heights, direction = tf.constant(X[:1]), tf.constant(HEIGHTS), make_integers(*HEIGHTS.shape)
    with tf.autodiff.ForwardAccumulator(heights, tf.constant(direction)) as accumulator:
        tangent = accumulator.jvp(run_grid_model(x, heights, FILTER))
    with tf.GradientTape() as tape:
        tape.watch(heights)
        y = run_grid_model(x, heights, FILTER)
    jacobian = tape.jacobian(y, heights).numpy()
    assert_close(
        jacobian.sum((0, 1, 2, 3)), vc.grad(lambda heights: run_grid_model(X[:1], heights, FILTER))(HEIGHTS), 1e-5
    )
    assert_close(tangent, np.tensordot(jacobian, direction, 3), 1e-5)


def test_one_trace_of_the_cpu_kernels_handles_every_size():
    @tf.function(input_signature=[IMAGES])
    def f(x):
        y = vc.conv2d(vc.dilation2d(x, HEIGHTS), FILTER, 2, "same")
        return vc.conv2d_transpose(y, FILTER, tf.shape(x), 2, "same")

    for x in (X, X[:1, :5, :4], X[:0]):
        assert_close(f(x), f.python_function(tf.constant(x)), 1e-6)
    traced = f.get_concrete_function()
    assert traced.output_shapes.as_list() == [None, None, None, 2]
    assert "PyFuncStateless" in get_op_types(traced) and f.experimental_get_tracing_count() == 1


def test_loops_and_datasets():
    def run_loop(x, heights):
        for _ in tf.range(3):
            x = vc.conv2d(vc.dilation2d(x, heights), FILTER, padding="same")
        return x

    arrays = tf.constant(X), tf.constant(HEIGHTS)
    for traced in (
        tf.function(lambda *arrays: compute_gradients(run_loop, *arrays)),
        lambda *a: compute_gradients(tf.function(run_loop), *a),
    ):
        assert_all_close(traced(*arrays), compute_gradients(run_loop, *arrays))
    mapped = tf.vectorized_map(lambda x: vc.dilation2d(x, HEIGHTS), arrays[0], warn=False)
    np.testing.assert_array_equal(mapped, vc.dilation2d(X, HEIGHTS))
    images = tf.data.Dataset.from_tensor_slices(X).map(lambda x: vc.opening(x > 0, vc.box(2, 2)), num_parallel_calls=2)
    np.testing.assert_array_equal(list(images), vc.opening(X > 0, vc.box(2, 2)))


def test_large_window_is_a_loop_and_not_a_large_graph():
    f = tf.function(lambda x: vc.dilation2d(x, vc.disk(20)), jit_compile=True)
    assert len(f.get_concrete_function(X).graph.get_operations()) < 1000
    np.testing.assert_array_equal(f(X), vc.dilation2d(X, vc.disk(20)))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
def test_result_has_the_dtype_of_x(dtype):
    x = tf.cast(make_integers(2, 5, 5, 2), dtype)
    for y in (
        vc.conv2d(x, tf.Variable(FILTER)),
        vc.dilation2d(x, HEIGHTS),
        *compute_gradients(lambda x: vc.avg_pool2d(x, 2), x),
    ):
        assert y.dtype == dtype


def test_constant_is_copied_in_any_memory_layout():
    x, heights = tf.constant(X), np.asfortranarray(HEIGHTS)[::-1].astype(">f8")
    expected = vc.grad(lambda x: vc.conv2d(x, FILTER) * vc.dilation2d(x, heights)[:, 2:, 2:])(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = vc.conv2d(x, filter := FILTER.copy()) * vc.dilation2d(x, heights)[:, 2:, 2:]
    filter[...] = 0
    assert_close(tape.gradient(y, x), expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, tf.bfloat16.as_numpy_dtype])
def test_aligned_numpy_operand_may_change_before_the_backward_pass(dtype):
    """TensorFlow adopts the memory of a NumPy array that is aligned to 64 bytes."""
    memory, x = np.zeros(256, np.uint8), tf.ones((1, 2, 2, 1), dtype)
    filter = np.ndarray((1, 1, 1, 1), dtype, memory, -memory.ctypes.data % 64)
    filter[...] = 1
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = vc.conv2d(x, filter)
    filter[...] = 5
    np.testing.assert_array_equal(tape.gradient(y, x), x)


@pytest.mark.parametrize("mode", MODES)
def test_bias_gradient_over_a_million_pixels(mode):
    x, filter = tf.zeros((32, 224, 224, 1)), np.ones((1, 1, 1, 2), np.float32)
    compute = MODES[mode](
        lambda x, bias: compute_gradients(lambda b: tf.reduce_mean(vc.conv2d(x, filter, bias=b)), bias)
    )
    assert_close(compute(x, tf.zeros(2))[0], [0.5, 0.5], 1e-5)


LIVE_ITERATORS = """
import atexit
import tensorflow as tf, vicinal as vc
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
atexit.register(lambda: print(next(iterator).shape))
images = tf.data.Dataset.from_tensors(tf.ones((512, 512))).repeat()
dataset = images.map(lambda x: vc.avg_pool2d(x, 256), num_parallel_calls=2).prefetch(100_000)
iterator, as_numpy = iter(dataset), dataset.as_numpy_iterator()
distributed = iter(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).experimental_distribute_dataset(dataset))
next(iterator), next(as_numpy), next(distributed)
"""


def test_script_with_live_iterators_exits():
    process = start_python(LIVE_ITERATORS)
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0 and output.strip() == "(2, 2)" and "Traceback" not in errors, errors


def test_large_result_is_not_overwritten_by_later_calls():
    x = tf.constant(make_normal(4, 40, 40, 8))
    for f in (vc.max_pool2d, tf.function(vc.max_pool2d)):
        first = f(x, 2, 1) + 0, f(x, 2, 1)
        f(-x, 2, 1)
        np.testing.assert_array_equal(*first)


class Module(tf.Module):
    def __init__(self):
        self.heights, self.filter, self.theta = map(tf.Variable, (HEIGHTS, FILTER, THETA))

    @tf.function(input_signature=[IMAGES])
    def grid(self, x):
        return run_grid_model(x, self.heights, self.filter)

    @tf.function(input_signature=[tf.TensorSpec((None, 2)), tf.TensorSpec((None, 3))])
    def cloud(self, features, positions):
        return run_cloud_model(features, positions, self.theta)


LOADER = """
import sys
sys.modules["vicinal"] = None
import numpy as np, tensorflow as tf
inputs = np.load("{0}/inputs.npz")
module, exported = (tf.saved_model.load("{0}/" + name) for name in ("module", "keras"))
with tf.GradientTape() as tape:
    ys = module.grid(inputs["x"]), module.cloud(inputs["features"], inputs["positions"])
gradients = tape.gradient(ys, [module.heights, module.filter, module.theta])
np.savez("{0}/outputs.npz", *ys, *gradients, exported.serve(inputs["x"]))
"""


def test_saved_model_runs_and_trains_without_vicinal(tmp_path):
    module = Module()
    expected = [module.grid(X), module.cloud(FEATURES, POSITIONS)]  # these traces call the CPU kernels
    expected += [
        *vc.grads(run_grid_model)([X, HEIGHTS, FILTER])[1:],
        vc.grads(run_cloud_model)([FEATURES, POSITIONS, THETA])[2],
    ]
    tf.saved_model.save(module, str(tmp_path / "module"), signatures=module.grid)
    model = keras.Sequential([keras.Input(X.shape[1:]), Opening2D(4, kernel_initializer="random_normal")])
    expected.append(model.predict(X, verbose=0))
    model.export(tmp_path / "keras", verbose=False)
    np.savez(tmp_path / "inputs.npz", x=X, features=FEATURES, positions=POSITIONS)
    assert not any(b"PyFunc" in path.read_bytes() for path in tmp_path.glob("*/saved_model.pb"))
    process = start_python(LOADER.format(tmp_path))
    stderr = process.communicate()[1]
    assert process.returncode == 0 and "custom gradients" not in stderr, stderr
    assert_all_close(np.load(tmp_path / "outputs.npz").values(), expected)


def test_cached_signatures_are_retraced_for_saving(tmp_path):
    module, inner = tf.Module(), tf.function(lambda x: vc.max_pool2d(x, 2))
    module.f = tf.function(lambda x: -inner(x))
    expected = module.f(tf.constant(X))
    tf.saved_model.save(module, str(tmp_path))
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path)).f(X), expected)


def test_compiled_function_is_saved(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: vc.closing(x, vc.box(4, 3)), [IMAGES], jit_compile=True)
    tf.saved_model.save(module, str(tmp_path))
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path)).f(X), vc.closing(X, vc.box(4, 3)))


def test_trace_of_the_cpu_kernels_is_never_saved(tmp_path):
    module = tf.Module()
    f = tf.function(lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: vc.max_pool2d(x, 1), lambda: x))
    with pytest.raises(ValueError, match="use_backend"):
        tf.saved_model.save(module, str(tmp_path), signatures=f.get_concrete_function(IMAGES))
    with vc.use_backend("tensorflow"):
        native_function = tf.function(f.python_function).get_concrete_function(IMAGES)
    tf.saved_model.save(module, str(tmp_path), signatures=native_function)
    np.testing.assert_array_equal(
        *tf.saved_model.load(str(tmp_path)).signatures["serving_default"](tf.abs(X)).values(), abs(X)
    )


def test_out_of_range_index_raises_or_gives_nan_under_xla():
    features, neighbors = tf.constant(FEATURES), tf.constant([[0, 9], [1, 2]])
    with pytest.raises(IndexError, match="flex_pool: neighbors holds 9 in row 0"):
        vc.flex_pool(features, neighbors)
    with pytest.raises(tf.errors.OpError, match="neighbors holds 9 in row 0"):
        tf.function(vc.flex_pool)(features, neighbors)
    with vc.use_backend("tensorflow"), pytest.raises(tf.errors.InvalidArgumentError, match="an index must be from 0"):
        tf.function(vc.flex_pool)(features, neighbors)
    y = tf.function(vc.flex_pool, jit_compile=True)(features, neighbors)
    np.testing.assert_array_equal(y, [[np.nan] * 2, FEATURES[1:3].max(0)])


def test_tensorflow_backend_rejects_fractional_heights_for_integers():
    with vc.use_backend("tensorflow"), pytest.raises(tf.errors.InvalidArgumentError, match="integers"):
        tf.function(vc.dilation2d)(tf.zeros((1, 3, 3, 2), tf.uint8), HEIGHTS)


def test_tensorflow_backend_rejects_a_uint8_mask_as_heights():
    dilate = tf.function(lambda filter: vc.dilation2d(tf.zeros((1, 3, 3, 2)), filter))
    ones = tf.ones((2, 2, 2), "uint8")
    with vc.use_backend("tensorflow"):
        np.testing.assert_array_equal(dilate(2 * ones), np.full((1, 3, 3, 2), 2))
        with pytest.raises(tf.errors.InvalidArgumentError, match="footprint="):
            dilate(ones)


def test_unknown_batch_sizes_must_agree():
    specs = tf.TensorSpec((None, 9, 2)), tf.TensorSpec((None, 9, 3), tf.int32)
    for compiled in (False, True):
        with pytest.raises(tf.errors.OpError):
            tf.function(lambda a, b: vc.flex_pool(a, b), specs, jit_compile=compiled)(FEATURES[None], [NEIGHBORS] * 2)


def test_idiss_seeds():
    def sample_points(seed=None):
        return vc.idiss_sample(tf.constant(POSITIONS), NEIGHBORS, 9, seed=seed)

    np.testing.assert_array_equal(tf.function(sample_points)(3), vc.idiss_sample(POSITIONS, NEIGHBORS, 9, seed=3))
    stateless = [tf.function(sample_points)(tf.constant([1, step])).numpy().tolist() for step in (0, 0, 1)]
    assert stateless[0] == stateless[1] != stateless[2]
    tf.random.set_seed(0)
    first, second = sample_points().numpy().tolist(), sample_points().numpy().tolist()
    tf.random.set_seed(0)
    assert sample_points().numpy().tolist() == first != second
    with pytest.raises(ValueError, match="pass a seed"):
        tf.function(sample_points)()


def test_unsupported_calls_report_the_cause():
    with vc.use_backend("cpu"), pytest.raises(NotImplementedError, match="'cpu' cannot run a call under jit_compile"):
        tf.function(vc.max_pool2d, jit_compile=True)(tf.constant(X), 2)
    for shape, cause in ((None, "x has an unknown number of axes"), ((2, 4, 4, None), "its channels must be known")):
        with pytest.raises(ValueError, match=cause):
            tf.function(vc.max_pool2d).get_concrete_function(tf.TensorSpec(shape), 2)
    with pytest.raises(TypeError, match="x is a RaggedTensor"):
        vc.max_pool1d(tf.ragged.constant([[1.0], []]), 1)


def test_visible_accelerator_selects_native_operations(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda: [tf.config.PhysicalDevice("gpu", "GPU")])

    def pool_on_cpu(x):
        with tf.device("CPU"):
            return vc.max_pool2d(x, 2)

    assert "PyFuncStateless" not in get_op_types(tf.function(vc.max_pool2d).get_concrete_function(IMAGES, 2))
    assert "PyFuncStateless" in get_op_types(tf.function(pool_on_cpu).get_concrete_function(IMAGES))


TWO_DEVICES = """
import numpy as np, tensorflow as tf, vicinal as vc
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
with tf.device("CPU:1"):
    x = tf.Variable(tf.zeros((1, 200, 200, 1)))
with tf.GradientTape() as tape:
    y = vc.top_hat(x, np.ones((2, 2, 1)))
print(y.device[-5:], vc.conv2d(x, np.ones((1, 1, 1, 1))).device[-5:], tape.gradient(y, x).shape)
try:
    vc.dilation2d(x, tf.zeros((2, 2, 1)))
except ValueError as error:
    print(error)
"""


def test_results_stay_on_their_device_and_two_devices_are_an_error():
    devices, error = wait_for_output(start_python(TWO_DEVICES)).splitlines()
    assert devices == "CPU:1 CPU:1 (1, 200, 200, 1)"
    assert error.startswith("dilation2d: the arguments are on") and "CPU:0 and" in error


def test_example_reduces_its_loss():
    before, after = runpy.run_path(ROOT / "examples/tensorflow_specks.py")["main"]()
    assert after < before / 2
