"""The transforms between pixel-major images, (*space, N, C), and (products, tiles * N, C)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradir import ops
from gradir.ir import Array, Composite, Dim, Shape, Tensor, TensorType, ceil_divide, product
from gradir.ops.slicing import pad_or_crop, replace_at
from gradir.passes.forms.algorithms import Algorithm, algorithm
from gradir.passes.forms.bands import Band, multiply_lines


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
    def tiles(self) -> Dim:
        return ceil_divide(self.output_size, self.tile)

    @property
    def band(self) -> Band:
        """From the input to (tile, product). The tiles' inputs overlap, unlike their outputs."""
        length = self.tiles * self.algorithm.products
        return Band(self.algorithm.reads, self.tile * self.stride, self.before, length)


@dataclass(frozen=True)
class TileTransform(Composite):
    axes: tuple[TiledAxis, ...]
    batch: Dim

    @property
    def _products(self) -> list[int]:
        return [axis.algorithm.products for axis in self.axes]

    @property
    def _tiles(self) -> list[Dim]:
        return [axis.tiles for axis in self.axes]

    def _tiled_type(self, x: TensorType) -> TensorType:
        return x.with_shape(
            (product(self._products), product(self._tiles) * self.batch, x.shape[-1])
        )

    def _image_type(self, x: TensorType, size: Sequence[Dim]) -> TensorType:
        return x.with_shape((*size, self.batch, x.shape[-1]))

    def _split(self, x: Tensor, inner: Sequence[int]) -> Tensor:
        """From (tile, inner) along each axis to all the inner digits, and then all the tiles."""
        digits = [dim for pair in zip(self._tiles, inner, strict=True) for dim in pair]
        order = [*range(1, len(digits), 2), *range(0, len(digits), 2), len(digits)]
        return _permute(x.reshape(*digits, self.batch * x.shape[-1]), order)

    def _join(self, x: Tensor, inner: Sequence[int], channels: Dim) -> Tensor:
        """The inverse of `_split`."""
        ndim = len(self.axes)
        order = [digit for axis in range(ndim) for digit in (ndim + axis, axis)]
        joined = _permute(
            x.reshape(*inner, *self._tiles, self.batch * channels), [*order, 2 * ndim]
        )
        size = [tiles * n for tiles, n in zip(self._tiles, inner, strict=True)]
        return joined.reshape(*size, self.batch, channels)


class TransformInput(TileTransform):
    def infer(self, x: TensorType) -> TensorType:
        return self._tiled_type(x)

    def expand(self, x: Tensor) -> Tensor:
        shape = self.infer(x.type).shape
        for index, axis in enumerate(self.axes):
            x = axis.band.apply(x, index)
        return self._split(x, self._products).reshape(shape)


class RestoreInput(TileTransform):
    """The adjoint of `TransformInput`."""

    def infer(self, x: TensorType) -> TensorType:
        return self._image_type(x, [axis.input_size for axis in self.axes])

    def expand(self, x: Tensor) -> Tensor:
        x = self._join(x, self._products, x.shape[-1])
        for index, axis in reversed(list(enumerate(self.axes))):
            x = axis.band.transposed(axis.input_size).apply(x, index)
        return x


class TransformOutput(TileTransform):
    """The adjoint of `RestoreOutput`."""

    def infer(self, y: TensorType) -> TensorType:
        return self._tiled_type(y)

    def expand(self, y: Tensor) -> Tensor:
        shape = self.infer(y.type).shape
        spare = [(0, axis.tiles * axis.tile - axis.output_size) for axis in self.axes]
        y = self._split(pad_or_crop(y, [*spare, (0, 0), (0, 0)]), [a.tile for a in self.axes])
        for index, axis in enumerate(self.axes):
            y = _multiply_along(axis.algorithm.writes.T, y, index)
        return y.reshape(shape)


class RestoreOutput(TileTransform):
    def infer(self, y: TensorType) -> TensorType:
        return self._image_type(y, [axis.output_size for axis in self.axes])

    def expand(self, y: Tensor) -> Tensor:
        channels = y.shape[-1]
        y = y.reshape(*self._products, product(y.shape[1:]))
        for index, axis in reversed(list(enumerate(self.axes))):
            y = _multiply_along(axis.algorithm.writes, y, index)
        spare = [(0, axis.output_size - axis.tiles * axis.tile) for axis in self.axes]
        whole = self._join(y, [axis.tile for axis in self.axes], channels)
        return pad_or_crop(whole, [*spare, (0, 0), (0, 0)])


def _multiply_along(matrix: Array, x: Tensor, axis: int) -> Tensor:
    lines = x.reshape(product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :]))
    return multiply_lines(matrix, lines).reshape(replace_at(x.shape, axis, len(matrix)))


def _permute(x: Tensor, order: Sequence[int]) -> Tensor:
    """A transposition, or a reshape where only axes of size 1 move."""
    shape: Shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return x.reshape(shape) if moved == sorted(moved) else ops.transpose(x, order)
