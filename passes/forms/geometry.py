"""One description for the three ops of a convolution, so that they get matching forms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum

from gradir.ir import Dim, Node, Shape, Tensor
from gradir.ops.blocking import Blocking
from gradir.ops.convolution import Conv, ConvFilterGradient, ConvInputGradient, Convolution
from gradir.ops.window import Window
from gradir.passes.typical import TypicalSizes


class Part(Enum):
    """The three tensors of a convolution. Each op of the trio gives one from the other two."""

    INPUT = "input"
    FILTER = "filter"
    OUTPUT = "output"


_PARTS = {
    Conv: (Part.INPUT, Part.FILTER, Part.OUTPUT),
    ConvInputGradient: (Part.OUTPUT, Part.FILTER, Part.INPUT),
    ConvFilterGradient: (Part.INPUT, Part.OUTPUT, Part.FILTER),
}


def parts_of(node: Node) -> dict[Part, Tensor]:
    """The two operands, and then the result."""
    return dict(zip(_PARTS[type(node.op)], node.inputs + node.outputs, strict=True))


def images_of(node: Node) -> dict[Part, Tensor]:
    """Those of its parts that are not the filter."""
    return {part: x for part, x in parts_of(node).items() if part is not Part.FILTER}


def result_part(node: Node) -> Part:
    return _PARTS[type(node.op)][-1]


@dataclass(frozen=True)
class Geometry:
    window: Window
    groups: int
    batch: Dim
    channels: Dim
    filters: Dim
    size: Shape
    """Of the input."""

    @classmethod
    def of(cls, node: Node) -> Geometry:
        assert isinstance(node.op, Convolution)
        parts = parts_of(node)
        batch, channels, *size = parts[Part.INPUT].shape
        filters = parts[Part.FILTER].shape[0]
        return cls(node.op.window, node.op.groups, batch, channels, filters, tuple(size))

    @property
    def output_size(self) -> Shape:
        return self.window.output_size(self.size)

    def shape(self, part: Part) -> Shape:
        """In the trio's own layout."""
        if part is Part.FILTER:
            return (self.filters, self.channels // self.groups, *self.window.kernel)
        if part is Part.INPUT:
            return (self.batch, self.channels, *self.size)
        return (self.batch, self.filters, *self.output_size)

    def apply(self, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
        """The op of the trio that gives `result`."""
        kind = next(kind for kind, parts in _PARTS.items() if parts[-1] is result)
        size = (self.size,) if kind is ConvInputGradient else ()
        op: Convolution = kind(self.window, self.groups, *size)
        return op(*[known[part] for part in _PARTS[kind][:2]])

    def map_dims(self, change: Callable[[Dim], Dim]) -> Geometry:
        window = replace(
            self.window, pads=tuple((change(a), change(b)) for a, b in self.window.pads)
        )
        batch, channels, filters = map(change, (self.batch, self.channels, self.filters))
        return Geometry(
            window, self.groups, batch, channels, filters, tuple(map(change, self.size))
        )

    def at_typical_sizes(self, sizes: TypicalSizes) -> Geometry:
        """Where those are too small for the window, as for audio, the least sizes that fit it."""
        fixed = self.map_dims(sizes.of)

        def at_least(dim: Dim, least: Dim) -> int:
            return dim if isinstance(dim, int) else max(sizes.of(dim), int(least), 1)

        axes = zip(self.size, fixed.window.extents, fixed.window.pads, strict=True)
        size = tuple(at_least(n, extent - a - b) for n, extent, (a, b) in axes)
        return replace(fixed, batch=at_least(self.batch, 1), size=size)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel is made of the same input pixel alone."""
        window = self.window
        return max(window.kernel + window.strides) == 1 and set(window.pads) == {(0, 0)}

    @property
    def has_fixed_start(self) -> bool:
        """Whether the padding before each axis is known now."""
        return all(isinstance(before, int) for before, _ in self.window.pads)

    @property
    def blocking_obstacle(self) -> str | None:
        """Why this dilated convolution has no space-to-batch form, or None."""
        if self.window.is_strided:
            return "it is both strided and dilated"
        return None if self.has_fixed_start else "its padding is known only at run time"

    def blocking(self, part: Part) -> Blocking:
        """The input is shifted so that each output cell reads only cells of its own phase."""
        window, block = self.window, self.window.dilations
        if part is Part.OUTPUT:
            return Blocking.aligned(block)
        return Blocking(
            block, tuple(int(a) % d for (a, _), d in zip(window.pads, block, strict=True))
        )

    def blocked(self, blocking_of: Callable[[Part], Blocking]) -> Geometry:
        """The plain convolution that does the same between images that are blocked like this."""
        window, source = self.window, blocking_of(Part.INPUT)
        size = source.blocked_size(self.size)
        output_size = blocking_of(Part.OUTPUT).blocked_size(self.output_size)
        befores = [before // d for (before, _), d in zip(window.pads, source.block, strict=True)]
        dense = replace(window, dilations=(1,) * window.ndim)
        return replace(
            self,
            window=padded_to_fit(dense, befores, size, output_size),
            batch=self.batch * source.phases,
            size=size,
        )

    def __str__(self) -> str:
        window = self.window
        kernel, image = format_dims(window.kernel), format_dims(self.shape(Part.INPUT))
        words = [f"{kernel} convolution of {image}"]
        words += [f"stride {format_dims(window.strides)}"] * window.is_strided
        words += [f"rate {format_dims(window.dilations)}"] * window.is_dilated
        words += [f"{self.groups} groups"] * (self.groups > 1)
        return ", ".join(words)


def padded_to_fit(window: Window, befores: list[Dim], size: Shape, output_size: Shape) -> Window:
    """An unstrided window with these pads before, and those after that give `output_size`."""
    axes = zip(befores, size, output_size, window.extents, strict=True)
    return replace(window, pads=tuple((a, m + extent - 1 - n - a) for a, n, m, extent in axes))


def format_dims(dims: Shape) -> str:
    """As in 8x32x32."""
    return "x".join(str(dim) if str(dim).isalnum() else f"({dim})" for dim in dims)
