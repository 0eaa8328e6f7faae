"""Records the PyTorch calls and kernel launches of a function on tensors, to replay them without its Python logic.

The function may read its tensors' metadata, which a replay takes to be unchanged. Reading a value ends the recording.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

_MAX_STEP_COUNT = 256
# `__get__` is a property, such as `shape`. Of an address, only the alignment and equality to an argument's may be used.
_METADATA_READS = frozenset(
    {"__get__", "__len__", "size", "stride", "dim", "numel", "element_size", "is_contiguous", "is_floating_point"}
    | {"is_neg", "promote_types", "data_ptr", "untyped_storage"}
)

_Binder = Callable[[list[Any]], Any]
"""Builds a structure of arguments from the tensors of a replay, which are numbered in order of creation."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    bind_args: _Binder
    bind_kwargs: _Binder | None
    expired: list[int]  # the tensors that no later step uses


class Replay:
    """It holds no tensor, so it suits any stream and any memory pool."""

    def __init__(self, steps: list[_Step], bind_result: _Binder, owned: list[bytes]) -> None:
        self._steps, self._bind_result, self.owned = steps, bind_result, owned

    def run(self, arguments: Sequence[Tensor | None]) -> Any:
        tensors = list(arguments)
        for function, bind_args, bind_kwargs, expired in self._steps:
            result = function(*bind_args(tensors), **(bind_kwargs(tensors) if bind_kwargs else {}))
            if result is not None:
                tensors += (result,) if isinstance(result, Tensor) else result
            for number in expired:
                tensors[number] = None
        return self._bind_result(tensors)


class Recorder(TorchFunctionMode):
    """A failure only sets `is_valid`, so the recorded call itself always completes."""

    def __init__(self, arguments: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.is_valid, self._is_in_step = True, False
        self._steps: list[_Step] = []
        self._owned: list[bytes] = []
        self._numbers: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by ID, which a later tensor may reuse
        self._last_uses: list[int] = []  # for each tensor, the index of a step
        self._add_tensors(arguments)

    def record(self, function: Callable[[], Any]) -> tuple[Any, Replay | None]:
        """The result of `function`, and its replay if it can have one."""
        token = active_recorder.set(self)
        try:
            with self:
                result = function()
        finally:
            active_recorder.reset(token)
        bind_result = self._make_binder(result)
        for number, index in enumerate(self._last_uses):
            if index < len(self._steps):
                self._steps[index].expired.append(number)
        return result, Replay(self._steps, bind_result, self._owned) if self.is_valid else None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self.is_valid and not self._is_in_step:
            is_sequence = isinstance(result, tuple | list) and result and all(isinstance(x, Tensor) for x in result)
            if is_sequence or isinstance(result, Tensor):
                self._add_step(func, args, kwargs, result)
            elif getattr(func, "__name__", None) not in _METADATA_READS:
                self.is_valid = False
        return result

    def run_step(self, function: Callable[..., Tensor | None], args: tuple[Any, ...]) -> Tensor | None:
        if self._is_in_step or not self.is_valid:
            return function(*args)
        self._is_in_step = True
        try:
            result = function(*args)
        finally:
            self._is_in_step = False
        self._owned += [value for value in args if isinstance(value, bytes)]
        self._add_step(function, args, None, result)
        return result

    def _add_step(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None, result: Any) -> None:
        step = _Step(function, self._make_binder(args), self._make_binder(kwargs) if kwargs else None, [])
        if result is not None:
            self._add_tensors((result,) if isinstance(result, Tensor) else result)
        self._steps.append(step)
        self.is_valid &= len(self._steps) <= _MAX_STEP_COUNT

    def _add_tensors(self, tensors: Sequence[Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is not None:
                self._numbers[id(tensor)] = weakref.ref(tensor), len(self._last_uses)
            self._last_uses.append(len(self._steps))

    def _make_binder(self, value: Any) -> _Binder:
        return self._make_optional_binder(value) or (lambda tensors: value)

    def _make_optional_binder(self, value: Any) -> _Binder | None:
        """None if `value` holds no tensor."""
        if isinstance(value, Tensor):
            reference, number = self._numbers.get(id(value), (None, 0))
            if reference is None or reference() is not value:
                self.is_valid = False
                return None
            self._last_uses[number] = len(self._steps)
            return operator.itemgetter(number)
        if not isinstance(value, tuple | list | dict):
            return None
        items = dict(value if isinstance(value, dict) else enumerate(value))
        binders = [(key, binder) for key, item in items.items() if (binder := self._make_optional_binder(item))]
        items.update((key, None) for key, _ in binders)
        return _make_container_binder(type(value), items, binders) if binders else None


def _make_container_binder(kind: type[Any], items: dict[Any, Any], binders: list[tuple[Any, _Binder]]) -> _Binder:
    template: Any = items if kind is dict else list(items.values())
    is_tuple = issubclass(kind, tuple)

    def bind(tensors: list[Any]) -> Any:
        bound = template.copy()
        for key, binder in binders:
            bound[key] = binder(tensors)
        return tuple.__new__(kind, bound) if is_tuple else bound

    return bind


active_recorder: ContextVar[Recorder | None] = ContextVar("vicinal_device_recorder", default=None)


def call_as_step(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which returns a tensor or None. A replay repeats this call, whatever it does inside."""
    recorder = active_recorder.get()
    return function(*args) if recorder is None else recorder.run_step(function, args)
