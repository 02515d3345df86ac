"""The transforms between pixel-major images, (*space, N, C), and operands of one matrix product.

These have the shape (bands, products, tiles * N, C), with the tiles of the last axis outermost.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from gradir import ops
from gradir.ir import Array, Composite, Dim, Shape, Tensor, TensorType, ceil_divide, product
from gradir.ops.shape import inverse_order
from gradir.ops.slicing import pad_or_crop
from gradir.passes.forms.algorithms import Algorithm, algorithm
from gradir.passes.forms.bands import Band, multiply_lines
from gradir.passes.layout.axes import pick

_MOST_JOINT_PRODUCTS = 40
"""Up to here, one matrix for all axes costs less than the passes over memory that it saves."""


@dataclass(frozen=True)
class TiledAxis:
    """One spatial axis of a convolution, whose output is cut into tiles."""

    tile: int
    kernel: int
    stride: int
    before: int
    input_size: Dim
    output_size: Dim

    @property
    def algorithm(self) -> Algorithm:
        return algorithm(self.tile, self.kernel, self.stride)

    @property
    def products(self) -> int:
        return len(self.algorithm.reads)

    @property
    def tiles(self) -> Dim:
        return ceil_divide(self.output_size, self.tile)

    @property
    def band(self) -> Band:
        """From the input to (tile, product). The tiles' inputs overlap, unlike their outputs."""
        length = self.tiles * self.products
        return Band(self.algorithm.reads, self.tile * self.stride, self.before, length)

    def matrix_by_product(self) -> Array | None:
        """From the input to (product, tile), if the axis is short enough for one matrix."""
        matrix = self.band.whole_matrix(self.input_size)
        if matrix is None:
            return None
        return (
            matrix.reshape(-1, self.products, matrix.shape[1]).swapaxes(0, 1).reshape(matrix.shape)
        )


@dataclass(frozen=True)
class TileTransform(Composite):
    """With `in_bands`, each row of tiles gets a product of its own, which saves a transposition."""

    axes: tuple[TiledAxis, ...]
    batch: Dim
    in_bands: bool

    @property
    def _bands(self) -> Dim:
        return self.axes[0].tiles if self.in_bands else 1

    def _tiled_type(self, x: TensorType) -> TensorType:
        tiles = product(axis.tiles for axis in self.axes[self.in_bands :])
        products = product(axis.products for axis in self.axes)
        return x.with_shape((self._bands, products, tiles * self.batch, x.shape[-1]))

    def _image_type(self, x: TensorType, size: Sequence[Dim]) -> TensorType:
        return x.with_shape((*size, self.batch, x.shape[-1]))


class _InputTransform(TileTransform):
    def _digits(self, index: int, channels: Dim) -> Shape:
        """While one axis is transformed: (done, tile, product, axes to do, rest)."""
        done, (axis, *later) = self.axes[:index], self.axes[index:]
        lead = product(earlier.products for earlier in done) * (self._bands if done else 1)
        rest = product(earlier.tiles for earlier in done[self.in_bands :]) * self.batch * channels
        return lead, axis.tiles, axis.products, product(other.input_size for other in later), rest

    def _order(self, index: int) -> tuple[int, ...]:
        """Where those digits go."""
        return (0, 1, 2, 3, 4) if self.in_bands and index == 0 else (0, 2, 3, 1, 4)

    def _ordered_matrix(self, index: int) -> Array | None:
        """On the last axis, the order of a matrix's rows does the work of the transposition."""
        is_last = index == len(self.axes) - 1 and not (self.in_bands and index == 0)
        return self.axes[index].matrix_by_product() if is_last else None


class TransformInput(_InputTransform):
    def infer(self, x: TensorType) -> TensorType:
        return self._tiled_type(x)

    def expand(self, x: Tensor) -> Tensor:
        shape = self.infer(x.type).shape
        for index, axis in enumerate(self.axes):
            digits = self._digits(index, shape[-1])
            x = x.reshape(digits[0], axis.input_size, product(digits[3:]))
            if (matrix := self._ordered_matrix(index)) is not None:
                x = multiply_lines(matrix, x)
            else:
                x = _permute(axis.band.apply(x), digits, self._order(index))
        return x.reshape(shape)


