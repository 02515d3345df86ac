"""Gives each region the order of axes that needs the least transposing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gradir import ops
from gradir.ir import Graph, Node, Tensor, rebuild, transform
from gradir.ops.blocking import Reblock
from gradir.ops.shape import Transpose, inverse_order, pick, with_rank
from gradir.passes.layout.axes import reordered
from gradir.passes.layout.regions import Frame, Region, find_regions, operand_frame
from gradir.passes.report import note
from gradir.passes.typical import TypicalSizes


class _AnyOrder:
    def admits(self, node: Node, frame: Frame) -> bool:
        return isinstance(node.op, Transpose) or reordered(node.op, range(len(frame))) is not None

    def covers(self, tensor: Tensor, frame: Frame) -> bool:
        return len(_long_axes(tensor, frame)) > 1


def permutable_regions(graph: Graph, seeds: Sequence[Tensor]) -> list[Region]:
    return list(find_regions(graph, seeds, lambda seed: _AnyOrder()))


def move_transposes(graph: Graph) -> Graph:
    """Leave transpositions only where regions meet ops that need another order."""
    seeds = [node.outputs[0] for node in graph.nodes if isinstance(node.op, Transpose)]
    sizes, results = TypicalSizes(graph), set(graph.results)
    plan: dict[Node, tuple[Frame, Frame]] = {}
    for region in permutable_regions(graph, seeds):
        border = [x for x in region.tensors if x in results or region.outsiders(graph, x)]
        layout, cost = _cheapest_layout(region, border, sizes)
        inner = [node.outputs[0] for node in region.nodes if isinstance(node.op, Transpose)]
        if cost < sum(map(sizes.elements, inner)) + _interleaving(region, None, sizes):
            plan |= {node: (frame, layout) for node, frame in region.nodes.items()}
    if not plan:
        return graph
    note(f"{len(plan)} nodes changed their order of axes")

    def move(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if node not in plan:
            return None
        frame, layout = plan[node]
        order = _order(operand_frame(node, frame), layout)
        results = [_transpose(with_rank(x, len(order)), order) for x in operands]
        if not isinstance(node.op, Transpose):
            results = list(rebuild(node, results, reordered(node.op, order)))
            for result in results:  # the name belongs to the tensor in its old order
                result.name = result.name if result in node.outputs else None
        return [_transpose(y, inverse_order(_order(frame, layout))) for y in results]

    return transform(graph, move)


def _cheapest_layout(
    region: Region, border: Sequence[Tensor], sizes: TypicalSizes
) -> tuple[Frame, int]:
    """The frame of one of the border's tensors, and how many elements the others then move."""
    demands: Counter[Frame] = Counter()
    for x in border:
        demands[_long_axes(x, region.tensors[x])] += sizes.elements(x)

    def cost(layout: Frame) -> int:
        moved = (n for axes, n in demands.items() if axes != tuple(a for a in layout if a in axes))
        return sum(moved) + _interleaving(region, layout, sizes)

    frames = dict.fromkeys(region.tensors[x] for x in border or region.tensors)
    return min(((frame, cost(frame)) for frame in frames), key=lambda pair: pair[1])


def _interleaving(region: Region, layout: Frame | None, sizes: TypicalSizes) -> int:
    """Blocking the innermost axis moves single elements, and costs about two transpositions.

    Without a layout, each node is taken as it stands.
    """
    return sum(
        2 * sizes.elements(node.outputs[0])
        for node, frame in region.nodes.items()
        if isinstance(node.op, Reblock) and (layout or frame)[-1] in pick(frame, node.op.axes)
    )


def _long_axes(tensor: Tensor, frame: Frame) -> Frame:
    return tuple(axis for axis, dim in zip(frame, tensor.shape, strict=True) if dim != 1)


def _order(frame: Frame, layout: Frame) -> tuple[int, ...]:
    return tuple(map(frame.index, layout))


def _transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if isinstance(x.op, Transpose):
        return ops.transpose(x.inputs[0], pick(x.op.order, order))
    return ops.transpose(x, order)
