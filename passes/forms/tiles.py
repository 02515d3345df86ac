"""The transforms between pixel-major images, (*space, N, C), and (products, tiles * N, C).

A convolution reads overlapping windows of one image and writes adjacent tiles of another. The
products of the last axis are outermost, which is the order that needs the least transposing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from gradir import ops
from gradir.ir import (
    Array,
    Composite,
    Dim,
    Shape,
    Tensor,
    TensorType,
    ceil_divide,
    product,
)
from gradir.ops.gather import transpose_by_rows
from gradir.ops.roundoff import TakeCleared
from gradir.ops.shape import inverse_order, pick
from gradir.ops.slicing import pad_or_crop, replace_at, split_by_sizes
from gradir.ops.window import Window
from gradir.passes.forms.algorithms import Algorithm, algorithm, joint_matrix
from gradir.passes.forms.sliding import POINT, slide, slide_back

_MOST_JOINT_PRODUCTS = 25
"""Up to here, one matrix for all axes costs less than the passes over memory that it saves."""


@dataclass(frozen=True)
class TiledAxis:
    """One spatial axis of a convolution. A mirrored one meets the taps in reverse."""

    tile: int
    kernel: int
    stride: int
    before: int
    read_size: Dim
    written_size: Dim
    is_mirrored: bool = False

    @property
    def algorithm(self) -> Algorithm:
        plain = algorithm(self.tile, self.kernel, self.stride)
        return plain.mirrored() if self.is_mirrored else plain

    @property
    def products(self) -> int:
        return len(self.algorithm.reads)

    @property
    def tiles(self) -> Dim:
        return ceil_divide(self.written_size, self.tile)

    @property
    def window(self) -> Window:
        """The cells that each tile reads."""
        cells, step = self.algorithm.reads.shape[1], self.tile * self.stride
        after = (self.tiles - 1) * step + cells - self.before - self.read_size
        return Window((cells,), (step,), (1,), ((self.before, after),))

    @property
    def output_window(self) -> Window:
        """The cells that each output depends on."""
        reach = (self.written_size - 1) * self.stride + self.kernel
        pads = self.before, reach - self.before - self.read_size
        return Window((self.kernel,), (self.stride,), (1,), (pads,))

    @property
    def keeps_zeros(self) -> bool:
        """Whether no output is computed from a cell outside its window, as in F(2, 3)."""
        reads, _, writes = self.algorithm
        outputs, cells = np.nonzero(abs(writes) @ abs(reads))
        taps = cells - outputs * self.stride
        return bool(np.all((taps >= 0) & (taps < self.kernel)))

    def backwards(self) -> TiledAxis:
        """For a stride of 1: the convolution that takes the output's gradient to the input's."""
        before = self.kernel - 1 - self.before
        return TiledAxis(self.tile, self.kernel, 1, before, self.written_size, self.read_size, True)


@dataclass(frozen=True)
class TileTransform(Composite):
    axes: tuple[TiledAxis, ...]
    batch: Dim

    @property
    def _is_joint(self) -> bool:
        return int(product(axis.products for axis in self.axes)) <= _MOST_JOINT_PRODUCTS

    def _tiled_type(self, x: TensorType) -> TensorType:
        rows = product(axis.tiles for axis in self.axes) * self.batch
        return x.with_shape((product(axis.products for axis in self.axes), rows, x.shape[-1]))

    def _image_type(self, x: TensorType, size: Sequence[Dim]) -> TensorType:
        return x.with_shape((*size, self.batch, x.shape[-1]))

    def _around(self, index: int, channels: Dim) -> tuple[Dim, Dim, Dim]:
        """While windows along one axis are read: the products so far, and what lies either side."""
        earlier, done = self.axes[:index], self.axes[index + 1 :]
        after = product(axis.tiles for axis in done) * self.batch * channels
        return product(a.products for a in done), product(a.read_size for a in earlier), after


class TransformWindows(TileTransform):
    """Runs as a one-channel Conv, which gathers the windows piece by piece within the cache."""

    def infer(self, x: TensorType) -> TensorType:
        return self._tiled_type(x)

    def expand(self, x: Tensor) -> Tensor:
        shape = self.infer(x.type).shape
        if len(self.axes) == 2 and self._is_joint:
            reads = joint_matrix([axis.algorithm.reads for axis in self.axes])
            x = x.reshape(1, 1, *x.shape[:2], self.batch * shape[-1])
            return slide(reads, x, [axis.window for axis in self.axes]).reshape(shape)
        for index, axis in reversed(list(enumerate(self.axes))):
            done, before, after = self._around(index, shape[-1])
            x = x.reshape(done, 1, before, axis.read_size, after)
            x = slide(axis.algorithm.reads, x, [POINT, axis.window])
        return x.reshape(shape)


class RestoreWindows(TileTransform):
    """The adjoint of `TransformWindows`, which adds up where they overlap."""

    def infer(self, x: TensorType) -> TensorType:
        return self._image_type(x, [axis.read_size for axis in self.axes])

    def expand(self, x: Tensor) -> Tensor:
        shape = self.infer(x.type).shape
        for index, axis in enumerate(self.axes):
            later, before, after = self._around(index, shape[-1])
            x = _permute(x, (later, axis.products, before, axis.tiles * after), (0, 2, 1, 3))
            x = x.reshape(later * before, axis.products, axis.tiles, after)
            x = slide_back(axis.algorithm.reads, x, axis.window, axis.read_size)
        return x.reshape(shape)


class _TileCells(TileTransform):
    def _digits(self, channels: Dim) -> Shape:
        """Of the padded image: (tile, cell) for each axis, and the rest."""
        return (*(n for axis in self.axes for n in (axis.tiles, axis.tile)), self.batch * channels)

    @property
    def _order(self) -> tuple[int, ...]:
        """Where those digits go: the cells in the order of the products, and then the tiles."""
        end = 2 * len(self.axes)
        return (*reversed(range(1, end, 2)), *range(0, end + 1, 2))

    @property
    def _spare(self) -> Sequence[tuple[Dim, Dim]]:
        return [(0, a.tiles * a.tile - a.written_size) for a in self.axes] + [(0, 0)] * 2

    def _multiply(self, y: Tensor, matrices: list[Array], rest: Dim) -> Tensor:
        """Each axis' matrix along its digit."""
        matrices = [reduce(np.kron, matrices[::-1])] if self._is_joint else matrices[::-1]
        return multiply_digits(y, matrices, rest)


