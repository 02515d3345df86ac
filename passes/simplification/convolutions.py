"""Crops the taps of a filter that only ever meet padding.

At rate 24 on a 17x17 image, a 3x3 convolution is a 1x1 one. No NaN in an image or in its gradient
is hidden: the taps that stay read every cell that the others did.
"""

from __future__ import annotations

from dataclasses import replace

from gradir.ir import Dim, Tensor, rewrites
from gradir.ops.convolution import ConvFilterGradient, ConvInputGradient, Convolution
from gradir.ops.slicing import Pad, Slice
from gradir.ops.window import PLANE_PADS, Window


@rewrites(Convolution)
def crop_idle_taps(tensor: Tensor) -> Tensor | None:
    op, (a, b) = tensor.op, tensor.inputs
    assert isinstance(op, Convolution)
    window, size = op.window, (tensor if isinstance(op, ConvInputGradient) else a).shape[2:]
    idle = tuple(_idle_taps(window, axis, n) for axis, n in enumerate(size))
    if set(idle) == {(0, 0)}:
        return None
    kernel = tuple(k - sum(pair) for k, pair in zip(window.kernel, idle, strict=True))
    pads = tuple(
        (before - first * rate, after - last * rate)
        for (before, after), (first, last), rate in zip(
            window.pads, idle, window.dilations, strict=True
        )
    )
    cropped = replace(op, window=replace(window, kernel=kernel, pads=pads))
    if isinstance(op, ConvFilterGradient):
        return Pad(PLANE_PADS + idle)(cropped(a, b))
    starts = (0, 0, *(first for first, _ in idle))
    return cropped(a, Slice(starts, b.shape[:2] + kernel, (1,) * b.ndim)(b))


def _idle_taps(window: Window, axis: int, size: Dim) -> tuple[int, int]:
    """How many taps at each end of an axis meet no cell. If none meets one, all stay."""
    before, after = window.pads[axis]
    if not (isinstance(size, int) and isinstance(before, int) and isinstance(after, int)):
        return 0, 0
    kernel, stride, rate = window.kernel[axis], window.strides[axis], window.dilations[axis]
    last_corner = size + after - window.extents[axis]
    busy = []
    for tap in range(kernel):
        cells = range(tap * rate - before, tap * rate + last_corner + 1, stride)
        first_inside = max(cells.start, cells.start % stride)
        if first_inside in cells and first_inside < size:
            busy.append(tap)
    return (busy[0], kernel - 1 - busy[-1]) if busy else (0, 0)


RULES = (crop_idle_taps,)
