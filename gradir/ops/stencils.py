"""Stencils: pools in any layout, whose every element reads a few neighbours.

Lowering makes them. A window here has an entry for every axis, and a *tap* is the number of a
position within it, in row-major order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Self

import numpy as np

from gradir.ir import Composite, Indices, Operand, Scalar, Shape, Tensor, TensorType, Trait, product
from gradir.ir.indices import Index, ravel
from gradir.ir.scalars import all_of, greater_of, index_value, literal, select, within
from gradir.ops.arithmetic import maximum
from gradir.ops.creation import arange, constant
from gradir.ops.elementwise import equal, isnan, where
from gradir.ops.gather import ScatterAdd
from gradir.ops.shape import ones, pick
from gradir.ops.slicing import Slice, pad_or_crop
from gradir.ops.window import Window

_TAP = np.dtype(np.int32)


@dataclass(frozen=True)
class Stencil(Composite):
    traits = Trait.CHEAP
    window: Window

    @property
    def reads(self) -> int:
        return math.prod(self.window.kernel)

    def is_fusible(self, *operands: TensorType) -> bool:
        return True

    def infer(self, x: TensorType, /, *others: TensorType) -> TensorType:
        return x.with_shape(self.window.output_size(x.shape))

    def transposed(self, order: Sequence[int]) -> Self:
        """The same op, for operands whose axes are in this order."""
        window = self.window
        kernel, strides = pick(window.kernel, order), pick(window.strides, order)
        rates, pads = pick(window.dilations, order), pick(window.pads, order)
        return replace(self, window=Window(kernel, strides, rates, pads))

    def _cells(self, index: Indices) -> Iterator[Indices]:
        """What the window at `index` meets, tap by tap."""
        window = self.window
        for tap in np.ndindex(*window.kernel):
            axes = zip(index, tap, window.strides, window.dilations, window.pads, strict=True)
            yield tuple(i * s + (t * d - before) for i, t, s, d, (before, _) in axes)

    def _slices(self, x: Tensor) -> list[Tensor]:
        """For each tap, the cells that it meets, with zeros for the padding."""
        window, padded = self.window, pad_or_crop(x, self.window.pads)
        starts = (np.multiply(tap, window.dilations).tolist() for tap in np.ndindex(*window.kernel))
        size = window.output_size(x.shape)
        return [Slice(tuple(start), size, window.strides)(padded) for start in starts]

    def _is_inside(self, x: Tensor) -> list[Tensor]:
        return [cells > 0 for cells in self._slices(ones(x.shape))]


class WindowSum(Stencil):
    def expand(self, x: Tensor) -> Tensor:
        total: Tensor = reduce(add, self._slices(x))
        return total

    def element(self, index: Indices, x: Operand) -> Scalar:
        total: Scalar = reduce(add, map(x.padded, self._cells(index)))
        return total


class WindowMax(Stencil):
    traits = Trait.CHEAP | Trait.EXACT

    def expand(self, x: Tensor) -> Tensor:
        taps = zip(self._is_inside(x), self._slices(x), strict=True)
        return reduce(maximum, (where(inside, cells, -math.inf) for inside, cells in taps))

    def element(self, index: Indices, x: Operand) -> Scalar:
        return reduce(greater_of, (x.padded(cell, -math.inf) for cell in self._cells(index)))


class WindowArgMax(Stencil):
    """The tap of each window's first maximum."""

    traits = Trait.NONE

    def infer(self, x: TensorType, /, *others: TensorType) -> TensorType:
        return super().infer(x).with_dtype(_TAP)

    def expand(self, x: Tensor) -> Tensor:
        best, winner = WindowMax(self.window)(x), constant(0, _TAP)
        taps = list(enumerate(zip(self._is_inside(x), self._slices(x), strict=True)))
        for tap, (inside, cells) in reversed(taps):
            winner = where(inside & (equal(cells, best) | isnan(cells)), tap, winner)
        return winner

    def element(self, index: Indices, x: Operand) -> Scalar:
        best, winner = WindowMax(self.window).element(index, x), literal(0, _TAP)
        for tap, cell in reversed(list(enumerate(self._cells(index)))):
            value, inside = x.padded(cell), all_of(map(within, cell, x.shape))
            wins = all_of([inside, value.equals(best) | ~value.equals(value)])
            winner = select(wins, winner.like(tap), winner)
        return winner


class WindowTake(Stencil):
    """(x, taps) -> the cell of each window that its tap names."""

    traits = Trait.CHEAP | Trait.EXACT

    def expand(self, x: Tensor, taps: Tensor) -> Tensor:
        chosen = (where(equal(taps, tap), cells, 0) for tap, cells in enumerate(self._slices(x)))
        total: Tensor = reduce(add, chosen)
        return total

    def element(self, index: Indices, x: Operand, taps: Operand) -> Scalar:
        first, *others = map(x.padded, self._cells(index))
        for tap, value in enumerate(others, 1):
            first = select(taps[index].equals(tap), value, first)
        return first


@dataclass(frozen=True)
class WindowScatter(Stencil):
    """(values, taps) -> zeros of `shape`, plus each value at the cell that its tap names.

    It is the adjoint of `WindowTake`, computed as a gather from the windows that cover a cell.
    """

    shape: Shape

    @property
    def reads(self) -> int:
        return math.prod(self._overlaps)

    def infer(self, x: TensorType, /, *others: TensorType) -> TensorType:
        return x.with_shape(self.shape)

    def transposed(self, order: Sequence[int]) -> Self:
        return replace(super().transposed(order), shape=pick(self.shape, order))

    def expand(self, values: Tensor, taps: Tensor) -> Tensor:
        size = product(self.shape)
        offsets = WindowTake(self.window)(arange(size).reshape(self.shape), taps)
        return ScatterAdd(0, size)(values.reshape(-1), offsets.reshape(-1)).reshape(self.shape)

    def element(self, index: Indices, values: Operand, taps: Operand) -> Scalar:
        window, from_axes = self.window, map(self._covering, range(len(index)), index)
        terms = []
        for choice in itertools.product(*from_axes):
            place, tap = zip(*choice, strict=True)
            named = index_value(ravel(tap, window.kernel)).astype(_TAP)
            hit = all_of([*map(within, tap, window.kernel), taps.padded(place, -1).equals(named)])
            terms.append(select(hit, values.padded(place), 0))
        total: Scalar = reduce(add, terms)
        return total

    def _covering(self, axis: int, cell: Index) -> list[tuple[Index, Index]]:
        """Each window that may cover a cell, with the tap there: one out of range if none is."""
        window, count = self.window, self._overlaps[axis]
        stride, rate = window.strides[axis], window.dilations[axis]
        padded = cell + window.pads[axis][0]
        if rate == 1:
            last, phase = divmod(padded, stride)
            return [(last - n, phase + n * stride) for n in range(count)]
        starts = (divmod(padded - tap * rate, stride) for tap in range(count))
        return [(place, rest * count + tap) for tap, (place, rest) in enumerate(starts)]

    @property
    def _overlaps(self) -> list[int]:
        """How many windows may cover one cell, along each axis."""
        axes = zip(self.window.kernel, self.window.strides, self.window.dilations, strict=True)
        return [-(-kernel // stride) if rate == 1 else kernel for kernel, stride, rate in axes]
