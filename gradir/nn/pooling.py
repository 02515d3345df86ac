"""Pooling and unpooling in TensorFlow's conventions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gradir import ops
from gradir.ir import INT64, DimLike, OptionError, ShapeError, Tensor, TensorLike, product
from gradir.nn.formats import Format, Padding, PerAxis
from gradir.ops import pooling
from gradir.ops.gather import ScatterAdd, as_indices
from gradir.ops.shape import Transpose
from gradir.ops.window import Window


class MaxPoolWithArgmax(NamedTuple):
    output: Tensor
    argmax: Tensor


def max_pool(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = None,
) -> Tensor:
    """The greatest cell of each window, over one to three axes. Padding never wins.

    Among equals, the gradient goes to the first in row-major order.
    """
    form, x, window = _prepare(input, ksize, strides, padding, data_format)
    return form.from_channels_first(pooling.max_pool(x, window))


def avg_pool(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = None,
) -> Tensor:
    """The mean of each window, over one to three axes. Padding does not count."""
    form, x, window = _prepare(input, ksize, strides, padding, data_format)
    return form.from_channels_first(pooling.average_pool(x, window))


def max_pool_with_argmax(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None = "NHWC",
    output_dtype: DTypeLike = "int64",
    include_batch_in_index: bool = False,
) -> MaxPoolWithArgmax:
    """`max_pool`, and where each maximum lies: (y * W + x) * C + c, in both data formats.

    `include_batch_in_index` adds n * H * W * C.
    """
    if np.dtype(output_dtype) not in (INT64, np.int32):
        raise OptionError(f"output_dtype must be int64 or int32, not {output_dtype!r}")
    form, x, window = _prepare(input, ksize, strides, padding, data_format)
    convert = pooling.ChannelsLastIndex(x.shape[2:], bool(include_batch_in_index))
    argmax = convert(pooling.argmax_pool(x, window)).astype(output_dtype)
    return MaxPoolWithArgmax(*map(form.from_channels_first, (pooling.max_pool(x, window), argmax)))


def max_unpool(
    input: TensorLike,
    argmax: TensorLike,
    output_shape: Sequence[DimLike],
    *,
    data_format: str | None = "NHWC",
    include_batch_in_index: bool = False,
) -> Tensor:
    """Zeros of `output_shape`, with each value added where `max_pool_with_argmax` points."""
    x, indices = ops.as_tensor(input), as_indices(argmax)
    form = Format.of(x, data_format, [3, 4, 5])
    shape = form.result_shape(x, output_shape)
    channels = x.shape[form.channel_axis]
    if indices.shape != x.shape or shape[form.channel_axis] != channels:
        raise ShapeError(f"cannot unpool {x.type} by the indices {indices.type} into {shape}")
    # Indices that come straight from a pool stay in its terms, in which passes recognise them.
    made = _as_pooled(indices, form)
    if made.op == pooling.ChannelsLastIndex(shape[form.space], bool(include_batch_in_index)):
        planes = (shape[0], channels, *shape[form.space])
        y = pooling.scatter_flat(form.to_channels_first(x), made.inputs[0], planes)
        return form.from_channels_first(y)
    channels_last = (shape[0], *shape[form.space], channels)
    if include_batch_in_index:
        y = pooling.scatter_flat(x, indices, channels_last)
    else:
        rows = [t.reshape(shape[0], product(x.shape[1:])) for t in (x, indices)]
        y = ScatterAdd(1, product(shape[1:]))(*rows).reshape(channels_last)
    return ops.moveaxis(y, -1, form.channel_axis)


def _as_pooled(x: Tensor, form: Format) -> Tensor:
    """`x` with its channels first. If it was made by moving them last, that is taken back."""
    if form.channels_last and x.op == Transpose((0, *range(2, x.ndim), 1)):
        return x.inputs[0]
    return form.to_channels_first(x)


def _prepare(
    input: TensorLike,
    ksize: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    data_format: str | None,
) -> tuple[Format, Tensor, Window]:
    x = ops.as_tensor(input)
    form = Format.of(x, data_format, [3, 4, 5])
    window = form.window(x.shape[form.space], ksize, strides, padding)
    axes = zip(window.pads, window.kernel, strict=True)
    if any(isinstance(amount, int) and amount >= k for pair, k in axes for amount in pair):
        raise OptionError(f"the padding {window.pads} must be less than the window {window.kernel}")
    return form, form.to_channels_first(x), window
