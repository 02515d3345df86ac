"""Convolutions in TensorFlow's conventions, on top of the channels-first trio."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import DimLike, ShapeError, Tensor, TensorLike
from gradir.nn.formats import Format, Padding, PerAxis
from gradir.ops.convolution import Conv, ConvInputGradient


def conv1d(
    input: TensorLike,
    filters: TensorLike,
    stride: PerAxis,
    padding: Padding,
    data_format: str | None = "NWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """Convolve sequences with filters of shape (width, input channels / groups, outputs)."""
    x, w = ops.as_operands(input, filters)
    return _convolve(x, w, Format.of(x, data_format, [3]), stride, padding, dilations)


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    strides: PerAxis,
    padding: Padding,
    data_format: str | None = "NHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """Convolve images with HWIO filters. Fewer filter channels than input channels mean groups."""
    x, w = ops.as_operands(input, filters)
    return _convolve(x, w, Format.of(x, data_format, [4]), strides, padding, dilations)


def atrous_conv2d(
    value: TensorLike,
    filters: TensorLike,
    rate: PerAxis,
    padding: Padding,
    *,
    data_format: str = "NHWC",
) -> Tensor:
    """Convolve with a filter that has `rate - 1` zeros between its taps."""
    return conv2d(value, filters, 1, padding, data_format, rate)


def depthwise_conv2d(
    input: TensorLike,
    filter: TensorLike,
    strides: PerAxis,
    padding: Padding,
    data_format: str | None = None,
    dilations: PerAxis | None = None,
) -> Tensor:
    """Convolve each channel c apart. The filter is (H, W, C, M), and c gives c * M and the next."""
    x, w = ops.as_operands(input, filter)
    form, kernel = Format.of(x, data_format, [4]), _kernel(w)
    if w.shape[2] != x.shape[form.channel_axis]:
        raise ShapeError(
            f"the depthwise filter {w.type} does not have the channels of {x.type}",
            hint="it is (height, width, channels, multiplier)",
        )
    return conv2d(x, w.reshape(*kernel, 1, -1), strides, padding, data_format, dilations)


def conv2d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: Sequence[DimLike],
    strides: PerAxis,
    padding: Padding = "SAME",
    data_format: str | None = "NHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """The gradient of `conv2d` by an input of `output_shape`, whose batch size may be -1.

    The filter is (H, W, output channels / groups, input channels).
    """
    x, w = ops.as_operands(input, filters)
    form, kernel = Format.of(x, data_format, [4]), _kernel(w)
    shape = form.result_shape(x, output_shape)
    channels, per_group = int(shape[form.channel_axis]), int(w.shape[2])
    groups = max(channels // per_group, 1)
    if channels % per_group or w.shape[3] % groups or w.shape[3] != x.shape[form.channel_axis]:
        raise ShapeError(
            f"the filter {w.type} does not lead from {x.type} to {channels} channels",
            hint="it is (height, width, output channels / groups, input channels)",
        )
    window = form.window(shape[form.space], kernel, strides, padding, dilations)
    op = ConvInputGradient(window, groups, shape[form.space])
    return form.from_channels_first(op(form.to_channels_first(x), w.transpose(3, 2, 0, 1)))


def bias_add(value: TensorLike, bias: TensorLike, data_format: str | None = None) -> Tensor:
    """Add a number to each channel."""
    x, b = ops.as_operands(value, bias)
    form = Format.of(x, data_format) if x.ndim != 1 else Format(1, channels_last=True)
    return x + form.per_channel("the bias", b, x)


def _convolve(
    x: Tensor, w: Tensor, form: Format, strides: PerAxis, padding: Padding, rates: PerAxis | None
) -> Tensor:
    kernel = _kernel(w, x.ndim)
    channels, per_group, outputs = map(int, (x.shape[form.channel_axis], *w.shape[-2:]))
    if channels % per_group or outputs % max(channels // per_group, 1):
        raise ShapeError(
            f"cannot convolve the {channels} channels of {x.type} with the filter {w.type}",
            hint="a filter is (the window's axes, input channels / groups, output channels)",
        )
    window = form.window(x.shape[form.space], kernel, strides, padding, rates)
    filters = w.transpose(w.ndim - 1, w.ndim - 2, *range(len(kernel)))
    y = Conv(window, channels // per_group)(form.to_channels_first(x), filters)
    return form.from_channels_first(y)


def _kernel(filters: Tensor, ndim: int = 4) -> tuple[int, ...]:
    if filters.ndim != ndim or 0 in filters.shape:
        raise ShapeError(f"a filter must have {ndim} axes and not be empty, but is {filters.type}")
    return tuple(map(int, filters.shape[:-2]))
