"""Resizing images."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import (
    FLOAT32,
    Dim,
    DimLike,
    OptionError,
    Shape,
    ShapeError,
    Tensor,
    TensorLike,
    as_shape,
    require_choice,
)
from gradir.ir.dims import is_negative, max_dim
from gradir.nn.formats import Format
from gradir.ops.pooling import Upsample
from gradir.ops.resampling import cheapest_order, interpolate, source_positions, take_nearest
from gradir.ops.statistics import wide_type


def resize(
    images: TensorLike,
    size: Sequence[DimLike],
    method: str = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    *,
    align_corners: bool = False,
    data_format: str = "NHWC",
) -> Tensor:
    """One image or a batch at another `size`, as `tf.image.resize`: "bilinear" or "nearest".

    Cells are squares that tile the same area at both sizes. With `align_corners`, the centres of
    the corner cells coincide instead.
    """
    require_choice("method", method, ["bilinear", "nearest"])
    x = ops.as_tensor(images)
    batch = x[None] if x.ndim == 3 else x
    form = Format.of(batch, data_format, [4])
    old, new = batch.shape[form.space], as_shape(size)
    if len(new) != 2 or any(is_negative(n - 1) for n in new):
        raise ShapeError(f"the size must be a positive height and width, not {new}")
    if antialias and align_corners:
        raise OptionError("antialias and align_corners cannot be combined")
    new = _fit_inside(old, new) if preserve_aspect_ratio else new
    if method == "nearest":
        y = _resize_nearest(batch, form, new, align_corners)
    else:
        y = batch if x.type.is_float else batch.astype(FLOAT32)
        alignment = "align_corners" if align_corners else "half_pixel"
        for axis, n, m in cheapest_order(_changed_axes(form, old, new)):
            positions = source_positions(n, m, alignment, wide_type(y.type).dtype)
            y = interpolate(y, axis, positions, antialias=antialias)
    return y.reshape(y.shape[-x.ndim :])


def _resize_nearest(x: Tensor, form: Format, new: Shape, align_corners: bool) -> Tensor:
    old = x.shape[form.space]
    factors = [m // n for n, m in zip(old, new, strict=True) if m % n == 0]
    whole = tuple(factor for factor in factors if isinstance(factor, int))
    if len(whole) == 2 and x.type.is_float and not align_corners:
        return form.from_channels_first(Upsample(whole)(form.to_channels_first(x)))
    for axis, n, m in _changed_axes(form, old, new):
        # Rounded as TensorFlow rounds them, which decides the ties between two cells.
        cells = ops.arange(m).astype(FLOAT32)
        if align_corners:
            positions = cells * (ops.constant(n - 1, FLOAT32) / max_dim(m - 1, 1))
        else:
            positions = (cells + 0.5) * (ops.constant(n, FLOAT32) / m) - 0.5
        x = take_nearest(x, axis, positions + 0.5)
    return x


def _changed_axes(form: Format, old: Shape, new: Shape) -> list[tuple[int, Dim, Dim]]:
    axes = zip(range(form.ndim)[form.space], old, new, strict=True)
    return [(axis, n, m) for axis, n, m in axes if n != m]


def _fit_inside(old: Shape, box: Shape) -> Shape:
    scale = min(int(m) / int(n) for n, m in zip(old, box, strict=True))
    return tuple(max(round(int(n) * scale), 1) for n in old)
