"""The geometry of a sliding window, which convolutions and pools share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradir.ir import Dim, Shape, ShapeError, ceil_divide
from gradir.ir.dims import is_negative, max_dim
from gradir.ops.slicing import Pads

PLANE_PADS: Pads = ((0, 0), (0, 0))
"""Of the batch and the channels, which come before the axes that a window slides along."""


@dataclass(frozen=True)
class Window:
    """Per spatial axis. Pads may be symbolic, and negative ones crop."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    def __post_init__(self) -> None:
        # A single tap has no gaps to widen, and equal windows should compare equal.
        rates = tuple(d if k > 1 else 1 for k, d in zip(self.kernel, self.dilations, strict=True))
        object.__setattr__(self, "dilations", rates)

    @property
    def ndim(self) -> int:
        return len(self.kernel)

    @property
    def extents(self) -> tuple[int, ...]:
        """How many input cells the window spans."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_strided(self) -> bool:
        return max(self.strides) > 1

    @property
    def is_dilated(self) -> bool:
        return self.extents != self.kernel

    def output_size(self, size: Shape) -> Shape:
        axes = zip(size, self.pads, self.extents, self.strides, strict=True)
        result = tuple((n + a + b - extent) // stride + 1 for n, (a, b), extent, stride in axes)
        if any(is_negative(n - 1) for n in result):
            raise ShapeError(
                f"a window that spans {self.extents} does not fit into {size} "
                f"with padding {self.pads}"
            )
        return result

    def taps(self, output_size: Sequence[int]) -> Iterator[tuple[Any, Any]]:
        """NumPy indices of each position in the kernel, and of the padded cells that it meets."""
        for tap in np.ndindex(*self.kernel):
            axes = zip(tap, self.dilations, self.strides, output_size, strict=True)
            cells = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes]
            yield (..., *tap), (..., *cells)


def same_pads(
    size: Shape, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Pads:
    """The padding that gives ceil(size / stride) outputs; an odd cell goes at the end."""
    pads: list[tuple[Dim, Dim]] = []
    for n, k, stride, dilation in zip(size, kernel, strides, dilations, strict=True):
        extent = (k - 1) * dilation + 1
        total = (ceil_divide(n, stride) - 1) * stride + extent - n
        if extent == 1:
            pads.append((0, 0))
        elif isinstance(total, int):
            pads.append((max(total, 0) // 2, (max(total, 0) + 1) // 2))
        else:  # a negative rest only crops unread cells, and keeps the output's size provable
            before = (total if extent >= stride else max_dim(total, 0)) // 2
            pads.append((before, total - before))
    return tuple(pads)
