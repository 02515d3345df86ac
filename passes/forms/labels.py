"""Words for a convolution as its author thinks of it, which outlast the forms that it is given."""

from __future__ import annotations

from dataclasses import replace

from gradir.ir import Node, Origin, Role
from gradir.ops.convolution import Conv, ConvInputGradient
from gradir.ops.window import Window
from gradir.passes.forms.geometry import Geometry, format_dims


def describe_window(window: Window) -> str:
    """As in `3x3, stride 2`. Strides and rates of 1 go without saying."""
    parts = [format_dims(window.kernel) if window.ndim > 1 else f"width {window.kernel[0]}"]
    for name, steps in (("stride", window.strides), ("rate", window.dilations)):
        if max(steps) > 1:
            parts.append(f"{name} {steps[0] if len(set(steps)) == 1 else format_dims(steps)}")
    return ", ".join(parts)


def describe_convolution(node: Node) -> str:
    """As in `Conv 3x3, rate 4, 32 to 32`; "" for a node that is no forward convolution."""
    if not isinstance(node.op, Conv | ConvInputGradient) or node.origin.role is not Role.FORWARD:
        return ""
    geometry = Geometry.of(node)
    kind, before, after = "Conv", geometry.channels, geometry.filters
    if isinstance(node.op, ConvInputGradient):
        kind, before, after = "ConvTranspose", after, before
    groups = "depthwise" if geometry.groups == before else f"{geometry.groups} groups"
    parts = [describe_window(geometry.window), *[groups] * (geometry.groups > 1)]
    return f"{kind} {', '.join(parts)}, {before} to {after}"


def in_region(node: Node, region: str) -> Origin:
    """The origin for the nodes that replace `node` in a rewritten form."""
    origin = node.origin
    return replace(origin, region=region, layer=origin.layer or describe_convolution(node))
