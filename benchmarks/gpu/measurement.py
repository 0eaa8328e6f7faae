"""The tasks that check and time the GPU kernels. Each runs in a worker, and returns plain data."""

import contextlib
import functools
import time

import torch

import vicinal as vc
from benchmarks.gpu.cases import GPU_CASES
from benchmarks.gpu.mode import DEVICE, IS_INTERPRETED, make_random_tensor, select_for_mode, use_gpu_kernels
from benchmarks.gpu.peers import FORWARD_ONLY
from benchmarks.gpu.workers import describe_error
from benchmarks.harness import measure_median_times
from tests.conformance import CASES, Torch, check_case
from vicinal.nn import FlexSegNet

OURS = "vicinal"
DIFFERS = "its result differs"
QUEUED_SECONDS = 0.005  # of calls between two GPU synchronizations
SLOW_SECONDS = 0.1  # a longer call is timed once
# Relative errors. Implementations break ties differently, and a few windows per million have a tie.
TOLERANCES = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 3e-2}


def check_conformance(index):
    case = CASES[index]
    uses_cudnn = "avg_pool" in case.operator or ("conv" in case.operator and "flex" not in case.operator)
    with vc.use_backend(select_for_mode(None, "torch")) if uses_cudnn else use_gpu_kernels():
        check_case(case, Torch(DEVICE))


def _synchronize():
    if not IS_INTERPRETED:
        torch.cuda.synchronize()


def _measure_seconds(call, repeat_count=1):
    _synchronize()
    start = time.perf_counter()
    for _ in range(repeat_count):
        call()
    _synchronize()
    return time.perf_counter() - start


def measure_call_times(calls):
    """Return the seconds per call, with several calls queued on the GPU, as in a network."""
    times = {name: _measure_seconds(call) for name, call in calls.items()}
    if IS_INTERPRETED:
        return times
    fast_names = [name for name in calls if name == OURS or times[name] < SLOW_SECONDS]
    repeat_counts = {name: max(1, int(QUEUED_SECONDS / times[name])) for name in fast_names}
    bursts = {name: functools.partial(_measure_seconds, calls[name], repeat_counts[name]) for name in fast_names}
    burst_times = measure_median_times(bursts, pause_seconds=0)
    return times | {name: burst_times[name] / repeat_counts[name] for name in fast_names}


def measure_copy_bandwidth():
    src = make_random_tensor(select_for_mode(1 << 27, 1 << 10))
    src.clone()
    return 2 * src.nbytes / measure_call_times({OURS: src.clone})[OURS]


@torch.no_grad()
@use_gpu_kernels()
def measure_segmentation(point_count):
    """Time one forward pass over a sinusoidal surface. PyTorch warns if the pass synchronizes with the GPU."""
    network = FlexSegNet(4, 8, device=DEVICE, **select_for_mode({}, {"widths": (4, 4), "k": 2})).eval()
    ground = torch.rand(point_count, 2, device=DEVICE) * 1000
    positions = torch.cat([ground, (ground / 30).sin().sum(1, keepdim=True) * 5], 1)
    run_network = functools.partial(network, make_random_tensor(point_count, 4), positions)
    if IS_INTERPRETED:
        return {"seconds": _measure_seconds(run_network), "peak_bytes": 0}
    try:
        run_network()  # compile the kernels
        torch.cuda.reset_peak_memory_stats()
        seconds = _measure_seconds(_warn_on_synchronization()(run_network))
    except torch.OutOfMemoryError:
        return None
    return {"seconds": seconds, "peak_bytes": torch.cuda.max_memory_allocated()}


@contextlib.contextmanager
def _warn_on_synchronization():
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _prepare_case(name):
    """Return the case's inputs, and `needs_grad` for each of its passes."""
    torch.compiler.reset()  # otherwise a function compiled for many shapes reaches the recompile limit
    torch.manual_seed(0)
    inputs = GPU_CASES[name].make_inputs()
    return inputs, (False, True) if _get_leaves(inputs) else (False,)


def _get_leaves(inputs):
    return [value for value in inputs if getattr(value, "requires_grad", False)]


def _run_pass(function, inputs, dy):
    """Return the result, followed by the gradients unless `dy` is None."""
    with torch.set_grad_enabled(dy is not None):
        y = function(*inputs)
        return [y.detach(), *(() if dy is None else torch.autograd.grad(y, _get_leaves(inputs), dy))]


@use_gpu_kernels()
def compile_implementation(name, implementation):
    """Run each pass once, which fills the compilers' disk caches. `measure_case` reports the errors."""
    function = GPU_CASES[name].ours if implementation == OURS else GPU_CASES[name].peers[implementation]
    with contextlib.suppress(Exception):
        inputs, passes = _prepare_case(name)
        (y,) = _run_pass(function, inputs, None)
        if passes[-1] and implementation not in FORWARD_ONLY:
            _run_pass(function, inputs, torch.randn_like(y))


@use_gpu_kernels()
def measure_case(name, peers):
    """Return a record for each pass: the bytes that it must transfer, the times, and why any peer has none."""
    case, (inputs, passes), records, dy = GPU_CASES[name], _prepare_case(name), [], None
    for needs_grad in passes:
        calls, peer_errors = {OURS: functools.partial(_run_pass, case.ours, inputs, dy)}, {}
        expected = calls[OURS]()
        for peer in (peer for peer in peers if not (needs_grad and peer in FORWARD_ONLY)):
            call = functools.partial(_run_pass, case.peers[peer], inputs, dy)
            if error := _check_peer(call, expected[: 1 if case.has_many_ties else None]):
                peer_errors[peer] = error
            else:
                calls[peer] = call
        byte_count = sum(getattr(value, "nbytes", 0) for value in (*inputs, dy, *expected))
        record = {"pass": "both" if needs_grad else "forward", "byte_count": byte_count, "peer_errors": peer_errors}
        records.append(record | {"seconds": measure_call_times(calls)})
        dy = torch.randn_like(expected[0]) if passes[-1] else None
    return records


def _check_peer(call, expected):
    try:
        return None if all(map(is_close, call(), expected)) else DIFFERS
    except Exception as error:  # typically out of memory
        return describe_error(error)


def is_close(actual, expected):
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():  # sampled indices, which diverge permanently after the first tie
        return torch.equal(actual[:100].long(), expected[:100].long())
    return bool((actual.float() - expected.float()).norm() <= TOLERANCES[expected.dtype] * expected.float().norm())
