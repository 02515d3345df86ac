"""The three primitives themselves, over one to three axes, against a loop over output cells."""

import numpy as np

from gradir.ops.convolution import Conv, ConvFilterGradient, ConvInputGradient
from gradir.ops.window import Window, same_pads
from tests.support.table import Row


def direct(x, w, window, groups):
    padded = np.pad(x, [(0, 0), (0, 0), *window.pads])
    axes = list(zip(window.kernel, window.strides, window.dilations, strict=True))
    size = [
        (n - (k - 1) * d - 1) // s + 1 for n, (k, s, d) in zip(padded.shape[2:], axes, strict=True)
    ]
    y = np.zeros((len(x), len(w), *size))
    for channel, *cell in np.ndindex(y.shape[1:]):
        first = channel // (len(w) // groups) * w.shape[1]
        taps = [slice(i * s, i * s + k * d, d) for i, (k, s, d) in zip(cell, axes, strict=True)]
        met = padded[:, first : first + w.shape[1], *taps]
        y[:, channel, *cell] = (met * w[channel]).reshape(len(x), -1).sum(1)
    return y


def forward(name, x, w, strides, dilations, pads=None, groups=1):
    def window(x):
        padding = pads or same_pads(x.shape[2:], w[2:], strides, dilations)
        return Window(w[2:], strides, dilations, padding)

    return Row(
        f"conv {name}",
        lambda x, w: Conv(window(x), groups)(x, w),
        x,
        w,
        reference=lambda x, w: direct(x, w, window(x), groups),
    )


STRIDED = Window((3, 2), (2, 1), (1, 2), ((0, 1), (2, 0)))

ROWS = [
    forward("1-D", ("n", 2, "w"), (3, 2, 3), (2,), (3,), ((3, 2),)),
    forward("1-D, stride beyond the kernel", ("n", 2, "w"), (3, 2, 2), (3,), (1,)),
    forward("1-D, padding beyond the kernel", ("n", 2, 5), (3, 2, 2), (1,), (1,), ((3, 4),)),
    forward("1x1, strided", ("n", 2, "h", "w"), (3, 2, 1, 1), (2, 3), (1, 1)),
    forward("depthwise", ("n", 3, "h", "w"), (6, 1, 3, 2), (1, 2), (2, 1), groups=3),
    forward("3-D", ("n", 4, 3, "h", "w"), (6, 2, 2, 3, 1), (1, 2, 1), (2, 1, 1), groups=2),
    Row("conv input gradient", ConvInputGradient(STRIDED, 2, (7, 5)), ("n", 6, 3, 5), (6, 2, 3, 2)),
    Row("conv filter gradient", ConvFilterGradient(STRIDED, 2), ("n", 4, 7, 5), ("n", 6, 3, 5)),
]
