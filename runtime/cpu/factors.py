"""The operands and the result of a product, as matrices whose rows are transformed tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from gradir.ir import Array, Dim, Index, Indices, Scalar, Tensor, product
from gradir.ir.indices import unravel
from gradir.ir.scalars import all_of, within
from gradir.ir.spans import estimate
from gradir.ops.products import MatMul
from gradir.passes.forms.geometry import Part
from gradir.passes.lowering.blocking import Product
from gradir.passes.lowering.channels_last import Tiled
from gradir.passes.lowering.tiling import AxisTiling

_PREFETCHED = 1024


class Cell(NamedTuple):
    is_inside: Scalar
    indices: Callable[[Index], Indices]
    """Of the tensor's element in a given channel."""


Locate: TypeAlias = Callable[[Index, Index, Indices], Cell]
"""From the number of a product in the batch, a row, and the position of a cell in its tile."""


@dataclass(frozen=True)
class Factor:
    """A tensor as rows by channels. A row is a tile of cells, and a plain matrix has one cell."""

    tensor: Tensor
    rows: Dim
    channels: Dim
    locate: Locate
    matrices: tuple[Array, ...] = ()
    """For each axis of a tile: positions x cells."""
    is_dense: bool = True
    """Whether all cells are inside the tensor."""
    row_step: Dim = 0
    """About how many elements lie between one row and the next, or 0 if that varies."""

    @property
    def cells(self) -> tuple[int, ...]:
        return tuple(matrix.shape[1] for matrix in self.matrices)

    @property
    def is_plain(self) -> bool:
        return all(matrix.size == 1 for matrix in self.matrices)

    def lookahead(self, channels: Dim) -> Dim:
        """How far to prefetch, in elements, when this many channels of each row are visited."""
        return self.row_step * min(
            -(-_PREFETCHED // (estimate(channels) * math.prod(self.cells))), 8
        )

    def transposed(self) -> Factor:
        """With rows for channels. It must be dense."""

        def locate(batch: Index, row: Index, cell: Indices) -> Cell:
            return Cell(all_of([]), lambda channel: self.locate(batch, channel, cell).indices(row))

        return replace(
            self, rows=self.channels, channels=self.rows, locate=locate, row_step=self.rows
        )


@dataclass(frozen=True)
class Factors:
    """`result` = `left` `right`, where the rows of `right` are the depth."""

    product: Product
    left: Factor
    right: Factor
    result: Factor
    left_is_transposed: bool = False
    """Whether the rows of `left` are the depth too."""
    batch_is_groups: bool = False
    """Whether the products of the batch lie side by side in the result's last axis."""
    windows: Sequence[Array] = ()
    """For each axis, outputs x cells of `left`, if outputs with a window of zeros need clearing."""


def factors_of(y: Tensor) -> Factors:
    return _of_convolution(y.op, y) if isinstance(y.op, Tiled) else _of_matmul(y)


def _of_matmul(y: Tensor) -> Factors:
    assert isinstance(y.op, MatMul)
    (a, b), shape = y.inputs, y.shape
    # With one matrix on the right, all rows on the left are one matrix too.
    is_flat = b.size == product(b.shape[-2:]) and not y.op.transpose_a
    batch_shape = () if is_flat else shape[:-2]

    def matrix(x: Tensor, is_transposed: bool = False) -> Factor:
        *leading, channels = own = x.shape

        def locate(batch: Index, row: Index, cell: Indices) -> Cell:
            if is_flat:
                head = unravel(row, leading)
            else:
                shared = unravel(batch, batch_shape)[len(shape) - len(own) :]
                head = (*(Index() if n == 1 else i for i, n in zip(shared, own, strict=False)), row)
            return Cell(all_of([]), lambda channel: (*head, channel))

        factor = Factor(
            x, product(leading) if is_flat else own[-2], channels, locate, row_step=channels
        )
        return factor.transposed() if is_transposed else factor

    left, right, result = matrix(a), matrix(b, y.op.transpose_b), matrix(y)
    sizes = product(batch_shape), 1, result.rows, right.rows, result.channels
    problem = Product(*sizes, 2, 5 if y.op.transpose_b else 2, 2)
    return Factors(problem, left, right, result, y.op.transpose_a)


def _of_convolution(op: Tiled, y: Tensor) -> Factors:
    tensors = dict(zip((*op.operands, op.result), (*y.inputs, y), strict=True))
    read, written = (
        (Part.OUTPUT, Part.INPUT) if op.result is Part.INPUT else (Part.INPUT, Part.OUTPUT)
    )
    reads, filters, writes = zip(*(axis.algorithm for axis in op.axes), strict=True)
    windows = _image(op, tensors[read], reads, _window_start)
    tiles = _image(op, tensors[written], [matrix.T for matrix in writes], _tile_start)
    weights = _filter(op, tensors[Part.FILTER], filters)
    factors = partial(Factors, op.product, windows, batch_is_groups=True)
    if op.result is Part.FILTER:
        return factors(tiles, weights, left_is_transposed=True)
    is_exact = all(axis.keeps_zeros for axis in op.axes)
    right = weights.transposed() if op.result is Part.INPUT else weights
    return factors(right, tiles, windows=() if is_exact else [axis.windows for axis in op.axes])


def _window_start(axis: AxisTiling, step: Index) -> Index:
    return step * axis.sweep.read_step + axis.sweep.first


def _tile_start(axis: AxisTiling, step: Index) -> Index:
    return step * len(axis.sweep.phases)


def _image(
    op: Tiled, x: Tensor, matrices: Sequence[Array], start: Callable[[AxisTiling, Index], Index]
) -> Factor:
    images, *size, channels = x.shape
    grid, width = (images, *(axis.tiles for axis in op.axes)), channels // op.geometry.groups

    def pixels(tiles: Sequence[Index], cell: Indices) -> Iterator[Index]:
        for axis, tile, position in zip(op.axes, tiles, cell, strict=True):
            number, phase = divmod(tile, axis.rate)
            yield start(axis, number * (axis.steps * axis.rate) + phase) + position * axis.rate

    def locate(group: Index, row: Index, cell: Indices) -> Cell:
        image, *tiles = unravel(row, grid)
        pixel = list(pixels(tiles, cell))
        inner = tuple(map(Index.assumed, pixel, size))
        return Cell(all_of(map(within, pixel, size)), lambda c: (image, *inner, group * width + c))

    last = op.axes[-1]
    step = (start(last, Index(last.steps)) - start(last, Index())).constant if last.rate == 1 else 1
    return Factor(x, product(grid), width, locate, tuple(matrices), False, step * channels)


def _filter(op: Tiled, w: Tensor, matrices: Sequence[Array]) -> Factor:
    *_, channels, filters = w.shape
    width = filters // op.geometry.groups

    def locate(group: Index, row: Index, tap: Indices) -> Cell:
        return Cell(all_of([]), lambda filter: (*tap, row, group * width + filter))

    return Factor(w, channels, width, locate, tuple(matrices), row_step=filters)
