"""Compilation time, startup time, per-call overhead, peak memory, and the slowdown after a PyTorch op."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
import torch

import vicinal as vc
from benchmarks.harness import make_random_array

SETUP = "import time, numpy as np, vicinal as vc; x = np.ones((2, 32, 32, 32), 'f'); w = np.ones((3, 3, 32, 32), 'f')"
FIRST_CALLS = {
    "conv2d, Winograd": "vc.conv2d(x, w)",
    "conv2d, direct": "vc.conv2d(x, w, 2)",
    "conv2d_backprop_filter": "vc.conv2d_backprop_filter(x, x, w.shape, 1, 'same')",
    "dilation2d": "vc.dilation2d(x, w[..., 0])",
    "flex_pool": "vc.flex_pool(x[0, 0], np.zeros((32, 4), int))",
}
PEAK_MEMORY_SCRIPT = """
import numpy as np, vicinal as vc
def read_megabytes(field):
    return next(int(line.split()[1]) for line in open('/proc/self/status') if line.startswith(field)) / 1024
x = np.random.default_rng(0).random((1, 1024, 1024, 3), 'f'); dy = x.copy()
gradient = vc.grad(lambda x: vc.dilation2d(x, footprint=np.ones(({0}, {0}))))
gradient(x[:, :110, :110].copy())
before = read_megabytes('VmRSS'); gradient(x, dy)
print((read_megabytes('VmHWM') - before) * 2**20 / x.nbytes)
"""


def _run_python(code, **environment):
    """Run `code` in a new process, and return the elapsed seconds and its standard output."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
    return time.perf_counter() - start, output


def _report_startup():
    for name, call in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as directory:
            code = f"{SETUP}; start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
            print(
                f"first call from a cold cache, {name}: {float(_run_python(code, NUMBA_CACHE_DIR=directory)[1]):.1f} s"
            )
    programs = {"first gradient": f"{SETUP}; vc.grads(vc.conv2d)([x, w])", "import torch": "import torch"}
    for name, code in programs.items():
        print(f"new process, warm cache, {name}: {statistics.median(_run_python(code)[0] for _ in range(5)):.2f} s")


def _report_tiny_calls():
    x, filter, heights, neighbors = (
        make_random_array(1, 5, 5, 2),
        make_random_array(3, 3, 2, 2),
        make_random_array(3, 3, 2),
        np.zeros((5, 3), int),
    )
    calls = {
        "conv2d": lambda: vc.conv2d(x, filter),
        "dilation2d": lambda: vc.dilation2d(x, heights),
        "max_pool2d": lambda: vc.max_pool2d(x, 2),
        "flex_pool": lambda: vc.flex_pool(x[0, 0], neighbors),
    }
    for name, call in calls.items():
        print(f"tiny {name}: {statistics.median(timeit.repeat(call, number=1000, repeat=9)) * 1e3:.1f} µs")


def _report_calls_after_torch():
    x, filter = torch.tensor(make_random_array(8, 28, 28, 128)), torch.tensor(make_random_array(3, 3, 128, 128))
    for name, call in {
        "conv2d": lambda: vc.conv2d(x, filter),
        "dilation2d": lambda: vc.dilation2d(x, filter[:, :, 0]),
    }.items():
        times = {False: [], True: []}
        for is_after_torch in [False, True] * 5:
            for _ in range(30):
                if is_after_torch:
                    x.relu()
                times[is_after_torch].append(timeit.timeit(call, number=1))
        slowdown = statistics.median(times[True]) / statistics.median(times[False])
        print(f"{name} right after a torch op: {slowdown:.2f} of its standalone time")


def main():
    _report_startup()
    _report_tiny_calls()
    _report_calls_after_torch()
    for size in (3, 99) if sys.platform == "linux" else ():
        image_count = float(_run_python(PEAK_MEMORY_SCRIPT.format(size))[1])
        print(f"peak memory, {size}x{size} dilation and gradient: {image_count:.1f} images")
