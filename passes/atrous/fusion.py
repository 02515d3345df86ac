"""Puts dilated convolutions, and the ops between them, into space-to-batch form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from gradir import ops
from gradir.ir import Graph, Node, Shape, Tensor, derived_from, transform
from gradir.ops.blocking import Blocking, Reblock
from gradir.ops.convolution import Convolution
from gradir.ops.shape import with_rank
from gradir.passes.atrous.pixels import PixelAxes, maps_pixels, pixel_operands, resized, sums_pixels
from gradir.passes.forms.geometry import Geometry, Part, format_dims, images_of, parts_of
from gradir.passes.forms.labels import in_region
from gradir.passes.layout.regions import Frame, Region, find_regions, operand_frame
from gradir.passes.report import note


@dataclass(frozen=True)
class _Layout:
    """A blocking of the pixels of one tensor."""

    blocking: Blocking
    axes: PixelAxes
    extent: Shape
    """The batch and the size, before blocking."""

    @property
    def blocked_extent(self) -> Shape:
        return (self.extent[0] * self.blocking.phases, *self.blocking.blocked_size(self.extent[1:]))

    def enter(self, x: Tensor, *, zero_padding: bool) -> Tensor:
        """`x` in this layout. If it has just left a blocked one, it does not go through space."""
        source = Blocking.plain(len(self.axes.space))
        if isinstance(x.op, Reblock) and x.op == self._reblock(x.op.source, source):
            source, x = x.op.source, x.inputs[0]
        if source == self.blocking and (not zero_padding or source.is_exact(self.extent[1:])):
            return x
        return self._reblock(source, self.blocking)(x)

    def leave(self, x: Tensor) -> Tensor:
        return self._reblock(self.blocking, Blocking.plain(len(self.axes.space)))(x)

    def _reblock(self, source: Blocking, target: Blocking) -> Reblock:
        size, axes = self.extent[1:], self.axes
        return Reblock(source, target, size, axes.space, axes.batch, settled=True)


class _SamePixels:
    """A region of images with the batch and size of a convolution's operand or result."""

    def __init__(self, seed: Tensor) -> None:
        self.extent = (seed.shape[0], *seed.shape[2:])

    def admits(self, node: Node, frame: Frame) -> bool:
        axes = PixelAxes.of(frame)
        if isinstance(node.op, Convolution):
            geometry = Geometry.of(node)
            is_whole = (geometry.batch, *geometry.size) == self.extent
            return geometry.is_pointwise and is_whole and frame == tuple(sorted(frame))
        if sums_pixels(node, axes):
            return node.inputs[0].type.is_float and self.covers(node.inputs[0], frame)
        return maps_pixels(node, axes) and self.covers(node.outputs[0], frame)

    def covers(self, tensor: Tensor, frame: Frame) -> bool:
        return PixelAxes.of(frame).extent(tensor) == self.extent


def fuse(graph: Graph, dilated: Collection[Node]) -> Graph:
    """`graph` with the `dilated` nodes of the trio as plain ones on blocked images."""
    convolutions = {node: Geometry.of(node) for node in graph.nodes if node in dilated}
    seeds = [x for node in convolutions for x in images_of(node).values()]
    between: dict[Node, tuple[Frame, Blocking, Shape]] = {}
    results = set(graph.results)
    for region in find_regions(graph, seeds, _SamePixels):
        blocking = _cheapest_blocking(graph, region, convolutions, results)
        extent = _SamePixels(next(iter(region.tensors))).extent
        if not blocking.is_plain and set(extent) != {1}:  # a lone pixel looks like a bias
            between |= {node: (frame, blocking, extent) for node, frame in region.nodes.items()}
    labels = _label_regions(graph, convolutions, between.keys())

    def lower(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if node not in labels:
            return None
        with derived_from(in_region(node, labels[node])):
            if node in convolutions:
                return [_lower_convolution(node, operands, convolutions[node].blocking)]
            frame, blocking, extent = between[node]
            if isinstance(node.op, Convolution):
                return [_lower_convolution(node, operands, lambda part: blocking)]
            return _lower_pixelwise(node, operands, frame, blocking, extent)

    return transform(graph, lower)


def _cheapest_blocking(
    graph: Graph, region: Region, convolutions: Mapping[Node, Geometry], results: set[Tensor]
) -> Blocking:
    """The one that most tensors on the border have, or are wanted in. Plain wins a tie."""
    plain = Blocking.plain(next(iter(region.tensors)).ndim - 2)
    votes = Counter({plain: 0})
    for x in region.tensors:
        wanted = [plain] if x in results else []
        for node in region.outsiders(graph, x):
            parts = (
                [part for part, y in images_of(node).items() if y is x]
                if node in convolutions
                else []
            )
            wanted += [convolutions[node].blocking(part) for part in parts] or [plain]
        votes.update(dict.fromkeys(wanted, 1))
    return votes.most_common(1)[0][0]


def _lower_convolution(
    node: Node, operands: Sequence[Tensor], blocking_of: Callable[[Part], Blocking]
) -> Tensor:
    geometry = Geometry.of(node)
    axes = PixelAxes.of(tuple(range(node.outputs[0].ndim)))
    layouts = {
        part: _Layout(blocking_of(part), axes, (geometry.batch, *x.shape[2:]))
        for part, x in images_of(node).items()
    }
    *given, result = parts_of(node)
    known = {
        part: layouts[part].enter(x, zero_padding=True) if part in layouts else x
        for part, x in zip(given, operands, strict=True)
    }
    blocked = geometry.blocked(blocking_of).apply(result, known)
    return layouts[result].leave(blocked) if result in layouts else blocked


def _lower_pixelwise(
    node: Node, operands: Sequence[Tensor], frame: Frame, blocking: Blocking, extent: Shape
) -> Sequence[Tensor]:
    axes = PixelAxes.of(operand_frame(node, frame))
    layout, is_sum = _Layout(blocking, axes, extent), sums_pixels(node, axes)
    blocked = list(operands)
    for index in [0] if is_sum else pixel_operands(node, axes):
        x = with_rank(operands[index], len(frame))
        whole = ops.broadcast_to(x, axes.with_extent(x.shape, extent))
        blocked[index] = layout.enter(whole, zero_padding=is_sum)
    results = resized(node.op, axes, layout.blocked_extent).apply(*blocked)
    leave = replace(layout, axes=PixelAxes.of(frame)).leave
    return results if is_sum else [leave(y) for y in results]


def _label_regions(
    graph: Graph, convolutions: Mapping[Node, Geometry], between: Collection[Node]
) -> dict[Node, str]:
    """Name each connected group of blocked nodes, and report it."""
    blocked: nx.Graph[Node] = nx.Graph()
    blocked.add_nodes_from(n for n in graph.nodes if n in convolutions or n in between)
    blocked.add_edges_from([(x.node, n) for n in blocked for x in n.inputs if x.node in blocked])
    labels: dict[Node, str] = {}
    for number, nodes in enumerate(nx.connected_components(blocked), 1):
        members = [convolutions[node] for node in nodes if node in convolutions]
        blocks = sorted({geometry.blocking(Part.OUTPUT).block for geometry in members})
        label = f"space-to-batch {', '.join(map(format_dims, blocks))} #{number}"
        labels |= dict.fromkeys(nodes, label)
        scopes = sorted({n.origin.scope for n in nodes if n in convolutions} - {""})
        note(
            f"{label}: {len(members)} convolution op(s), fused across {len(nodes) - len(members)} "
            f"other op(s){', in ' + ', '.join(scopes) if scopes else ''}"
        )
    return labels
