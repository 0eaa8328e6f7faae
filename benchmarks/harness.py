"""The shared method: check the results, time the implementations in alternating bursts, and compare medians."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

PAUSE_SECONDS = 0.05  # before each burst, so that the previous implementation's idle threads stop spinning
BURST_SECONDS = 0.03  # of repeated calls, per implementation and round
ROUND_COUNT = 5
RNG = np.random.default_rng(0)


class BenchmarkCase(NamedTuple):
    """`ours` maps an interface to a call, and `peers` maps a library to a call. Each returns one or more arrays."""

    group: str
    label: str
    ours: dict[str, Callable]
    peers: dict[str, Callable]
    tolerance: float | None = 1e-4  # of the relative error; None skips the check, for a peer with a different result
    parent_group: str = ""  # a second group whose summary includes this case


class PostprocessedCall:
    """A call whose results `postprocess` converts before they are compared. The conversion is not timed."""

    def __init__(self, call, postprocess):
        self.call, self.postprocess = call, postprocess

    def __call__(self):
        return self.call()


def make_random_array(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


def format_shape(shape):
    return "x".join(map(str, shape))


def _compute_results(call):
    results = call()
    results = results if isinstance(results, list | tuple) else [results]
    arrays = [np.asarray(result.detach() if hasattr(result, "detach") else result) for result in results]
    return call.postprocess(*arrays) if isinstance(call, PostprocessedCall) else arrays


def check_results(case):
    """Assert that every implementation matches the first of `case.ours` within `case.tolerance`."""
    (_, reference), *others = *case.ours.items(), *case.peers.items()
    expected_results = _compute_results(reference)
    for name, call in others:
        for actual, expected in zip(_compute_results(call), expected_results, strict=True):
            difference = np.subtract(actual, expected, dtype=float)
            error = np.linalg.norm(difference.ravel()) / (np.linalg.norm(expected.astype(float)) or 1)
            assert error <= case.tolerance, f"{case.label}: {name} has relative error {error:.1e} > {case.tolerance}"


def measure_median_times(calls, burst_seconds=BURST_SECONDS, round_count=ROUND_COUNT, pause_seconds=PAUSE_SECONDS):
    """Return the median seconds of each call. With `burst_seconds=0`, time one call after each pause."""
    times = defaultdict(list)
    for _ in range(round_count if burst_seconds else 3 * round_count):
        for name, call in calls.items():
            time.sleep(pause_seconds)
            deadline = time.perf_counter() + burst_seconds
            while True:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                times[name].append(end - start)
                if end > deadline:
                    break
    return {name: statistics.median(samples) for name, samples in times.items()}


def get_peak_memory():
    """Return this process's peak resident bytes. `getrusage` would include the parent's peak from before the exec."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def run_cases(cases, match="", burst_seconds=BURST_SECONDS):
    """Print each case's speedup over its fastest peer, then each group's geometric mean and minimum."""
    speedups = defaultdict(list)
    for case in cases:
        if match not in f"{case.group} {case.label}":
            continue
        if case.tolerance is not None:
            check_results(case)
        times = measure_median_times(case.ours | case.peers, burst_seconds)
        peer = min(case.peers, key=times.get)
        cells = [f"{case.group:28} {case.label:34} {peer:>10} {times[peer] * 1e3:9.4f} ms"]
        for interface in case.ours:
            speedup = times[peer] / times[interface]
            for group in filter(None, (case.group, case.parent_group)):
                speedups[group, interface].append(speedup)
            cells.append(f"{interface} {times[interface] * 1e3:9.4f} ms {speedup:6.2f}x")
        print(" | ".join(cells), flush=True)
    for (group, interface), values in speedups.items():
        mean = statistics.geometric_mean(values)
        print(f"{group} through {interface}: {mean:.2f}x, worst {min(values):.2f}x, {len(values)} cases")
