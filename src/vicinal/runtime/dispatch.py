"""Dispatch tables: the algorithms of an operator family, the rule that selects one, and ways to force and report it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from vicinal.forking import import_lazily
from vicinal.runtime.plan_cache import cache_plans

Problem = TypeVar("Problem", bound=Hashable)


@dataclass(frozen=True)
class Algorithm(Generic[Problem]):
    name: str
    run: Callable[..., None]
    is_applicable: Callable[[Problem], bool] = lambda problem: True
    """Whether it gives the correct result."""
    is_preferred: Callable[[Problem], bool] = lambda problem: True
    """Whether it is faster than the later entries of its table. Called only if it is applicable."""


@dataclass(frozen=True)
class _Override:
    forced: tuple[tuple[str, str], ...] = ()  # pairs of a family and an algorithm; the last pair of a family counts
    reports: tuple[dict[str, set[str]], ...] = field(default=(), hash=False)


active_override: ContextVar[_Override | None] = ContextVar("vicinal_algorithm_override", default=None)
_tables: dict[str, "DispatchTable"] = {}


class DispatchTable(Generic[Problem]):
    """Algorithms in order of preference. A problem is a hashable record of everything that the predicates read."""

    def __init__(self, family: str, *algorithms: Algorithm[Problem]) -> None:
        self.family, self.algorithms = family, {algorithm.name: algorithm for algorithm in algorithms}
        self._find_cached = cache_plans(self._find_algorithm)
        _tables[family] = self

    def select_algorithm(self, problem: Problem) -> Algorithm[Problem]:
        """Call it outside any memoized function, which would hide the selection from an override."""
        override = active_override.get()
        if override is None:
            return self._find_cached(problem, None)
        algorithm = self._find_cached(problem, dict(override.forced).get(self.family))
        for report in override.reports:
            report.setdefault(self.family, set()).add(algorithm.name)
        return algorithm

    def _find_algorithm(self, problem: Problem, forced_name: str | None) -> Algorithm[Problem]:
        if forced_name and self.algorithms[forced_name].is_applicable(problem):
            return self.algorithms[forced_name]
        algorithms = self.algorithms.values()
        return next(entry for entry in algorithms if entry.is_applicable(problem) and entry.is_preferred(problem))


def get_algorithms() -> dict[str, list[str]]:
    """For each operator family of the "cpu" back end, the names of its algorithms in order of preference."""
    import_lazily("vicinal.kernels.cpu")
    return {family: list(table.algorithms) for family, table in _tables.items()}


@contextmanager
def use_algorithm(family: str, name: str) -> Iterator[None]:
    """Run the block's calls with the algorithm `name` wherever it is applicable. Holds for this thread or task."""
    algorithms = get_algorithms()
    if family not in algorithms:
        raise ValueError(f"use_algorithm: family is {family!r}; it must be one of {list(algorithms)}")
    if name not in algorithms[family]:
        raise ValueError(f"use_algorithm: name is {name!r}; for {family!r} it must be one of {algorithms[family]}")
    override = active_override.get() or _Override()
    with _activate_override(replace(override, forced=(*override.forced, (family, name)))):
        yield


@contextmanager
def report_algorithms() -> Iterator[dict[str, set[str]]]:
    """Yields a dictionary that collects, by family, the algorithms that the block's calls use in this thread."""
    report: dict[str, set[str]] = {}
    override = active_override.get() or _Override()
    with _activate_override(replace(override, reports=(*override.reports, report))):
        yield report


@contextmanager
def _activate_override(override: _Override) -> Iterator[None]:
    token = active_override.set(override)
    try:
        yield
    finally:
        active_override.reset(token)
