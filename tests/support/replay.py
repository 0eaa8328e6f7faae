"""Compares replayed calls with calls that run their kernels' Python code."""

import contextlib
import functools
from unittest import mock

import numpy as np

import vicinal as vc
from vicinal.runtime import host
from vicinal.runtime.dispatch import active_override
from vicinal.runtime.executables import call_with_optionals, record_call
from vicinal.runtime.recording import active_recording
from vicinal.runtime.symbolic import NotRecordable


def disable_prepared_calls():
    """No call is recorded or replayed while algorithms are reported."""
    return vc.report_algorithms()


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes(), "the replayed result differs from the direct one"


@contextlib.contextmanager
def verify_replay():
    """Also record and replay each op that the block runs directly, and assert that the results are identical.

    Yields a list that gets the name of each op that could not be recorded, with the reason.
    """
    run_unprepared, failures = host.run_unprepared, []

    def run_and_replay(op, attrs, backend, inputs, outputs=(), is_reordered=None):
        plan, expected = run_unprepared(op, attrs, backend, inputs, outputs, is_reordered)
        override = active_override.get()
        if active_recording.get() or backend not in (None, "cpu") or (override and override.reports):
            return plan, expected
        if not all(array is None or array.size for array in expected):
            return plan, expected
        arrays = [array for array in (*inputs, *outputs) if array is not None]

        def record(*operands):
            given = operands[len(inputs) :]
            results = run_unprepared(op, attrs, backend, operands[: len(inputs)], given, is_reordered)[1]
            return (None,) if given else tuple(results)

        try:
            executable = record_call(functools.partial(call_with_optionals, record, (*inputs, *outputs)), arrays)
        except NotRecordable as reason:
            failures.append((op.name, str(reason)))
            return plan, expected
        snapshots = [None if array is None else array.copy() for array in expected]
        for output in outputs:
            if output is not None:
                output[...] = np.ones((), output.dtype)
        if replayed := executable.run_on_arrays(arrays):
            for actual, snapshot in zip(outputs or replayed, snapshots):
                if snapshot is not None:
                    assert_same_bits(actual, snapshot)
        else:  # a misaligned input
            run_unprepared(op, attrs, backend, inputs, expected)
        return plan, expected

    with mock.patch.object(host, "run_unprepared", run_and_replay):
        yield failures
