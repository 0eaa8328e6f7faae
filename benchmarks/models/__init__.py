"""Whole models: frozen inference, `accelerate`, `torch.compile` without freezing, and the first result."""

import copy
import statistics
from collections import defaultdict

import torch

from benchmarks.harness import measure_median_times
from benchmarks.models import parallelism, peers, startup
from benchmarks.models.architectures import ARCHITECTURES, load_model
from benchmarks.network_steps import make_inference_step, make_input, make_training_step
from vicinal.nn import accelerate

INFERENCE_BATCH_SIZES = 1, 8
TRAINING_BATCH_SIZE = 4
TOLERANCE = 1e-3


def measure_frozen(model, sample_shape):
    for batch_size in INFERENCE_BATCH_SIZES:
        torch.compiler.reset()  # both compilers count toward one limit of recompilations
        x = make_input(batch_size, sample_shape)
        eager_model, eager_input = peers.convert_to_channels_last(model, x)
        with torch.no_grad():
            calls = {
                "vicinal": peers.make_frozen_call(model, x),
                "ONNX Runtime": peers.make_onnx_runtime_call(model, x),
                "Inductor": peers.make_inductor_call(model, x),
                "eager": lambda model=eager_model, x=eager_input: model(x),
            }
            for call in calls.values():
                torch.testing.assert_close(call(), calls["eager"](), rtol=0, atol=TOLERANCE)
            times = measure_median_times(calls, burst_seconds=0.25)
        yield f"frozen, batch {batch_size}", times


def compare_steps(make_step, models, x, dtype="float32"):
    steps = {name: make_step(model, x, dtype) for name, model in models.items()}
    for step in (*steps.values(), steps["vicinal"]):  # a call is prepared after its second run
        step()
    return measure_median_times(steps, burst_seconds=0.15, round_count=5 if dtype == "float32" else 1)


def measure_accelerated(model, sample_shape, dtype="float32"):
    for work, make_step, batch_size in (
        ("inference", make_inference_step, 1),
        ("training", make_training_step, TRAINING_BATCH_SIZE),
    ):
        x = make_input(batch_size, sample_shape)
        formats = {"channels last": peers.convert_to_channels_last(model, x), "contiguous": (copy.deepcopy(model), x)}
        for name, (eager_model, x) in formats.items():
            models = {"vicinal": accelerate(copy.deepcopy(eager_model)), "eager": eager_model}
            yield f"accelerate, {work}, {name}, {dtype}", compare_steps(make_step, models, x, dtype)


def measure_compiled(model, sample_shape):
    model, x = peers.convert_to_channels_last(model, make_input(TRAINING_BATCH_SIZE, sample_shape))
    models = {"vicinal": torch.compile(copy.deepcopy(model), backend="vicinal"), "accelerate": accelerate(model)}
    yield "compiled, training", compare_steps(make_training_step, models, x)


MEASUREMENTS = {
    "frozen": measure_frozen,
    "accelerate": measure_accelerated,
    "autocast": lambda *arguments: measure_accelerated(*arguments, dtype="bfloat16"),
    "compiled": measure_compiled,
}


def main(arguments):
    speedups = defaultdict(list)
    for name in filter(lambda name: arguments.match in name, ARCHITECTURES):
        for mode in filter(MEASUREMENTS.__contains__, arguments.modes):
            torch.compiler.reset()
            for group, times in MEASUREMENTS[mode](load_model(name), ARCHITECTURES[name].sample_shape):
                speedup = min(time for peer, time in times.items() if peer != "vicinal") / times["vicinal"]
                for label in (group, f"{group}, held out") if ARCHITECTURES[name].is_held_out else (group,):
                    speedups[label].append(speedup)
                cells = " | ".join(f"{peer} {time * 1e3:7.2f} ms" for peer, time in times.items())
                print(f"{name:20} {group:46} {speedup:5.2f}x | {cells}", flush=True)
        if "parallelism" in arguments.modes:
            torch.compiler.reset()
            parallelism.report_parallelism(name, load_model(name), ARCHITECTURES[name].sample_shape)
    for group, values in speedups.items():
        print(f"{group}: {statistics.geometric_mean(values):.2f}x, worst {min(values):.2f}x, {len(values)} models")
    if "startup" in arguments.modes:
        startup.report_startup()
