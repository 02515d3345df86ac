"""Regions: connected nodes that can all work in one other layout.

A pass that changes layouts finds the regions, gives each the layout with the cheapest border, and
writes every node as enter, op, leave. Inside a region each `enter` cancels the `leave` before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from gradir.ir import Graph, Node, Tensor
from gradir.ops.shape import Transpose, inverse_order, pick

Frame: TypeAlias = tuple[int, ...]
"""For each axis of a tensor, which of the region's axes it is."""


@dataclass
class Region:
    tensors: dict[Tensor, Frame] = field(default_factory=dict)
    """What the nodes read and write, less the tensors that are too small to have a layout."""
    nodes: dict[Node, Frame] = field(default_factory=dict)
    """Each with the frame of its result."""

    def outsiders(self, graph: Graph, tensor: Tensor) -> list[Node]:
        """The nodes beyond the border that write or read `tensor`."""
        return [node for node in [tensor.node, *graph.consumers[tensor]] if node not in self.nodes]


class Growth(Protocol):
    """How far one region reaches."""

    def admits(self, node: Node, frame: Frame) -> bool:
        """Whether the node can work in the region's layout."""

    def covers(self, tensor: Tensor, frame: Frame) -> bool:
        """Whether the region goes on through this operand or result of a node that it admits."""


def find_regions(
    graph: Graph, seeds: Iterable[Tensor], growth_from: Callable[[Tensor], Growth]
) -> Iterator[Region]:
    """The region around each seed, whose axes it takes for its own."""
    taken: set[Tensor | Node] = set()
    for seed in seeds:
        if seed in taken:
            continue
        region = Region({seed: tuple(range(seed.ndim))})
        growth, pending = growth_from(seed), [seed]
        while pending:
            tensor = pending.pop()
            for node in [tensor.node, *graph.consumers[tensor]]:
                if node in taken or node.outputs[0].ndim != tensor.ndim:
                    continue
                frame = _result_frame(node, tensor, region.tensors[tensor])
                if not growth.admits(node, frame):
                    continue
                reached = {x: f for x, f in _frames(node, frame) if growth.covers(x, f)}
                # A tensor met in two frames, as in x + x.T, keeps a real transposition.
                if any(x in taken or region.tensors.get(x, f) != f for x, f in reached.items()):
                    continue
                pending += [x for x in reached if x not in region.tensors]
                region.tensors |= reached
                region.nodes[node] = frame
                taken.add(node)
        taken.update(region.tensors)
        yield region


def operand_frame(node: Node, frame: Frame) -> Frame:
    """The frame of the operands of a node whose result has `frame`."""
    return pick(frame, inverse_order(node.op.order)) if isinstance(node.op, Transpose) else frame


def _result_frame(node: Node, tensor: Tensor, frame: Frame) -> Frame:
    if isinstance(node.op, Transpose) and tensor.node is not node:
        return pick(frame, node.op.order)
    return frame


def _frames(node: Node, frame: Frame) -> Iterator[tuple[Tensor, Frame]]:
    yield from ((y, frame) for y in node.outputs)
    yield from ((x, operand_frame(node, frame)) for x in node.inputs if x.ndim == len(frame))
