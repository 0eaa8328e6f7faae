"""The GPU benchmark's worker processes and report. Its kernels run in tests/kernels/triton/."""

import json
import os
import time

import pytest

from benchmarks.gpu.workers import INTERRUPTED, SKIPPED, Outcome, Task, run_tasks
from tests.support.processes import start_python, wait_for_output


def test_a_failed_task_loses_only_itself():
    tasks = [
        Task("first", os.getpid),
        Task("exception", int, ("x",)),
        Task("isolated", os.getpid, is_isolated=True),
        Task("replacement", os.getpid),
        Task("crash", os._exit, (3,)),
        Task("last", abs, (-2,)),
    ]
    outcomes = {task.name: (result, error) for task, result, error in run_tasks(tasks, 1)}
    assert outcomes["first"] == outcomes["isolated"] != outcomes["replacement"]
    assert outcomes["exception"][1].startswith("ValueError: invalid literal")
    assert outcomes["crash"] == (None, "the worker exited with code 3") and outcomes["last"] == (2, None)


def test_hung_tasks_end_at_their_timeout_or_at_the_deadline():
    tasks = [Task(str(index), time.sleep, (3600,)) for index in range(3)]
    assert [outcome.error for outcome in run_tasks(tasks, 2, task_timeout=0)] == ["timeout after 0 s"] * 3
    assert [outcome.error for outcome in run_tasks(tasks, 2, time.monotonic() + 1)] == [INTERRUPTED] * 2 + [SKIPPED]


def test_the_report_is_saved_after_each_case(tmp_path, capsys):
    from benchmarks.gpu.measurement import DIFFERS
    from benchmarks.gpu.report import Report

    def generate_outcomes():
        seconds = {"vicinal": 0.002, "slow": 0.008, "fast": 0.003}
        yield Outcome(Task("a", abs), [{"pass": "both", "byte_count": 8, "seconds": seconds, "peer_errors": {}}], None)
        (record,) = json.loads(path.read_text())["gpu"]
        assert (record["best_peer"], record["ratio"], record["peer_errors"]) == ("fast", 1.5, {"old": "ImportError"})
        yield Outcome(Task("b", abs), None, SKIPPED)

    report = Report(path := tmp_path / "results.json", {}, [])
    for task, records in report.iterate_results(generate_outcomes()):
        report.add_gpu_records(task.name, records, {"old": "ImportError"})
    assert report.finish() == 0 and json.loads(path.read_text())["unfinished"] == ["b"]
    assert "without old: ImportError" in capsys.readouterr().out
    report.add_gpu_records("c", records, {"wrong": DIFFERS})
    assert report.finish() == 1 and "FAILED c, both, wrong" in capsys.readouterr().out


def test_the_command_writes_its_results(tmp_path):
    pytest.importorskip("triton")
    arguments = ["", "--match", "box 15", "--output", str(path := tmp_path / "results.json")]
    code = f"import runpy, sys; sys.argv = {arguments}; runpy.run_module('benchmarks.gpu', run_name='__main__')"
    wait_for_output(start_python(code, TRITON_INTERPRET="1", VICINAL_NUM_THREADS="3"))
    results = json.loads(path.read_text())
    assert [record["pass"] for record in results["gpu"]] == ["forward", "both"]
    assert [record["thread_count"] for record in results["cpu"]] == [1, 2, 3]
    assert all(record["ratio"] > 0 for record in results["gpu"] + results["cpu"])
    assert results["summary"] and not results["failures"] and not results["unfinished"]
