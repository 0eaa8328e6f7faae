"""The command's phases: parallel checks, parallel compilation, then GPU and CPU timings, one task at a time."""

import math
import os
import platform
import random
import time
from collections import defaultdict
from importlib.util import find_spec

import torch
import triton

import vicinal as vc
from benchmarks.gpu import cpu_scaling, graphs, measurement
from benchmarks.gpu.cases import CORE_CASES, GPU_CASES
from benchmarks.gpu.measurement import OURS
from benchmarks.gpu.mode import IS_INTERPRETED, select_for_mode
from benchmarks.gpu.peers import PACKAGES
from benchmarks.gpu.report import ROW_FORMAT, Report
from benchmarks.gpu.workers import INTERRUPTED, SKIPPED, Task, run_tasks
from tests.conformance import CASES
from vicinal.runtime.triton_support import get_device_unavailable_reason

WORKER_COUNT = select_for_mode(min(16, vc.get_num_threads()), 1)
WORKER_ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the workers already occupy every core
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # jztree's JAX would reserve most of the GPU's memory
}
CHECK_TIMEOUT, TIMING_TIMEOUT = select_for_mode((180, 60), (math.inf, math.inf))  # seconds per task
SEGMENTATION_POINT_COUNT = select_for_mode(18_000_000, 40)


def main(match, deadline, output_path):
    """Return the exit status. `deadline` is a value of `time.monotonic`."""
    if not (IS_INTERPRETED or torch.cuda.is_available()):
        return "PyTorch finds no CUDA GPU. With TRITON_INTERPRET=1 this command runs on the CPU."
    if reason := get_device_unavailable_reason("cuda:0"):
        return f"The Triton kernels cannot run, since {reason}."
    os.environ.update(WORKER_ENVIRONMENT | dict(os.environ))
    machine = {
        "gpu": "Triton's interpreter (times are not meaningful)" if IS_INTERPRETED else torch.cuda.get_device_name(),
        "core_count": vc.get_num_threads(),
        "python": platform.python_version(),
        **{package.__name__: package.__version__ for package in (torch, triton, vc)},
    }
    missing_peers = sorted(peer for peer, package in PACKAGES.items() if not find_spec(package))
    print("{gpu}; {core_count} cores; PyTorch {torch}, Triton {triton}".format_map(machine))
    installed_peers = [peer for peer in PACKAGES if peer not in missing_peers]
    print(f"Peers: {', '.join(installed_peers)}. Not installed: {', '.join(missing_peers) or 'none'}.")

    benchmark = Benchmark(Report(output_path, machine, missing_peers), match, missing_peers)
    # Each phase may use this fraction of the remaining time.
    phases = {benchmark.run_checks: 0.45, benchmark.compile_cases: 0.35, benchmark.time_gpu: 0.7, benchmark.time_cpu: 1}
    for run_phase, fraction in phases.items():
        run_phase(time.monotonic() + fraction * (deadline - time.monotonic()))
    return benchmark.report.finish()


class Benchmark:
    def __init__(self, report, match, missing_peers):
        self.report, self.match, self.missing_peers = report, match, missing_peers
        self.is_abridged = IS_INTERPRETED and not match  # the interpreter is too slow for every case
        self.gpu_names = [name for name in (CORE_CASES if self.is_abridged else GPU_CASES) if match in name]
        self.cpu_names = [name for name in cpu_scaling.CPU_CASES if match in name and not self.is_abridged]
        self.excluded_peers = defaultdict(
            dict
        )  # by case, the error of each peer that crashed or did not compile in time

    def list_peers(self, name):
        excluded = {*self.missing_peers, *self.excluded_peers[name]}
        return [peer for peer in GPU_CASES[name].peers if peer not in excluded]

    def run_checks(self, deadline):
        """The conformance cases, and the training steps, which start first because they take longest."""
        steps = [
            Task(f"training step, {model}, {mode}", graphs.check_training_step, (model, mode), is_isolated=True)
            for model, mode in graphs.CHECKS
        ]
        steps = [task for task in steps if self.match in task.name and not self.is_abridged]
        cases = [Task(case.id, measurement.check_conformance, (index,)) for index, case in enumerate(CASES)]
        cases = [task for task in cases if self.match in task.name][:: select_for_mode(1, 60)]
        random.Random(0).shuffle(cases)  # adjacent cases would compile the same kernels at the same time
        counts = self.report.data["conformance"]
        counts["case_count"] = len(cases)
        for task, result in self.report.iterate_results(
            run_tasks(steps + cases, WORKER_COUNT, deadline, CHECK_TIMEOUT)
        ):
            if task in steps:
                self.report.data["training_steps"].append({"name": task.name, "cudagraph_skip_count": result})
            else:
                counts["passed_count"] += 1
        print("Conformance: {passed_count} of {case_count} cases pass.".format_map(counts))
        self.report.print_training_steps()

    def compile_cases(self, deadline):
        """Fill the disk caches, so that the timing phases compile little."""
        if self.is_abridged:
            return
        tasks = [(cpu_scaling.compile_cpu_case, name) for name in self.cpu_names]
        if self.match in "FlexSegNet" and not IS_INTERPRETED:
            tasks.append((measurement.measure_segmentation, 1_000_000))
        tasks += [(measurement.compile_implementation, name, OURS) for name in self.gpu_names]
        tasks += [
            (measurement.compile_implementation, name, peer)
            for name in self.gpu_names
            for peer in self.list_peers(name)
        ]
        for task, _, error in run_tasks(
            [Task("", _call_with_memory_limit, task) for task in tasks], WORKER_COUNT, deadline
        ):
            function, *arguments = task.arguments
            if function is measurement.compile_implementation and arguments[1] != OURS and error not in (None, SKIPPED):
                name, peer = arguments
                self.excluded_peers[name][peer] = "timeout while compiling" if error == INTERRUPTED else error

    def time_gpu(self, deadline):
        tasks = [Task(name, measurement.measure_case, (name, self.list_peers(name))) for name in self.gpu_names]
        tasks[:0] = [Task("copy", measurement.measure_copy_bandwidth)] if tasks else []
        if self.match in "FlexSegNet":
            tasks.insert(0, Task("FlexSegNet", measurement.measure_segmentation, (SEGMENTATION_POINT_COUNT,)))
        for task, result in self.report.iterate_results(run_tasks(tasks, 1, deadline, TIMING_TIMEOUT)):
            if task.name == "FlexSegNet":
                self.report.add_segmentation(SEGMENTATION_POINT_COUNT, result)
            elif task.name == "copy":
                self.report.add_copy_bandwidth(result)
            else:
                self.report.add_gpu_records(task.name, result, self.excluded_peers[task.name])
        self.report.summarize_gpu_records()

    def time_cpu(self, deadline):
        tasks = [Task(name, cpu_scaling.measure_cpu_case, (name, self.missing_peers)) for name in self.cpu_names]
        if tasks:
            print(ROW_FORMAT.format("", "threads", "ms", "speedup", "", "best peer", "ms", "ratio"))
        for task, records in self.report.iterate_results(run_tasks(tasks, 1, deadline, TIMING_TIMEOUT)):
            self.report.add_cpu_records(task.name, records)


def _call_with_memory_limit(function, *arguments):
    """Without a limit, one peer's temporaries could exhaust the GPU's memory for the other workers."""
    if not IS_INTERPRETED:
        torch.cuda.set_per_process_memory_fraction(min(1.0, 1.5 / WORKER_COUNT))
    function(*arguments)
