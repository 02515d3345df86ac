"""Decides which named sizes a plan leaves dynamic, from those that a session has been fed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from gradir.ir import Dim, Graph
from gradir.ir.binding import batch_names
from gradir.passes.dynamic_sizes import Formulas
from gradir.passes.typical import TYPICAL_BATCH, TYPICAL_SIZE

Sizes: TypeAlias = tuple[tuple[str, int], ...]
"""The values of a graph's named sizes, sorted by name."""
Samples: TypeAlias = tuple[Sizes, ...]
"""A dynamic plan serves all sizes that vary, and agree with each other, as these do."""

_WINDOW = 256
_MOST_STEADY = 2
_HEADROOM = 8
"""How many times its typical value a dynamic size may have, before the plan is made again."""


@dataclass
class SizeLog:
    """The sizes that a program has met, as far as they choose its plans.

    Plans round differently, so a checkpoint holds this too, and a resumed run takes the same ones.
    """

    samples: Samples = ()
    steady: Samples = ()
    """Those that have taken most runs of a window, and so have earned a plan of their own."""
    recent: Counter[Sizes] = field(default_factory=Counter)

    def count(self, sizes: Sizes) -> None:
        self.recent[sizes] += 1
        if self.recent.total() >= _WINDOW:
            ((commonest, runs),) = self.recent.most_common(1)
            if 2 * runs > _WINDOW and commonest not in self.steady:
                self.steady = (*self.steady, commonest)[-_MOST_STEADY:]
            self.recent.clear()

    def as_json(self) -> Any:
        return [self.samples, self.steady, list(self.recent.items())]

    def restore(self, saved: Any) -> None:
        samples, steady, recent = saved
        self.samples, self.steady = (tuple(map(sizes_of, each)) for each in (samples, steady))
        self.recent = Counter({sizes_of(sizes): runs for sizes, runs in recent})


class SizePolicy:
    """The first few sets of sizes get a plan each. Then those sizes that differ become dynamic."""

    def __init__(self, graph: Graph, fixed_plans: int | None, log: SizeLog) -> None:
        """With `fixed_plans` None, no size ever does."""
        self.log, self._fixed_plans = log, fixed_plans
        self._batches = batch_names(graph.inputs)
        # A memory budget must hold at the greatest size, and need not hold beyond.
        self._has_budget = isinstance(graph.memory, int)

    def observe(self, sizes: Sizes) -> Samples:
        """Count a run. The result is empty if these sizes get their own plan."""
        if not sizes or self._fixed_plans is None:
            return ()
        self.log.count(sizes)
        self.log.samples = self._including(sizes)
        return self._choice(sizes, self.log.samples)

    def peek(self, sizes: Sizes) -> Samples:
        """As `observe`, without counting."""
        return self._choice(sizes, self._including(sizes)) if sizes else ()

    def dims(self, formulas: Formulas, sizes: Sizes, samples: Samples) -> dict[str, Dim]:
        """What stands for each name in the dynamic plan that serves `sizes`."""
        values, tied = dict(sizes), _leaders(samples)
        bounds = {k: (self._typical(k, samples), self._limit(k, samples)) for k in tied.values()}
        return formulas.with_spans(values, tied, bounds)

    def _typical(self, name: str, samples: Samples) -> int:
        least = TYPICAL_BATCH if name in self._batches else TYPICAL_SIZE
        return max(0 if self._has_budget else least, *(dict(sizes)[name] for sizes in samples))

    def _limit(self, name: str, samples: Samples) -> int:
        return self._typical(name, samples) * (1 if self._has_budget else _HEADROOM)

    def _is_dynamic(self, samples: Samples) -> bool:
        return self._fixed_plans is not None and len(samples) > self._fixed_plans

    def _including(self, sizes: Sizes) -> Samples:
        samples = self.log.samples
        if sizes in samples:
            return samples
        if samples and dict(samples[0]).keys() != dict(sizes).keys():  # another graph's checkpoint
            return (sizes,)
        return samples if self._covers(_alike(samples, sizes), sizes) else (*samples, sizes)

    def _covers(self, samples: Samples, sizes: Sizes) -> bool:
        if not self._is_dynamic(samples) or _leaders(samples) != _leaders((*samples, sizes)):
            return False
        return all(
            n <= self._limit(name, samples) for name, n in sizes if name in _leaders(samples)
        )

    def _choice(self, sizes: Sizes, samples: Samples) -> Samples:
        alike = _alike(samples, sizes)
        return alike if self._is_dynamic(alike) and sizes not in self.log.steady else ()


def sizes_of(values: Mapping[str, int] | Iterable[tuple[str, int]]) -> Sizes:
    return tuple(sorted(dict(values).items()))


def zeros_in(sizes: Iterable[tuple[str, Dim]]) -> tuple[str, ...]:
    """The names that are 0. Runs that differ in these, as with an empty cache, share no plan."""
    return tuple(name for name, size in sizes if size == 0)


@lru_cache(maxsize=256)
def _leaders(samples: Samples) -> Mapping[str, str]:
    """For each name that varies, the first name that has always had the same value."""
    first: dict[tuple[int, ...], str] = {}
    columns = {name: tuple(dict(sizes)[name] for sizes in samples) for name, _ in samples[0]}
    return {k: first.setdefault(column, k) for k, column in columns.items() if len(set(column)) > 1}


@lru_cache(maxsize=256)
def _alike(samples: Samples, sizes: Sizes) -> Samples:
    return tuple(other for other in samples if zeros_in(other) == zeros_in(sizes))
