"""Runs tasks in worker processes, so that a crash, a hang or a CUDA error loses only one task."""

import contextlib
import math
import multiprocessing
import sys
import time
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

SKIPPED = "skipped"  # the deadline passed before the task started
INTERRUPTED = "interrupted"  # the deadline passed while it ran


class Task(NamedTuple):
    """`function` and its `arguments` must be picklable."""

    name: str
    function: Callable
    arguments: tuple = ()
    is_isolated: bool = False  # whether its worker exits afterwards


class Outcome(NamedTuple):
    """`error` is None, SKIPPED, INTERRUPTED, or the description of a failure."""

    task: Task
    result: Any
    error: str | None


def describe_error(error):
    return f"{type(error).__name__}: {error}"[:1000].strip()


def run_tasks(tasks, worker_count, deadline=math.inf, task_timeout=math.inf):
    """Yield each task's Outcome, in order of completion. `deadline` is a value of `time.monotonic`."""
    pending, workers = deque(tasks), []
    try:
        while (pending or workers) and time.monotonic() < deadline:
            while pending and len(workers) < worker_count:
                workers.append(_Worker(pending.popleft()))
            ready_connections = wait([worker.connection for worker in workers], timeout=0.2)
            for worker in workers.copy():
                if worker.connection in ready_connections:
                    result, error, is_reusable = worker.receive_reply()
                elif time.monotonic() - worker.start_time > task_timeout:
                    result, error, is_reusable = None, f"timeout after {task_timeout} s", False
                else:
                    continue
                outcome = Outcome(worker.task, result, error)
                if pending and is_reusable:
                    worker.submit_task(pending.popleft())
                else:
                    worker.terminate()
                    workers.remove(worker)
                yield outcome
    finally:
        for worker in workers:
            worker.terminate()
    yield from (Outcome(worker.task, None, INTERRUPTED) for worker in workers)
    yield from (Outcome(task, None, SKIPPED) for task in pending)


class _Worker:
    def __init__(self, task):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=_serve_tasks, args=(child_connection,))
        self.process.start()
        child_connection.close()
        self.submit_task(task)

    def submit_task(self, task):
        self.task, self.start_time = task, time.monotonic()
        with contextlib.suppress(OSError):  # `receive_reply` reports a worker that has exited
            self.connection.send(task)

    def receive_reply(self):
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join(5)
            return None, f"the worker exited with code {self.process.exitcode}", False

    def terminate(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def _serve_tasks(connection):
    with contextlib.suppress(EOFError):
        while True:
            task, result, error = connection.recv(), None, None
            try:
                result = task.function(*task.arguments)
            except Exception as exception:
                error = describe_error(exception)
            cuda_error = _release_gpu_memory()
            connection.send((result, error or cuda_error, not (cuda_error or task.is_isolated)))


def _release_gpu_memory():
    """Return the description of an error that has made the CUDA context unusable, or None."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return describe_error(error)
    return None