class TransformTiles(_TileCells):
    """The adjoint of `RestoreTiles`."""

    def infer(self, y: TensorType) -> TensorType:
        return self._tiled_type(y)

    def expand(self, y: Tensor) -> Tensor:
        shape = self.infer(y.type).shape
        y = _permute(pad_or_crop(y, self._spare), self._digits(shape[-1]), self._order)
        matrices = [axis.algorithm.writes.T for axis in self.axes]
        return self._multiply(y, matrices, product(shape[1:])).reshape(shape)


class RestoreTiles(_TileCells):
    """Given a mask, (*space, N), it gives exact zeros for the pixels where that is false."""

    def infer(self, y: TensorType, keep: TensorType | None = None) -> TensorType:
        return self._image_type(y, [axis.written_size for axis in self.axes])

    def expand(self, y: Tensor, keep: Tensor | None = None) -> Tensor:
        if keep is not None:
            return self._masked(y, keep)
        padded = self._image_type(y.type, [axis.tiles * axis.tile for axis in self.axes])
        digits = pick(self._digits(y.shape[-1]), self._order)
        y = self._multiply(y, [axis.algorithm.writes for axis in self.axes], product(y.shape[1:]))
        y = _permute(y, digits, inverse_order(self._order)).reshape(padded.shape)
        return pad_or_crop(y, [(0, -after) for _, after in self._spare])

    def _masked(self, y: Tensor, keep: Tensor) -> Tensor:
        """Each tile gets one more cell along an axis, of zeros, for its masked pixels to read."""
        index, tile = next((i, a.tile) for i, a in enumerate(self.axes) if a.tile > 1)
        matrices = [axis.algorithm.writes for axis in self.axes]
        matrices[index] = np.pad(matrices[index], [(0, 1), (0, 0)])
        cells = self._multiply(y, matrices, product(y.shape[1:]))

        digit = 2 * index + 1
        digits = pick(replace_at(self._digits(1), digit, tile + 1), self._order)
        rows = ops.arange(product(digits)).reshape(digits).transpose(inverse_order(self._order))
        own, zero = split_by_sizes(rows, [tile, 1], digit)
        padded = [*(axis.tiles * axis.tile for axis in self.axes), self.batch]
        crop = [(0, -after) for _, after in self._spare[:-1]]
        tables = [
            pad_or_crop(ops.broadcast_to(table, own.shape).reshape(padded), crop)
            for table in (own, zero)
        ]
        return TakeCleared()(cells.reshape(product(digits), y.shape[-1]), keep, *tables)


def multiply_digits(y: Tensor, matrices: Sequence[Array], rest: Dim) -> Tensor:
    """Each matrix along its own one of the leading digits of `y`. The shape is left open."""
    sizes = [matrix.shape[1] for matrix in matrices]
    for index, matrix in enumerate(matrices):
        if matrix.size > 1:
            after = product(sizes[index + 1 :]) * rest
            y = matrix @ y.reshape(product(sizes[:index]), sizes[index], after)
        sizes[index] = len(matrix)
    return y


def _permute(x: Tensor, digits: Shape, order: Sequence[int]) -> Tensor:
    """The elements of `x`, read as `digits`, in another order of those. The shape is left open."""
    moved = [digit for digit in order if digits[digit] != 1]
    kept = sorted(moved)
    if moved == kept:
        return x
    return transpose_by_rows(x.reshape(pick(digits, kept)), [kept.index(d) for d in moved])
