import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import vicinal as vc
from tests.support.arrays import make_normal
from tests.support.frameworks import NumPy, Torch
from tests.support.processes import start_python, wait_for_output
from vicinal.runtime.threads import _read_cpu_quotas

NEIGHBORS = np.random.default_rng(0).integers(0, 5000, (5000, 8))
CLOUDS = make_normal(3, 5000, 3)
LAST = {"data_format": "channels_last"}
CALLS = [
    (lambda x, w: vc.conv2d(x, w, 1, "same"), [(3, 30, 33, 70), (3, 3, 70, 130)]),
    (lambda x, w: vc.conv2d(x, w, 1, "same"), [(2, 13, 14, 150), (3, 3, 150, 130)]),
    (lambda x, w: vc.conv2d(x, w, 2, "same"), [(3, 40, 33, 70), (3, 3, 70, 300)]),
    (lambda x, w: vc.conv2d(x, w, 2, 3), [(3, 80, 90, 3), (7, 7, 3, 32)]),
    (lambda x, w: vc.conv2d(x, w), [(2, 150, 160, 8), (3, 3, 8, 2)]),
    (lambda x, w: vc.depthwise_conv2d(x, w), [(3, 60, 63, 40), (5, 5, 40, 1)]),
    (vc.dilation2d, [(2, 150, 160, 3), (3, 3, 3)]),
    (vc.erosion2d, [(2, 60, 63, 20), (7, 7, 20)]),
    (lambda x: vc.avg_pool2d(x, 3, 2, **LAST), [(2, 90, 93, 40)]),
    (lambda x: vc.opening(x, vc.disk(7), **LAST), [(2, 150, 160, 3)]),
    (lambda x: vc.reconstruction(x - 1, x, vc.box(3, 3), **LAST), [(2, 50, 60, 3)]),
    (lambda x: vc.flex_pool(x, NEIGHBORS), [(5000, 70)]),
    (
        lambda x, positions, *weights: vc.flex_conv(x, positions, NEIGHBORS, *weights),
        [(5000, 37), (5000, 3), (3, 37, 43), (37, 43)],
    ),
    (lambda x: vc.knn_interpolate(x, CLOUDS[0], CLOUDS[1]), [(5000, 37)]),
]
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def compute_result_bytes(framework):
    """The bytes of every result and gradient."""
    results = []
    for f, shapes in CALLS:
        arrays = [make_normal(*shape) for shape in shapes]
        y, gradients = framework.value_and_grads(lambda *arrays, f=f: (y := f(*arrays)) * y, arrays)
        results += [array.tobytes() for array in (y, *gradients)]
    clouds, batch = framework.array(CLOUDS), np.arange(15000) // 4000
    others = (
        *vc.knn(clouds, 9),
        vc.farthest_point_sample(clouds, 500),
        vc.idiss_sample(clouds[0], NEIGHBORS, 500, seed=0),
        vc.voxel_sample(clouds.reshape(-1, 3), 0.2, batch=batch),
        vc.erosion2d(framework.array(make_normal(400, 500) < 2), vc.disk(7)),
    )
    return results + [np.asarray(array).tobytes() for array in others]


@pytest.fixture
def restore_torch_thread_count():
    previous_count = torch.get_num_threads()
    yield
    torch.set_num_threads(previous_count)


def test_thread_count_does_not_change_results(restore_thread_count, restore_torch_thread_count):
    vc.set_num_threads(1)
    expected = compute_result_bytes(NumPy)
    for thread_count in (1, 2, 2, 3, 7, 32):
        vc.set_num_threads(thread_count)
        torch.set_num_threads(thread_count)
        assert vc.get_num_threads() == thread_count
        assert compute_result_bytes(NumPy) == expected and compute_result_bytes(Torch) == expected


@pytest.mark.parametrize("thread_count", [1, 2])
def test_concurrent_callers(thread_count, framework, restore_torch_thread_count):
    torch.set_num_threads(thread_count)
    expected = compute_result_bytes(framework)
    with ThreadPoolExecutor(4) as executor:
        assert all(results == expected for results in executor.map(compute_result_bytes, [framework] * 8))
    assert torch.get_num_threads() == thread_count


def run_forward(framework):
    """Avoids PyTorch's parallel operators, which deadlock in a forked worker."""
    array = torch.from_numpy if framework is Torch else np.asarray
    return [np.asarray(f(*(array(make_normal(*shape)) for shape in shapes))).tobytes() for f, shapes in CALLS[:-3]]


@requires_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers(framework):
    expected = compute_result_bytes(framework)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(run_forward, [framework] * 4).get(600) == [run_forward(framework)] * 4
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 600, "collate_fn": compute_result_bytes}
    assert list(torch.utils.data.DataLoader([framework] * 2, None, **options)) == [expected] * 2


