"""Convolutions in TensorFlow's conventions, on top of the channels-first trio."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import Tensor, TensorLike
from gradir.ops.convolution import Conv
from gradir.ops.window import Window, same_pads


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    strides: int | Sequence[int],
    padding: str | Sequence[Sequence[int]],
    data_format: str = "NHWC",
    dilations: int | Sequence[int] | None = None,
) -> Tensor:
    """Convolve images with HWIO filters. Fewer filter channels than input channels mean groups."""
    x, w = ops.as_operands(input, filters)
    space = slice(1, 3) if data_format == "NHWC" else slice(2, 4)

    def pair(value: int | Sequence[int]) -> tuple[int, ...]:
        return (
            (value, value)
            if isinstance(value, int)
            else tuple(value if len(value) == 2 else value[space])
        )

    kernel = tuple(map(int, w.shape[:2]))
    steps, rates = pair(strides), pair(dilations or 1)
    if padding == "SAME":
        pads = same_pads(x.shape[space], kernel, steps, rates)
    else:
        pads = (
            ((0, 0), (0, 0))
            if isinstance(padding, str)
            else tuple((a, b) for a, b in padding[space])
        )
    x = x.transpose(0, 3, 1, 2) if data_format == "NHWC" else x
    y = Conv(Window(kernel, steps, rates, pads), max(int(x.shape[1] // w.shape[2]), 1))(
        x, w.transpose(3, 2, 0, 1)
    )
    return y.transpose(0, 2, 3, 1) if data_format == "NHWC" else y


def atrous_conv2d(
    value: TensorLike, filters: TensorLike, rate: int, padding: str, *, data_format: str = "NHWC"
) -> Tensor:
    """Convolve with a filter that has `rate - 1` zeros between its taps."""
    return conv2d(value, filters, 1, padding, data_format, rate)