class RestoreInput(_InputTransform):
    """The adjoint of `TransformInput`."""

    def infer(self, x: TensorType) -> TensorType:
        return self._image_type(x, [axis.input_size for axis in self.axes])

    def expand(self, x: Tensor) -> Tensor:
        shape = self.infer(x.type).shape
        for index, axis in reversed(list(enumerate(self.axes))):
            digits, order = self._digits(index, shape[-1]), self._order(index)
            lines = (digits[0], product(digits[1:3]), product(digits[3:]))
            if (matrix := self._ordered_matrix(index)) is not None:
                x = multiply_lines(matrix.T, x.reshape(lines))
            else:
                x = _permute(x, pick(digits, order), inverse_order(order))
                x = axis.band.transposed(axis.input_size).apply(x.reshape(lines))
        return x.reshape(shape)


class _OutputTransform(TileTransform):
    def _digits(self, channels: Dim) -> Shape:
        """Of the padded image: (tile, cell) for each axis, and the rest."""
        return (*(n for axis in self.axes for n in (axis.tiles, axis.tile)), self.batch * channels)

    @property
    def _order(self) -> tuple[int, ...]:
        """Where those digits go: bands, cells, tiles, rest."""
        end = 2 * len(self.axes)
        tiles = range(0, end, 2)
        bands, others = tiles[: self.in_bands], tiles[self.in_bands :]
        return (*bands, *range(1, end, 2), *reversed(others), end)

    @property
    def _spare(self) -> list[tuple[Dim, Dim]]:
        return [(0, a.tiles * a.tile - a.output_size) for a in self.axes] + [(0, 0)] * 2

    def _multiply(self, y: Tensor, matrices: list[Array], rest: Dim) -> Tensor:
        """Each matrix along its digit. The tensor is small while the first axis is transformed."""
        if np.prod([axis.products for axis in self.axes]) <= _MOST_JOINT_PRODUCTS:
            matrices = [reduce(np.kron, matrices)]
        sizes = [matrix.shape[1] for matrix in matrices]
        for index, matrix in enumerate(matrices):
            before, after = product(sizes[:index]), product(sizes[index + 1 :])
            y = multiply_lines(matrix, y.reshape(self._bands * before, sizes[index], after * rest))
            sizes[index] = len(matrix)
        return y


class TransformOutput(_OutputTransform):
    """The adjoint of `RestoreOutput`."""

    def infer(self, y: TensorType) -> TensorType:
        return self._tiled_type(y)

    def expand(self, y: Tensor) -> Tensor:
        shape = self.infer(y.type).shape
        y = _permute(pad_or_crop(y, self._spare), self._digits(shape[-1]), self._order)
        matrices = [axis.algorithm.writes.T for axis in self.axes]
        return self._multiply(y, matrices, product(shape[2:])).reshape(shape)


class RestoreOutput(_OutputTransform):
    def infer(self, y: TensorType) -> TensorType:
        return self._image_type(y, [axis.output_size for axis in self.axes])

    def expand(self, y: Tensor) -> Tensor:
        padded = self._image_type(y.type, [axis.tiles * axis.tile for axis in self.axes])
        digits = pick(self._digits(y.shape[-1]), self._order)
        y = self._multiply(y, [axis.algorithm.writes for axis in self.axes], product(y.shape[2:]))
        y = _permute(y, digits, inverse_order(self._order)).reshape(padded.shape)
        return pad_or_crop(y, [(0, -after) for _, after in self._spare])


def _permute(x: Tensor, digits: Shape, order: Sequence[int]) -> Tensor:
    """The elements of `x`, read as `digits`, in another order of those. The shape is left open."""
    moved = [digit for digit in order if digits[digit] != 1]
    kept = sorted(moved)
    if moved == kept:
        return x
    return ops.transpose(x.reshape(pick(digits, kept)), map(kept.index, moved))
