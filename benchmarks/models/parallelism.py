"""How well the launches of a model at batch 1 could use 64 threads, from their task counts and estimated costs.

It times nothing. The bound assumes equal tasks, and ignores memory bandwidth.
"""

from unittest import mock

import torch

from benchmarks.models import peers
from benchmarks.network_steps import make_input
from vicinal.kernels.cpu.parallel.launch import KernelLaunch
from vicinal.kernels.cpu.parallel.program import Program
from vicinal.nn import accelerate
from vicinal.ops.rounding import ceil_div
from vicinal.runtime.recording import active_recording

THREAD_COUNT = 64


def list_launches(function, is_frozen):
    """The launches that `function` plans for THREAD_COUNT threads. None of them runs."""
    launches, call_launch = [], KernelLaunch.__call__

    def record_launch(launch, *arrays):
        if is_frozen == bool(active_recording.get()):  # a frozen graph's other launches pack its filters, once
            launches.append(launch)
        call_launch(launch, *arrays)

    with (
        mock.patch("torch.get_num_threads", lambda: THREAD_COUNT),
        mock.patch.object(KernelLaunch, "__call__", record_launch),
        mock.patch.object(Program, "run", lambda *arguments: True),
        mock.patch("vicinal.frameworks.torch.replay.should_record", lambda key: False),
    ):
        function()
    return launches


def estimate_duration(launch):
    thread_count = min(THREAD_COUNT, launch.max_thread_count)
    return launch.cost / launch.task_count * ceil_div(launch.task_count, thread_count)


def report_parallelism(name, model, sample_shape):
    model, x = peers.convert_to_channels_last(model, make_input(1, sample_shape))
    calls = {
        "frozen": torch.no_grad()(lambda: peers.make_frozen_call(model, x)),
        "accelerate, with gradients": lambda: accelerate(model)(x).sum().backward(),
    }
    for mode, call in calls.items():
        launches = list_launches(call, mode == "frozen")
        duration = sum(map(estimate_duration, launches))
        serial = sum(launch.cost for launch in launches if launch.task_count == 1)
        speedup = sum(launch.cost for launch in launches) / duration
        print(f"{name:20} {mode:27} at most {speedup:4.1f}x one thread; {serial / duration:3.0%} in single tasks")
