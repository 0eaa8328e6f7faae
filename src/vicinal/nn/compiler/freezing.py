"""The programs of one graph, by its weights and by the shapes of its other inputs.

Dynamo reuses a graph for every model or block of the same class, and passes the weights as inputs.
"""

import collections
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from vicinal.nn.compiler.lowering import lower_graph
from vicinal.nn.compiler.program import Program
from vicinal.runtime.dispatch import active_override

_MAX_PROGRAM_COUNT = 16  # for one set of weights

_get_version = operator.attrgetter("_version")


class _Model:
    """The programs for one set of weights. It holds no weight alive."""

    def __init__(self, weights: Sequence[Tensor], on_release: Callable[[Any], object]) -> None:
        self.references = [weakref.ref(weight, on_release) for weight in weights]
        self.has_version = [not weight.is_inference() for weight in weights]
        self.versions: list[int] = []
        self.programs: dict[Hashable, Program] = {}  # oldest first
        self.recent_misses: collections.deque[Hashable] = collections.deque(maxlen=_MAX_PROGRAM_COUNT)


class FrozenGraph:
    def __init__(self, module: GraphModule, is_weight: Sequence[bool]) -> None:
        self._module, self._is_weight = module, is_weight
        self._data_indices = [index for index, is_weight in enumerate(self._is_weight) if not is_weight]
        self._models: dict[tuple[int, ...], _Model] = {}
        self._is_first_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        model = self._find_model(list(itertools.compress(inputs, self._is_weight)))
        data = [inputs[index] for index in self._data_indices]
        layouts = [(value.shape, value.stride()) if isinstance(value, Tensor) else value for value in data]
        signature = torch.get_num_threads(), active_override.get(), *layouts
        program = model.programs.get(signature)
        if program is None:
            if not self._should_freeze(model, signature):
                return self._module(*inputs)
            program = Program(*lower_graph(self._module, inputs, self._is_weight))
            for old_signature in list(model.programs)[: 1 - _MAX_PROGRAM_COUNT]:
                model.programs.pop(old_signature, None)
            model.programs[signature] = program
        return program.run(inputs)

    def _find_model(self, weights: list[Tensor]) -> _Model:
        """Its programs are discarded if a weight has been modified."""
        key = tuple(map(id, weights))
        if (model := self._models.get(key)) is None:
            model = self._models[key] = _Model(weights, functools.partial(self._models.pop, key))
        versions = list(map(_get_version, itertools.compress(weights, model.has_version)))
        if versions != model.versions:
            model.versions, model.programs = versions, {}
            model.recent_misses.clear()
        return model

    def _should_freeze(self, model: _Model, signature: Hashable) -> bool:
        """Freezing costs several calls, so shapes or weights that differ on every call run in PyTorch."""
        is_due, self._is_first_call = self._is_first_call or signature in list(model.recent_misses), False
        model.recent_misses.append(signature)
        return is_due
