"""A small constant matrix times each window of an image, as a convolution with one channel.

The last axis holds whatever the windows do not slide along, which includes the batch.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import Array, Dim, Tensor, ceil_divide
from gradir.ops.convolution import Conv, ConvInputGradient
from gradir.ops.slicing import BEYOND_ANY_AXIS
from gradir.ops.window import Window

POINT = Window((1,), (1,), (1,), ((0, 0),))


def slide(matrix: Array, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """From (n, 1, a, b, rest) to (n, rows of `matrix`, windows along a, along b, rest).

    The Conv has three axes also because onnxruntime would pad a 2-D one to 16 channels.
    """
    if all(window == POINT for window in windows):
        return x
    window = _joined([*windows, POINT])
    filters = ops.constant(matrix.reshape(-1, 1, *window.kernel), x.dtype)
    return _with_rest(Conv(window, 1)(_with_filled_rest(x), filters), x)


def slide_back(matrix: Array, x: Tensor, window: Window, size: Dim) -> Tensor:
    """The adjoint along one axis: from (n, rows of `matrix`, windows, rest) to (n, 1, size, rest).

    onnxruntime's ConvTranspose is fast on two axes only.
    """
    if window == POINT:
        return x
    filled, filters = _with_filled_rest(x), ops.constant(matrix[:, None, :, None], x.dtype)
    op = ConvInputGradient(_joined([window, POINT]), 1, (size, filled.shape[-1]))
    return _with_rest(op(filled, filters), x)


def _with_filled_rest(x: Tensor) -> Tensor:
    """An empty last axis as an empty first one, the only kind that onnxruntime convolves."""
    first, *middle, rest = x.shape
    # min_dim(rest, 1) would fold to 1, since the algebra takes named sizes to be positive.
    is_filled = ceil_divide(rest, BEYOND_ANY_AXIS)
    return x.reshape(first * is_filled, *middle, rest + 1 - is_filled)


def _with_rest(y: Tensor, x: Tensor) -> Tensor:
    return y.reshape(x.shape[0], *y.shape[1:-1], x.shape[-1])


def _joined(windows: Sequence[Window]) -> Window:
    columns = [(w.kernel[0], w.strides[0], w.dilations[0], w.pads[0]) for w in windows]
    return Window(*zip(*columns, strict=True))
