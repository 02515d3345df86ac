"""The ways to compute a convolution. Each builds any op of the trio, in the trio's own layout.

What two ops of one convolution have in common, such as the transformed input, is built twice here
and merged by the rewrite driver.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gradir import ops
from gradir.ir import Array, Dim, Tensor, product
from gradir.ir.dims import is_negative
from gradir.ops.products import MatMul
from gradir.ops.roundoff import ClearRoundoff
from gradir.passes.forms.algorithms import is_winograd, joint_matrix
from gradir.passes.forms.geometry import Geometry, Part, format_dims
from gradir.passes.forms.patches import Patches
from gradir.passes.forms.tiles import (
    RestoreTiles,
    RestoreWindows,
    TiledAxis,
    TransformTiles,
    TransformWindows,
    multiply_digits,
)
from gradir.passes.forms.zeros import nonzero_outputs

_TILES = (2, 3, 4, 8, 16)
_MOST_JOINT_TAPS = 16
"""A larger filter is transformed one axis at a time, which takes far fewer multiplications."""


@dataclass(frozen=True)
class Form:
    """ONNX's own Conv and ConvTranspose."""

    is_pixel_major: ClassVar[bool] = False
    takes_dilation: ClassVar[bool] = True
    """If not, a dilated convolution must be put into space-to-batch form first."""
    results: ClassVar[tuple[Part, ...]] = tuple(Part)
    """The ops of the trio that it has a way of its own for."""

    def build(self, geometry: Geometry, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
        return geometry.apply(result, known)

    def describe(self, geometry: Geometry) -> str:
        return "direct"


DIRECT = Form()


@dataclass(frozen=True)
class Tiled(Form):
    """A bilinear algorithm along each axis, around one product for each of its positions."""

    is_pixel_major: ClassVar[bool] = True
    takes_dilation: ClassVar[bool] = False
    tile: int

    def build(self, geometry: Geometry, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
        axes, read = self._axes(geometry), Part.INPUT
        if result is not Part.OUTPUT and not geometry.window.is_strided:
            # Both gradients then share the windows of dy. Nothing transformed has to be kept from
            # the forward pass, and no overlapping windows have to be added up.
            axes, read = tuple(axis.backwards() for axis in axes), Part.OUTPUT
        weights = [axis.algorithm.filters for axis in axes]

        def tiled(part: Part) -> Tensor:
            if part is Part.FILTER:
                return _spread_filter(weights, known[part])
            transform = TransformWindows if part is read else TransformTiles
            return transform(axes, geometry.batch)(to_pixel_major(known[part]))

        if result is Part.FILTER:
            spread = MatMul(transpose_a=True)(tiled(Part.INPUT), tiled(Part.OUTPUT))
            return _collect_filter(weights, spread, geometry)
        other = Part.INPUT if result is Part.OUTPUT else Part.OUTPUT
        products = MatMul(transpose_b=result is Part.INPUT)(tiled(other), tiled(Part.FILTER))
        masks = []
        if not all(axis.keeps_zeros for axis in axes):
            image = to_pixel_major(known[other])
            masks.append(nonzero_outputs(image, axes, is_transposed=result is read))
        if result is not read:
            return from_pixel_major(RestoreTiles(axes, geometry.batch)(products, *masks))
        y = RestoreWindows(axes, geometry.batch)(products)
        for mask in masks:
            y = ClearRoundoff()(y, mask[..., None].astype(y.dtype))
        return from_pixel_major(y)

    def describe(self, geometry: Geometry) -> str:
        window, tiles = geometry.window, tuple(axis.tile for axis in self._axes(geometry))
        if max(window.kernel) == 1:
            return "matrix product"
        taps = max(-(-k // s) for k, s in zip(window.kernel, window.strides, strict=True))
        method = "Winograd" if is_winograd(self.tile, taps) else "Fourier"
        return f"{method} F({format_dims(tiles)}, {format_dims(window.kernel)})"

    def _axes(self, geometry: Geometry) -> tuple[TiledAxis, ...]:
        window = geometry.window
        columns = window.kernel, window.strides, window.pads, geometry.size, geometry.output_size
        return tuple(
            TiledAxis(self.tile if kernel > 1 else 1, kernel, stride, int(before), size, outputs)
            for kernel, stride, (before, _), size, outputs in zip(*columns, strict=True)
        )


@dataclass(frozen=True)
class Unrolled(Form):
    """One product with all the input's patches side by side, which pays for few channels."""

    is_pixel_major: ClassVar[bool] = True
    takes_dilation: ClassVar[bool] = False

    def build(self, geometry: Geometry, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
        if result is Part.INPUT:  # adding up overlapping patches has no fast kernel
            return geometry.apply(result, known)
        x = known[Part.INPUT]
        patches = Patches(geometry.window)(ops.moveaxis(x, 0, -1))
        if result is Part.FILTER:
            rows = to_pixel_major(known[Part.OUTPUT]).reshape(patches.shape[1], geometry.filters)
            return (patches @ rows).T.reshape(geometry.shape(Part.FILTER))
        filters = known[Part.FILTER].reshape(geometry.filters, patches.shape[0])
        y = MatMul(transpose_a=True, transpose_b=True)(patches, filters)
        return from_pixel_major(y.reshape(*geometry.output_size, geometry.batch, geometry.filters))

    def describe(self, geometry: Geometry) -> str:
        return "unrolled patches"


@dataclass(frozen=True)
class FilterProducts(Form):
    """The filter gradient as the product of dy and the input's patches. The other ops stay direct.

    ONNX has no op for that gradient, so its direct form is a Conv with a kernel as large as dy.
    """

    results: ClassVar[tuple[Part, ...]] = (Part.FILTER,)

    def build(self, geometry: Geometry, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
        if result is not Part.FILTER:
            return geometry.apply(result, known)
        x, dy, window = known[Part.INPUT], known[Part.OUTPUT], geometry.window
        batch, filters, pixels = geometry.batch, geometry.filters, product(geometry.output_size)
        columns = geometry.channels * product(window.kernel)

        def patches(images: Tensor, *shape: Dim) -> Tensor:
            return (images if geometry.is_pointwise else Patches(window)(images)).reshape(shape)

        multiply = MatMul(transpose_b=True)
        if self._sums_by_image(geometry):
            planes = x.reshape(batch * geometry.channels, *geometry.size, 1)
            rows = dy.reshape(batch, filters, pixels)
            dw = multiply(rows, patches(planes, batch, columns, pixels)).sum(0)
        else:
            rows = ops.moveaxis(dy, 0, -1).reshape(filters, pixels * batch)
            dw = multiply(rows, patches(ops.moveaxis(x, 0, -1), columns, pixels * batch))
        return dw.reshape(geometry.shape(Part.FILTER))

    def describe(self, geometry: Geometry) -> str:
        return "filter gradient by matrix products"

    @staticmethod
    def _sums_by_image(geometry: Geometry) -> bool:
        """Whether a gradient for each image moves fewer bytes than transposing both operands."""
        images = product(geometry.shape(Part.INPUT)[1:]) + product(geometry.shape(Part.OUTPUT)[1:])
        return not is_negative(images - product(geometry.shape(Part.FILTER)))


@dataclass(frozen=True)
class Blocked(Form):
    """A form that could take the dilation, as a candidate for space-to-batch all the same."""

    takes_dilation: ClassVar[bool] = False
    inner: Form

    def build(self, geometry: Geometry, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
        return self.inner.build(geometry, result, known)


def fast_forms(geometry: Geometry) -> Iterator[Form]:
    """The pixel-major forms that can compute this convolution."""
    window = geometry.window
    if geometry.groups > 1 or window.is_dilated or not geometry.has_fixed_start:
        return
    if max(window.kernel) == 1:
        yield Tiled(1)
    else:
        yield Unrolled()
        yield from map(Tiled, _TILES)


def to_pixel_major(x: Tensor) -> Tensor:
    return ops.transpose(x, [*range(2, x.ndim), 0, 1])


def from_pixel_major(x: Tensor) -> Tensor:
    return ops.transpose(x, [x.ndim - 2, x.ndim - 1, *range(x.ndim - 2)])


def to_taps_first(w: Tensor) -> Tensor:
    """From (O, C, *kernel) to (*kernel, C, O)."""
    return ops.transpose(w, [*range(2, w.ndim), 1, 0])


def from_taps_first(w: Tensor) -> Tensor:
    return ops.transpose(w, [w.ndim - 1, w.ndim - 2, *range(w.ndim - 2)])


def _spread_filter(weights: Sequence[Array], w: Tensor) -> Tensor:
    """From (O, C, *kernel) to (products, C, O), by a matrix for each axis."""
    (filters, channels, *kernel), taps = w.shape, to_taps_first(w)
    if int(product(kernel)) > _MOST_JOINT_TAPS:
        spread = multiply_digits(_reverse_kernel_axes(taps), weights[::-1], channels * filters)
    else:
        joint = joint_matrix(weights)
        spread = (
            joint @ taps.reshape(product(kernel), channels * filters) if joint.size > 1 else taps
        )
    return spread.reshape(product(map(len, weights)), channels, filters)


def _collect_filter(weights: Sequence[Array], spread: Tensor, geometry: Geometry) -> Tensor:
    """The adjoint of `_spread_filter`."""
    kernel, (products, *matrix) = geometry.window.kernel, spread.shape
    if int(product(kernel)) > _MOST_JOINT_TAPS:
        taps = multiply_digits(spread, [each.T for each in weights[::-1]], product(matrix))
        return from_taps_first(_reverse_kernel_axes(taps.reshape(*kernel[::-1], *matrix)))
    joint = joint_matrix(weights)
    taps = joint.T @ spread.reshape(products, product(matrix)) if joint.size > 1 else spread
    return from_taps_first(taps.reshape(*kernel, *matrix))


def _reverse_kernel_axes(taps: Tensor) -> Tensor:
    """The products have the last axis outermost, and a filter has it innermost."""
    return ops.transpose(taps, [*reversed(range(taps.ndim - 2)), taps.ndim - 2, taps.ndim - 1])
