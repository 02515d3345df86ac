"""TensorFlow's ways of giving data formats, strides and padding, read into ours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gradir import ops
from gradir.ir import DimLike, OptionError, Shape, ShapeError, Tensor, as_shape, require_choice
from gradir.ir.options import is_count
from gradir.ops.slicing import Pads
from gradir.ops.window import Window, same_pads

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[Sequence[int]]

_CHANNELS_LAST = ("NHWC", "NWC", "NDHWC", "N...C")
_CHANNELS_FIRST = ("NCHW", "NCW", "NCDHW", "NC...")


@dataclass(frozen=True)
class Format:
    """Where the channels are in data of rank `ndim`. The batch is always first."""

    ndim: int
    channels_last: bool

    @classmethod
    def of(cls, x: Tensor, data_format: str | None, ranks: Sequence[int] | None = None) -> Format:
        if x.ndim < 2 if ranks is None else x.ndim not in ranks:
            wanted = "at least 2" if ranks is None else " or ".join(map(str, ranks))
            raise ShapeError(f"the data must have rank {wanted}, but is {x.type}")
        return cls.named(data_format, x.ndim)

    @classmethod
    def named(cls, data_format: str | None, ndim: int) -> Format:
        if data_format is not None:
            require_choice("data_format", data_format, _CHANNELS_LAST + _CHANNELS_FIRST)
        return cls(ndim, data_format not in _CHANNELS_FIRST)

    @property
    def channel_axis(self) -> int:
        return self.ndim - 1 if self.channels_last else 1

    @property
    def space(self) -> slice:
        return slice(1, self.ndim - 1) if self.channels_last else slice(2, self.ndim)

    @property
    def other_axes(self) -> list[int]:
        """All but the channel axis."""
        return [axis for axis in range(self.ndim) if axis != self.channel_axis]

    def to_channels_first(self, x: Tensor) -> Tensor:
        return ops.moveaxis(x, self.channel_axis, 1)

    def from_channels_first(self, x: Tensor) -> Tensor:
        return ops.moveaxis(x, 1, self.channel_axis)

    def per_channel(self, what: str, vector: Tensor, x: Tensor) -> Tensor:
        """`vector`, which has an element for each channel of `x`, shaped to broadcast to it."""
        channels = x.shape[self.channel_axis]
        if vector.shape != (channels,):
            raise ShapeError(
                f"{what} {vector.type} does not fit the {channels} channels of {x.type}"
            )
        return vector.reshape(channels, *[1] * (self.ndim - 1 - self.channel_axis))

    def result_shape(self, x: Tensor, output_shape: Sequence[DimLike]) -> Shape:
        """`output_shape` as dims. Its batch size is that of `x`, for which -1 may stand."""
        shape = as_shape(output_shape)
        is_open = not isinstance(x.shape[0], int)
        if len(shape) != self.ndim or not (is_open or shape[0] in (-1, x.shape[0])):
            raise ShapeError(f"the output shape {shape} must have the rank and batch of {x.type}")
        return (x.shape[0], *shape[1:])

    def per_axis(self, what: str, value: PerAxis | None) -> tuple[int, ...]:
        """From one number, one for each spatial axis, or one for every axis of the data."""
        count = self.ndim - 2
        values = np.array(1 if value is None else value, dtype=object, ndmin=1).tolist()
        if len(values) == self.ndim and values[0] == values[self.channel_axis] == 1:
            values = values[self.space]
        elif len(values) == 1:
            values *= count
        if len(values) != count or not all(is_count(n) for n in values):
            raise OptionError(
                f"{what} must be a positive integer, {count} of them, or {self.ndim} with 1 for "
                f"the batch and the channels, not {value!r}"
            )
        return tuple(map(int, values))

    def window(
        self,
        size: Shape,
        kernel: PerAxis,
        strides: PerAxis | None,
        padding: Padding,
        dilations: PerAxis | None = None,
    ) -> Window:
        """The window that slides over data of spatial `size`."""
        taps = self.per_axis("the window size", kernel)
        steps, rates = self.per_axis("strides", strides), self.per_axis("dilations", dilations)
        if isinstance(padding, str) and padding.upper() == "SAME":
            return Window(taps, steps, rates, same_pads(size, taps, steps, rates))
        return Window(taps, steps, rates, self._explicit_pads(padding))

    def _explicit_pads(self, padding: Padding) -> Pads:
        amount = 0 if isinstance(padding, str) and padding.upper() == "VALID" else padding
        table = np.array(amount, dtype=object)
        if all(is_count(n, least=0) for n in table.flat):
            if table.shape == (self.ndim, 2) and not table[[0, self.channel_axis]].any():
                table = table[self.space]
            if table.shape in [(), (self.ndim - 2, 2)]:
                return tuple(
                    (int(a), int(b)) for a, b in np.broadcast_to(table, (self.ndim - 2, 2))
                )
        raise OptionError(
            f"padding must be 'SAME', 'VALID', a number, or {self.ndim} pairs with zeros for the "
            f"batch and the channels, not {padding!r}"
        )
