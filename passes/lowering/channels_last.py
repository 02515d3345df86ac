"""The channels-last forms of the convolution trio, which the CPU has schedules for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradir import ops
from gradir.ir import (
    Array,
    Composite,
    Dim,
    Indices,
    Operand,
    Scalar,
    Shape,
    Tensor,
    TensorType,
    Trait,
    product,
)
from gradir.ops.shape import inverse_order, pick
from gradir.ops.slicing import Slice
from gradir.ops.window import Window
from gradir.passes.forms.algorithms import is_winograd
from gradir.passes.forms.geometry import Geometry, Part, format_dims
from gradir.passes.lowering.blocking import LANES, Product
from gradir.passes.lowering.linear_maps import factorized
from gradir.passes.lowering.tiling import AxisTiling, axis_tilings

_OPERAND_ORDER = (Part.INPUT, Part.OUTPUT, Part.FILTER)
_CELL = 8
"""Cycles to locate a cell of a window."""


def axis_order(part: Part, geometry: Geometry) -> tuple[int, ...]:
    """The transposition from the trio's own layout to channels-last."""
    space = range(2, 2 + geometry.window.ndim)
    return (*space, 1, 0) if part is Part.FILTER else (0, *space, 1)


@dataclass(frozen=True)
class ChannelsLast(Composite):
    """An op of the trio, on images (N, *space, C) and filters (*kernel, C / groups, O)."""

    traits = Trait.CONTRACTS
    geometry: Geometry
    result: Part

    @property
    def operands(self) -> tuple[Part, Part]:
        first, second = (part for part in _OPERAND_ORDER if part is not self.result)
        return first, second

    def shape(self, part: Part) -> Shape:
        return pick(self.geometry.shape(part), axis_order(part, self.geometry))

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return a.with_shape(self.shape(self.result))

    def expand(self, *operands: Tensor) -> Tensor:
        known = {
            part: ops.transpose(x, inverse_order(axis_order(part, self.geometry)))
            for part, x in zip(self.operands, operands, strict=True)
        }
        result = self.geometry.apply(self.result, known)
        return ops.transpose(result, axis_order(self.result, self.geometry))

    @property
    def _suffix(self) -> str:
        return "" if self.result is Part.OUTPUT else f" {self.result.value} gradient"


class Depthwise(ChannelsLast):
    """A direct two-dimensional convolution with one filter for each channel."""

    @property
    def kind(self) -> str:
        return f"depthwise convolution{self._suffix}"


@dataclass(frozen=True)
class Tiled(ChannelsLast):
    """A product for each position of a bilinear algorithm. With tiles of 1 it is the direct sum."""

    tile: int

    @property
    def kind(self) -> str:
        window, tiles = self.geometry.window, tuple(axis.steps for axis in self.axes)
        if max(tiles) == 1:
            return f"direct convolution{self._suffix}"
        taps = max(-(-k // s) for k, s in zip(window.kernel, window.strides, strict=True))
        method = "Winograd" if is_winograd(max(tiles), taps) else "Fourier"
        return f"{method} F({format_dims(tiles)}, {format_dims(window.kernel)}){self._suffix}"

    @cached_property
    def axes(self) -> tuple[AxisTiling, ...]:
        return axis_tilings(self.geometry, self.result, self.tile)

    @cached_property
    def product(self) -> Product:
        geometry, groups = self.geometry, self.geometry.groups
        tiles = geometry.batch * product(axis.tiles for axis in self.axes)
        channels, filters = int(geometry.channels) // groups, int(geometry.filters) // groups
        reads, taps, writes = zip(*(axis.algorithm for axis in self.axes), strict=True)
        windows, outputs = _transform_cycles(reads), _transform_cycles([m.T for m in writes])
        weights = _transform_cycles(taps) * (1.3 if self.result is Part.INPUT else 1)
        windows += _CELL * math.prod(m.shape[1] for m in reads) * LANES / min(channels, 64)
        pixels = 4 * math.prod(axis.steps for axis in self.axes)
        filter_bytes = 4 * math.prod(geometry.window.kernel)
        sizes: tuple[Dim, Dim, Dim] = {
            Part.OUTPUT: (tiles, channels, filters),
            Part.INPUT: (tiles, filters, channels),
            Part.FILTER: (channels, tiles, filters),
        }[self.result]
        head = groups, math.prod(map(len, reads)), *sizes
        if self.result is Part.FILTER:
            return Product(
                *head, windows, outputs, weights, pixels, pixels, filter_bytes, True, True
            )
        return Product(*head, windows, weights, outputs, pixels, filter_bytes, pixels, False)


def _transform_cycles(matrices: Sequence[Array]) -> float:
    """To read one vector of cells, and to apply the matrix of each axis in turn."""
    sizes = [matrix.shape[1] for matrix in matrices]
    cycles = 2.0 * math.prod(sizes)
    for axis, matrix in enumerate(matrices):
        lines = math.prod(sizes) // sizes[axis]
        cycles += lines * (0.5 * factorized(matrix).operations + len(matrix))
        sizes[axis] = len(matrix)
    return cycles


@dataclass(frozen=True)
class Patches(Composite):
    """From padded (N, *space, C) to (N, *outputs, *kernel), the last axis merged with C."""

    traits = Trait.CHEAP | Trait.EXACT
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        *leading, last = self.window.kernel
        outputs = self.window.output_size(x.shape[1:-1])
        return x.with_shape((x.shape[0], *outputs, *leading, last * x.shape[-1]))

    def is_fusible(self, *operands: TensorType) -> bool:
        return True

    def expand(self, x: Tensor) -> Tensor:
        window = self.window
        size = (x.shape[0], *window.output_size(x.shape[1:-1]), x.shape[-1])
        starts = (np.multiply(tap, window.dilations).tolist() for tap in np.ndindex(*window.kernel))
        taps = [Slice((0, *start, 0), size, (1, *window.strides, 1))(x) for start in starts]
        return ops.concatenate(taps, -1).reshape(self.infer(x.type).shape)

    def element(self, index: Indices, x: Operand) -> Scalar:
        window = self.window
        last_tap, channel = divmod(index[-1], x.shape[-1])
        outputs, taps = index[1 : 1 + window.ndim], (*index[1 + window.ndim : -1], last_tap)
        axes = zip(outputs, window.strides, taps, window.dilations, strict=True)
        return x[(index[0], *(o * s + t * d for o, s, t, d in axes), channel)]
