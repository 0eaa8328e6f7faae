"""Runs stretches of layers on a few samples at a time, where a whole batch's activations would exceed the cache."""

import collections
import copy
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from vicinal.nn.compiler.steps import Affine, Convolution, Copy, KernelStep, Step
from vicinal.nn.compiler.views import Storage, View
from vicinal.ops.rounding import ceil_div

_CACHED_ELEMENTS_PER_THREAD = 1 << 19
_WEIGHT_COST = 8  # of reading a weight again, relative to an activation that is not cached
_MAX_PART_COUNT = 64  # each part adds its steps to the program


def split_batches(steps: Sequence[Step], thread_count: int) -> list[Step]:
    use_counts = collections.Counter(view.storage for step in steps for view in step.views)
    batch_size = next((step.output.shape[0] for step in steps if isinstance(step, Convolution)), 1)
    cached_size, result = _CACHED_ELEMENTS_PER_THREAD * thread_count, list[Step]()
    for is_splittable, group in itertools.groupby(steps, lambda step: _is_splittable(step, batch_size)):
        stretch = list(group)
        start, stop = _find_best_range(stretch, batch_size, cached_size) if is_splittable else (0, 0)
        result += [
            *stretch[:start],
            *_repeat_steps(stretch[start:stop], batch_size, thread_count, use_counts),
            *stretch[stop:],
        ]
    return result


def _is_splittable(step: Step, batch_size: int) -> bool:
    """Whether each sample reads and writes only its own equal part of each storage."""
    if not isinstance(step, KernelStep):
        return False
    shape = step.output.shape
    if isinstance(step, Affine | Copy):
        constants = [operand for operand in step.inputs if isinstance(operand, np.ndarray)]
        if any(constant.ndim == len(shape) and len(constant) > 1 for constant in constants):
            return False
        if any(len(view.shape) != len(shape) for view in step.views):
            return False
    return shape[0] % batch_size == 0 and all(
        view.shape[0] == shape[0] and _has_outer_first_axis(view) for view in step.views
    )


def _has_outer_first_axis(view: View) -> bool:
    return view.shape[0] * view.strides[0] == view.storage.size


def _find_best_range(steps: Sequence[Step], batch_size: int, cached_size: int) -> tuple[int, int]:
    """Where splitting saves the most memory traffic: activations stay cached, but weights are read again."""
    best, start, total = (0, 0, 0), 0, 0
    for index, step in enumerate(steps):
        start, total = (start, total) if total > 0 else (index, 0)
        total += sum(view.size for view in step.views if view.storage.size > cached_size)
        total -= _WEIGHT_COST * batch_size * step.weight.size if isinstance(step, Convolution) else 0
        best = max(best, (total, start, index + 1))
    return best[1:] if best[0] > 0 else (0, 0)


def _repeat_steps(
    steps: Sequence[Step], batch_size: int, thread_count: int, use_counts: collections.Counter[Storage]
) -> Iterator[Step]:
    """A storage that only these steps use is replaced by a smaller one, whose memory the parts share."""
    local_counts = collections.Counter(view.storage for step in steps for view in step.views)
    max_size = max((storage.size for storage in local_counts), default=1)
    cached_count = batch_size * thread_count * _CACHED_ELEMENTS_PER_THREAD // max_size
    part_size = max(cached_count, ceil_div(batch_size, _MAX_PART_COUNT), thread_count)
    for start in range(0, batch_size, part_size):
        count = min(part_size, batch_size - start)
        parts = {s: Storage(s.size // batch_size * count) for s, uses in local_counts.items() if uses == use_counts[s]}

        def select_samples(
            view: View, start: int = start, count: int = count, parts: dict[Storage, Storage] = parts
        ) -> View:
            row_count = view.shape[0] // batch_size
            if view.storage in parts:
                return view.narrow(0, 0, count * row_count)._replace(storage=parts[view.storage])
            return view.narrow(0, start * row_count, count * row_count)

        for step in map(copy.copy, steps):
            step.map_views(select_samples)
            yield step
