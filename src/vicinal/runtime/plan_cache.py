"""Memoizes the planning of kernels, within a memory limit.

Most plans are small and are limited by their number. Some hold tables that grow with the window or with the number of
clouds; those share one budget of bytes.
"""

import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

_MAX_SMALL_PLANS = 1024  # for each planning function
_MAX_SMALL_BYTES = 64 << 10
_MAX_LARGE_BYTES = 16 << 20  # in total

_large_plans: dict[Hashable, tuple[Any, int]] = {}  # with their sizes, least recently used first


class _LargePlan(Exception):
    """Carries a plan past `lru_cache`, which stores nothing for a call that raises."""


def cache_plans(make_plan: Callable[P, R]) -> Callable[P, R]:
    @functools.lru_cache(maxsize=_MAX_SMALL_PLANS)
    def get_small_plan(*args: Any, **kwargs: Any) -> R:
        key = make_plan, args, tuple(kwargs.items())
        if not (entry := _large_plans.pop(key, None)):
            plan = make_plan(*args, **kwargs)
            entry = plan, count_bytes((plan, key[1:]))
        if entry[1] <= _MAX_SMALL_BYTES:
            return entry[0]
        _store_large_plan(key, entry)
        raise _LargePlan(entry[0])

    def get_plan(*args: Any, **kwargs: Any) -> R:
        try:
            return get_small_plan(*args, **kwargs)
        except _LargePlan as carrier:
            return carrier.args[0]

    return get_plan


def _store_large_plan(key: Hashable, entry: tuple[Any, int]) -> None:
    """Takes no lock, which a forked child could inherit while it is held."""
    if entry[1] <= _MAX_LARGE_BYTES:
        _large_plans[key], total_bytes = entry, 0
        for other_key, (_, size) in reversed(_large_plans.copy().items()):
            if (total_bytes := total_bytes + size) > _MAX_LARGE_BYTES:
                _large_plans.pop(other_key, None)


def count_bytes(value: Any) -> int:
    """Of the arrays and byte strings that `value` keeps alive. A launch or a closure counts with its members."""
    if isinstance(value, (tuple, list)):
        return sum([count_bytes(member) for member in value if type(member) is not int])
    if isinstance(value, np.ndarray):
        return value.nbytes if value.base is None else count_bytes(value.base)
    if isinstance(value, FunctionType):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        return count_bytes([member for member in cells if not isinstance(member, FunctionType)])
    return len(value) if isinstance(value, bytes) else count_bytes(value.owned) if hasattr(value, "owned") else 0