@requires_fork
def test_first_imported_in_a_forked_child():
    code = """
import os, signal, warnings, torch
warnings.simplefilter("ignore")
x = torch.ones(4, 64, 64, 32).sin()
if os.fork() == 0:
    signal.alarm(120)
    import vicinal
    print(tuple(vicinal.max_pool2d(x, 2, data_format="NHWC").shape), flush=True)
    os._exit(0)
os.wait()
"""
    assert wait_for_output(start_python(code)) == "(4, 32, 32, 32)"


@requires_fork
@pytest.mark.parametrize("function_name", ["<module>", "_build"], ids=["import", "compilation"])
def test_fork_during_the_first_call_of_another_thread(function_name, tmp_path):
    code = f"""
import os, signal, sys, threading, time, warnings
import vicinal as vc
warnings.simplefilter("ignore")
is_inside = threading.Event()

def pause(frame, event, argument):
    if frame.f_code.co_filename.endswith("jit.py") and frame.f_code.co_name == {function_name!r}:
        sys.settrace(None)
        is_inside.set()
        time.sleep(0.5)

def pool():
    return vc.flex_pool([[1.0], [5.0]], [[0, 1]]).item()

signal.alarm(240)
threading.settrace(pause)
threading.Thread(target=pool).start()
assert is_inside.wait(120)
if os.fork() == 0:
    signal.alarm(120)
    print(pool(), flush=True)
    os._exit(0)
os.wait()
"""
    assert wait_for_output(start_python(code, NUMBA_CACHE_DIR=str(tmp_path))) == "5.0"


def test_workers_inherit_the_flush_to_zero_mode():
    code = """
import jax, numpy as np, torch, vicinal as vc
vc.set_num_threads(4), torch.set_num_threads(4)
x, filter = np.full((4, 256, 256, 1), 1e-40, np.float32), np.ones((1, 1, 1, 16), np.float32)
jax.jit(lambda x: vc.conv2d(x, filter))(x).block_until_ready()

def get_zero_fractions():
    results = [np.asarray(vc.conv2d(array, filter)) for array in (x, torch.from_numpy(x)) for _ in range(5)]
    return {float((y.view(np.int32) == 0).mean()) for y in results}

print(get_zero_fractions())
torch.set_flush_denormal(True)
print(get_zero_fractions())
torch.set_flush_denormal(False)
print(get_zero_fractions())
"""
    assert wait_for_output(start_python(code)).split() == ["{0.0}", "{1.0}", "{0.0}"]


@pytest.mark.parametrize("thread_limit", [0, 1])
def test_calls_finish_when_no_more_threads_can_start(thread_limit):
    code = f"""
import threading, numpy as np, vicinal as vc
from vicinal.kernels.cpu.parallel import launch
start = threading.Thread.start

def start_within_limit(thread):
    if threading.active_count() > {thread_limit}:
        raise RuntimeError("can't start new thread")
    start(thread)

threading.Thread.start, launch.SIGNAL_INTERVAL = start_within_limit, 1000
vc.set_num_threads(4)
x = np.ones((999, 999))
print(vc.max_pool2d(x, 2).sum(), vc.reconstruction(np.eye(999), x, vc.box(3, 3)).sum())
"""
    assert wait_for_output(start_python(code)) == f"{499.0**2} {999.0**2}"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, [3]),
        ("3:memory:/a\n2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [1]),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cgroup_quotas(membership, files, expected, tmp_path):
    contents = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(_read_cpu_quotas(tmp_path)) == expected


def test_environment_sets_the_default():
    code = "import vicinal; print(vicinal.get_num_threads())"
    assert wait_for_output(start_python(code, VICINAL_NUM_THREADS="5")) == "5"
    assert wait_for_output(start_python(code, VICINAL_NUM_THREADS="5", OMP_NUM_THREADS="1")) == "5"
    assert wait_for_output(start_python(code, VICINAL_NUM_THREADS="", OMP_NUM_THREADS="1,4")) == "1"
    assert "VICINAL_NUM_THREADS is 'many'" in start_python(code, VICINAL_NUM_THREADS="many").communicate()[1]
    with pytest.raises(ValueError, match="set_num_threads"):
        vc.set_num_threads(0)


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores on Linux")
def test_worker_affinity_excludes_the_calling_core():
    code = """
import os, threading, numpy as np, vicinal as vc
x, allowed = np.ones((999, 999)), os.sched_getaffinity(0)
vc.set_num_threads(2)
vc.max_pool2d(x, 2)
(worker,) = (os.sched_getaffinity(each.native_id) for each in threading.enumerate() if each.name == "vicinal")
print(os.sched_getaffinity(0) == allowed, worker < allowed, len(allowed - worker))
os.sched_setaffinity(0, {min(worker)})
print(vc.max_pool2d(x, 2).min())
"""
    assert wait_for_output(start_python(code)).split() == ["True", "True", "1", "1.0"]
