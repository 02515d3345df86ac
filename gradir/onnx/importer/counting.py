"""Works out how many steps a loop takes, if counters decide it, as in `while i < n: i += 1`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from gradir import ops
from gradir.ir import BOOL, Dim, Symbolic, Tensor, as_dim, ceil_divide, product
from gradir.ir.dims import (
    Name,
    dim_of,
    is_negative,
    max_dim,
    min_dim,
    names_in,
    never_negative,
    substitute,
)
from gradir.onnx.importer.tracking import Ratio, Tracker, is_below_zero
from gradir.ops.elementwise import And, Cast, Identity, Less, LessOrEqual, Not
from gradir.ops.shape import Reshape

_STEP = Name("loop step", least=0)
_UNBOUNDED = 2**31 - 1  # exporters write this, or more, for "no limit"


class Progression(NamedTuple):
    """An integer that is `first + stride * i` in step i of a loop."""

    first: Dim
    stride: int

    def at(self, step: Dim) -> Dim:
        return self.first + self.stride * step

    def over(self, steps: Dim) -> Tensor:
        """Its values in the first `steps` steps."""
        values: Tensor = ops.arange(steps) * self.stride + self.first
        return values


class Counters:
    """The integers of a loop's body that follow from the step's number, constants and shapes."""

    def __init__(self, position: Tensor, carried: Mapping[Tensor, Progression] | None = None):
        known = {position: Progression(0, 1), **(carried or {})}
        self._tracker = _tracker_of({x: each.at(dim_of(_STEP)) for x, each in known.items()})

    def progression(self, x: Tensor) -> Progression | None:
        if (value := scalar_dim(self._tracker, x)) is None:
            return None
        first, second = (substitute(value, {_STEP.text: step}) for step in (0, 1))
        if not isinstance(stride := second - first, int):
            return None
        found = Progression(first, stride)
        return found if found.at(dim_of(_STEP)) == value else None

    def count_steps(self, limit: Dim | None, starts: Dim, goes_on: Tensor) -> Dim | None:
        """The number of steps, given the trip count, whether there is a first, and the test."""
        margins = list(self._margins(goes_on))
        known = [margin for margin in margins if margin is not None]
        rising = [margin for margin in known if margin.stride > 0]
        lasting = [margin for margin in known if margin.stride <= 0 and is_negative(margin.first)]
        if len(rising) + len(lasting) < len(margins):
            return None
        # If the first test is that of a step -1, as it nearly always is, one formula covers both.
        is_uniform = starts == product(is_below_zero(margin.at(-1)) for margin in rising)
        least = 0 if is_uniform else 1
        counts = [max_dim(ceil_divide(-m.first, m.stride) + 1, least) for m in rising]
        counts += [] if limit is None else [max_dim(limit, 0)]
        counts = [n for n in counts if isinstance(n, Symbolic) or n < _UNBOUNDED]
        return reduce(min_dim, counts) * (1 if is_uniform else starts) if counts else None

    def _margins(self, test: Tensor) -> Iterator[Progression | None]:
        """Integers that are all below 0 just if `test` holds. None stands for an unknown one."""
        pending = [(test, True)]
        seen = set(pending)
        while pending:
            x, holds = pending.pop()
            match x.op, x.inputs:
                case _ if scalar_dim(self._tracker, x) == int(holds):
                    continue
                case Cast() | Identity() | Reshape(), [operand] if operand.dtype == BOOL:
                    parts = [(operand, holds)]
                case Not(), [operand]:
                    parts = [(operand, not holds)]
                case And(), operands if holds:
                    parts = [(operand, True) for operand in operands]
                case Less() | LessOrEqual(), [a, b]:
                    yield self._margin(a, b, isinstance(x.op, LessOrEqual), holds)
                    continue
                case _:
                    yield None
                    continue
            pending += [part for part in dict.fromkeys(parts) if part not in seen]
            seen.update(parts)

    def _margin(self, a: Tensor, b: Tensor, or_equal: bool, holds: bool) -> Progression | None:
        left, right = self.progression(a), self.progression(b)
        if left is None or right is None:
            return None
        first, stride = left.first - right.first - int(or_equal), left.stride - right.stride
        return Progression(first, stride) if holds else Progression(-1 - first, -stride)


class OpenLoops:
    """The loops whose bodies are being built. Each integer that changes in them has a name."""

    def __init__(self) -> None:
        self._variables: dict[Tensor, Dim] = {}
        self._limits: dict[str, Dim] = {}

    @contextmanager
    def enter(self, position: Tensor, carry: Sequence[Tensor], limit: Dim | None) -> Iterator[None]:
        outer = self._variables, self._limits
        step = Name(f"step {len(self._variables)}", least=0)
        self._variables = self._variables | {position: dim_of(step)} | _named_integers(carry)
        self._limits = self._limits | ({} if limit is None else {step.text: limit})
        try:
            yield
        finally:
            self._variables, self._limits = outer

    def follow(self, x: Tensor) -> list[Dim] | None:
        """The elements of an integer tensor, in terms of those names."""
        value = _tracker_of(self._variables).value(x) if self._variables else None
        return None if value is None else list(value.ravel().tolist())

    def changes(self, *dims: Dim) -> bool:
        return not names_in(dims).isdisjoint(names_in(self._variables.values()))

    def is_within(self, index: Dim, length: Dim) -> bool:
        """Whether `index` is provably between 0 and `length` in every step."""
        highest = index
        for step, limit in self._limits.items():
            stride = substitute(highest, {step: as_dim(step) + 1}) - highest
            if isinstance(stride, int) and stride > 0:
                highest = substitute(highest, {step: limit - 1})
        return never_negative(index) and never_negative(length - highest)


def find_counters(
    first: Sequence[Tensor], carry: Sequence[Tensor], following: Sequence[Tensor], outer: Tracker
) -> dict[Tensor, Progression]:
    """The carried integers that start at a known value, and to which each step adds a constant."""
    starts = {x: scalar_dim(outer, start) for x, start in zip(carry, first, strict=True)}
    names = _named_integers(carry)
    tracker, counters = _tracker_of(names), {}
    for x, after in zip(carry, following, strict=True):
        start, value = starts[x], scalar_dim(tracker, after) if x in names else None
        if start is not None and value is not None and isinstance(stride := value - names[x], int):
            counters[x] = Progression(start, stride)
    return counters


def scalar_dim(tracker: Tracker, x: Tensor) -> Dim | None:
    """The value of one boolean or whole number, if it can be followed."""
    if x.size != 1 or (value := tracker.value(x)) is None:
        return None
    match value.item():
        case Ratio(whole, 1) | (Symbolic() as whole):
            return whole
        case int() | float() as number if number % 1 == 0:
            return int(number)
    return None


def _named_integers(carry: Sequence[Tensor]) -> dict[Tensor, Dim]:
    """A name for each carried int32 or int64 scalar. Unlike a size, it may be negative."""
    scalars = (x for x in carry if x.size == 1 and x.dtype.kind == "i" and x.dtype.itemsize > 2)
    return {x: dim_of(Name(f"carry {x.node.serial}", least=-(2**62))) for x in scalars}


def _tracker_of(values: Mapping[Tensor, Dim]) -> Tracker:
    def array(x: Tensor, dim: Dim) -> np.ndarray:
        return np.array(dim, object if names_in([dim]) else x.dtype).reshape([1] * x.ndim)

    return Tracker({x: array(x, dim) for x, dim in values.items()})
