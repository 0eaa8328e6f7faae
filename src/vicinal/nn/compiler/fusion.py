"""Removes the steps that only pass over memory, by fusing them into other steps or by sharing their storage."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from vicinal.nn.compiler.steps import Affine, Convolution, Copy, Import, KernelStep, Operand, Step
from vicinal.nn.compiler.views import Storage, View


def optimize_steps(steps: Sequence[Step]) -> list[Step]:
    graph = _StepGraph(_remove_unused(steps))
    passes: dict[type, Callable[..., None]] = {Affine: _fuse_affine, Convolution: _place_residual, Copy: _elide_copy}
    for step_type, optimize in passes.items():
        for step in graph.sort_steps():
            if isinstance(step, step_type):
                optimize(graph, step)
    return graph.sort_steps()


def _remove_unused(steps: Sequence[Step]) -> list[Step]:
    kept, needed = [], set[Storage]()
    for step in reversed(steps):
        if not isinstance(step, KernelStep | Import) or step.output.storage in needed:
            kept.append(step)
            needed.update(view.storage for view in step.input_views)
    return kept[::-1]


class _StepGraph:
    """A step is removed while it is being modified."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.positions: dict[Step, float] = {}
        self.readers: dict[Storage, list[Step]] = defaultdict(list)  # once for each view that they read
        self.writers: dict[Storage, list[Step]] = defaultdict(list)
        for position, step in enumerate(steps):
            self.insert_step(step, position)

    def sort_steps(self) -> list[Step]:
        return sorted(self.positions, key=self.positions.__getitem__)

    def _get_use_lists(self, step: Step) -> list[list[Step]]:
        writers = [self.writers[step.output.storage]] if isinstance(step, KernelStep | Import) else []
        return writers + [self.readers[view.storage] for view in step.input_views]

    def insert_step(self, step: Step, position: float) -> None:
        self.positions[step] = position
        for uses in self._get_use_lists(step):
            uses.append(step)

    def remove_step(self, step: Step) -> float:
        for uses in self._get_use_lists(step):
            uses.remove(step)
        return self.positions.pop(step)

    def is_internal(self, storage: Storage) -> bool:
        """Whether no tensor has it."""
        return all(isinstance(step, KernelStep) for step in self.get_users(storage))

    def get_users(self, storage: Storage) -> list[Step]:
        return list(dict.fromkeys(self.writers[storage] + self.readers[storage]))

    def replace_views(self, storage: Storage, replace: Callable[[View], View]) -> None:
        for step in self.get_users(storage):
            position = self.remove_step(step)
            step.map_views(lambda view: replace(view) if view.storage is storage else view)
            self.insert_step(step, position)


def _fuse_affine(graph: _StepGraph, step: Affine) -> None:
    """Into the step that computes one of its operands for it alone."""
    x, scale, offset = step.inputs
    for z, addend in ((x, offset), (offset, x)) if scale is None else ((x, offset),):
        if not (isinstance(z, View) and _has_dense_layout_of(z, step.output) and graph.readers[z.storage] == [step]):
            continue
        producer, *other_writers = graph.writers[z.storage]
        if other_writers or not isinstance(producer, Affine | Convolution) or not _can_fuse(producer, z, scale, addend):
            continue
        position, consumer_position = graph.remove_step(producer), graph.remove_step(step)
        if isinstance(addend, View):
            producer.inputs.append(producer.output._replace(storage=addend.storage))
            position = consumer_position  # where the residual exists
        elif isinstance(producer, Convolution) and not isinstance(scale, View):
            producer.fold_affine(scale, addend)
        producer.output, producer.activation = producer.output._replace(storage=step.output.storage), step.activation
        return graph.insert_step(producer, position)


def _has_dense_layout_of(operand: View, view: View) -> bool:
    return operand.fills_storage and operand.has_layout_of(view)


def _can_fuse(producer: Affine | Convolution, z: View, scale: Operand, addend: Operand) -> bool:
    if producer.activation:
        return False
    if isinstance(producer, Affine) or (scale is None and addend is None):
        return scale is None and addend is None
    if producer.has_residual:
        return False
    if isinstance(addend, View):
        is_plain = producer.group_count == 1 and not producer.is_transposed
        return scale is None and is_plain and _has_dense_layout_of(addend, z)
    return all(_is_per_channel(operand, z, producer.output.shape[-1]) for operand in (scale, addend))


def _is_per_channel(operand: Operand, z: View, channel_count: int) -> bool:
    """Whether `operand` is a finite constant that varies at most along the channels, which are innermost in `z`."""
    if not isinstance(operand, np.ndarray):
        return operand is None
    axes = zip(operand.shape[::-1], z.strides[::-1])
    return bool(np.isfinite(operand).all()) and all(
        size == 1 or (size, stride) == (channel_count, 1) for size, stride in axes
    )


def _place_residual(graph: _StepGraph, step: Convolution) -> None:
    """A convolution adds to its output's memory. That is the residual's if nothing else needs it, or else a copy."""
    if not step.has_residual:
        return
    residual, position = step.input_views[1], graph.positions[step]
    later_reads = [reader for reader in graph.readers[residual.storage] if graph.positions[reader] >= position]
    if len(later_reads) == 1 and graph.is_internal(residual.storage):
        return graph.replace_views(step.output.storage, lambda view: view._replace(storage=residual.storage))
    graph.remove_step(step)
    graph.insert_step(Copy(step.output, [residual]), position - 0.5)
    step.inputs[1] = step.output
    graph.insert_step(step, position)


def _elide_copy(graph: _StepGraph, step: Copy) -> None:
    """Compute a part of a concatenation where it belongs."""
    (src,), dst = step.inputs, step.output
    if not (isinstance(src, View) and src.fills_storage and graph.is_internal(src.storage)) or dst.fills_storage:
        return
    strides = {src_axis[1]: dst_axis[1] for src_axis, dst_axis in zip(src.long_axes, dst.long_axes)}
    is_overwritten = any(getattr(writer, "has_residual", False) for writer in graph.writers[dst.storage])
    if is_overwritten or strides.get(1) != 1 or src.storage is dst.storage:
        return
    for user in graph.get_users(src.storage):
        views = [view for view in user.views if view.storage is src.storage]
        if any(user.needs_dense(view) or sorted(view.long_axes) != sorted(src.long_axes) for view in views):
            return
    graph.remove_step(step)
    graph.replace_views(
        src.storage, lambda view: dst._replace(shape=view.shape, strides=tuple(strides.get(s, s) for s in view.strides))
    )
