"""Seeded random shapes for every public operator, forward and backward, through every interface."""

import itertools
import json
import statistics
import zlib
from pathlib import Path

from benchmarks.harness import BenchmarkCase, check_results, measure_median_times
from benchmarks.sweep import chart, commands, convolution, morphology, points  # noqa: F401
from benchmarks.sweep.cases import CASE_SAMPLERS, ShapeSampler
from benchmarks.sweep.interfaces import INTERFACES

_SLOW_RATIO = 0.9


def main(options, output_directory=Path("bench-results")):
    """`options` holds the parsed command line of `python -m benchmarks`."""
    measurements = _measure_operators(options)
    if "command" in options.interfaces and not options.families and options.match in "commands":
        measurements = itertools.chain(measurements, commands.measure_commands(ShapeSampler(options.seed)))
    records = []
    for operator, label, times in measurements:
        case_records = _make_records(operator, label, times)
        records += case_records
        seconds = min(record["seconds"] for record in case_records)
        cells = " ".join(f"{record['ratio']:6.2f}x" for record in case_records if record["ratio"])
        print(f"{operator:26} {label:72} {seconds * 1e3:8.2f} ms {cells}", flush=True)
    output_directory.mkdir(exist_ok=True)
    (output_directory / "sweep.json").write_text(json.dumps({"seed": options.seed, "records": records}, indent=1))
    chart.draw_chart(records, output_directory / "sweep.png")
    _print_summary(records, options.min_ms)
    print(f"Wrote {output_directory}/sweep.json and {output_directory}/sweep.png")


def _measure_operators(options):
    """Yield each selected case's operator, label, and seconds by interface and peer."""
    interfaces = {name: make_call for name, make_call in INTERFACES.items() if name in options.interfaces}
    for operator, (family, sample_case) in CASE_SAMPLERS.items():
        if not interfaces or options.match not in operator or (options.families and family not in options.families):
            continue
        for index in range(options.draws):
            # Each case has its own seed, so that the filters do not change its shapes.
            case = sample_case(ShapeSampler(options.seed, zlib.crc32(operator.encode()), index), operator)
            for needs_grad in (False, True) if case.grad_count else (False,):
                if ours := {name: call for name, make in interfaces.items() if (call := make(case, needs_grad))}:
                    yield _measure_case(operator, case, ours, needs_grad)


def _measure_case(operator, case, ours, needs_grad):
    peers = {f"peer {name}": call for name, make_call in case.peers.items() if (call := make_call(needs_grad))}
    calls, label = ours | peers, case.label + " with gradients" * needs_grad
    # float16 has frequent ties and rounds sums differently, and soft_skeleton's peer splits gradients among ties.
    is_inexact = case.arrays[0].dtype == "float16" or (needs_grad and operator == "soft_skeleton")
    for call in calls.values():
        call()
    if case.tolerance and not (is_inexact and needs_grad):
        tolerance = 0.05 if is_inexact else case.tolerance
        check_results(BenchmarkCase(operator, f"{operator} {label}", ours, peers, tolerance))
    # Take the fastest round, because a thread's wake-up can stall the whole of a 10 ms round.
    rounds = [measure_median_times(calls, 0.01, round_count=1, pause_seconds=0.02) for _ in range(3)]
    return operator, label, {name: min(times[name] for times in rounds) for name in calls}


def _make_records(operator, label, times):
    """Return a record per interface. Its ratio is the fastest peer's time divided by ours, or None without a peer."""
    ours = {name: times[name] for name in (*INTERFACES, "command") if name in times}
    peers = {name.removeprefix("peer "): seconds for name, seconds in times.items() if name not in ours}
    peer = min(peers, key=peers.get, default=None)
    shared = {"operator": operator, "case": label, "peer": peer, "peer_seconds": peers.get(peer)}
    return [
        shared | {"interface": interface, "seconds": seconds, "ratio": peer and peers[peer] / seconds}
        for interface, seconds in ours.items()
    ]


def _print_summary(records, min_ms):
    """List the slow calls, worst first, then each interface's statistics. Calls up to `min_ms` are omitted."""
    records = [record for record in records if record["ratio"] and record["seconds"] * 1e3 > min_ms]
    slow_records = [record for record in records if record["ratio"] < _SLOW_RATIO]
    print(f"\n{len(slow_records)} of {len(records)} calls above {min_ms} ms are under {_SLOW_RATIO}x of their peer")
    for record in sorted(slow_records, key=lambda record: record["ratio"]):
        print(
            f"{record['ratio']:5.2f}x {record['interface']:10} {record['operator']:26} {record['case']:72} "
            f"{record['seconds'] * 1e3:8.3f} ms, {record['peer']} {record['peer_seconds'] * 1e3:.3f} ms"
        )
    for interface in (*INTERFACES, "command"):
        if ratios := [record["ratio"] for record in records if record["interface"] == interface]:
            slow_count = sum(ratio < _SLOW_RATIO for ratio in ratios)
            print(
                f"{interface}, above {min_ms} ms: {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x, "
                f"{slow_count} of {len(ratios)} under {_SLOW_RATIO}x"
            )
