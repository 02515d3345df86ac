"""Fusion: groups the nodes of a lowered and scheduled graph into generated kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradir.ir import Graph, Node, Tensor, Trait, derived_from, rebuild, transform, upstream
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops.elementwise import Identity
from gradir.ops.fence import Fence
from gradir.ops.kernel import Kernel
from gradir.passes.fusion.grouping import Group, Grouping
from gradir.passes.fusion.inlining import Inlining, byte_size
from gradir.passes.fusion.nests import Fused, Nest
from gradir.passes.fusion.rules import FusionRules, Kind
from gradir.passes.lowering.bounds import indexed_size
from gradir.passes.lowering.support import has_known_shapes, is_fusible
from gradir.passes.report import note, note_fallback

_MOST_PACKED_NESTS, _MOST_PACKED_TENSORS = 32, 200


@dataclass(frozen=True)
class Barrier(Identity):
    """What is left of a fence where nodes run in order: its readers may not be moved before it."""

    traits = Identity.traits | Trait.ORDERS


def fuse(graph: Graph, rules: FusionRules) -> Graph:
    """The result must run in its own order, and must not be simplified: it has no fences."""
    graph = transform(
        graph, lambda node, operands: _prepared(node, operands, rules), keep_order=True
    )
    kinds = {node: _kind(node, rules, graph.is_body) for node in graph.nodes}
    inlining = Inlining(graph, kinds)
    fused = _Assembly(graph, inlining, Grouping(graph, kinds, inlining, rules), rules).run()
    kernels = sum(isinstance(node.op, Fused) for node in fused.nodes)
    note(f"{len(inlining.recipes)} nodes run in {kernels} generated kernels")
    return fused


def _prepared(node: Node, operands: Sequence[Tensor], rules: FusionRules) -> Sequence[Tensor]:
    if isinstance(node.op, Fence):
        return [Barrier()(operands[0])]
    if isinstance(node.op, Fused):
        return rebuild(node, operands)
    return rebuild(node, operands, node.op.map_bodies(lambda body: fuse(body, rules)))


def _kind(node: Node, rules: FusionRules, is_in_body: bool) -> Kind:
    op = node.op
    if not has_known_shapes(node):
        reason = "it is empty, or its size depends on data"
    elif is_in_body and indexed_size(node):
        reason = "within a branch or a loop, only onnxruntime can check its indices"
    elif is_fusible(node):
        return Kind.REDUCTION if Trait.REDUCES in op.traits else Kind.POINTWISE
    elif anchor := rules.anchor(node):
        return anchor
    else:
        reason = "onnxruntime runs it, as no kernel is generated for this op on these operands"
    # A product is either meant for a library, or its lowering has given the reason.
    is_explained = op.traits & (Trait.CONTRACTS | Trait.VIEW) or isinstance(op, Kernel)
    if node.inputs and not is_explained:
        note_fallback(op.kind, reason)
    return Kind.EXTERNAL


class _Assembly:
    """Builds the graph of fused ops, external nodes and the views between them."""

    def __init__(
        self, graph: Graph, inlining: Inlining, grouping: Grouping, rules: FusionRules
    ) -> None:
        self._graph, self._inlining, self._grouping, self._rules = graph, inlining, grouping, rules
        self._units = grouping.units()
        self._needed = {source for unit in self._units for source in self._sources(unit)}
        """The tensors that are read from memory."""
        for result in graph.results:
            self._needed.update(
                inlining.recipes[result].sources if self._is_view(result) else [result]
            )
        self._new: dict[Tensor, Tensor] = {}
        self._order: list[Node] = []

    def run(self) -> Graph:
        for unit in self._packed():
            if isinstance(unit, Node):
                self._rebuild(unit)
            else:
                self._fuse(unit)
        for result in self._graph.results:
            self._stored(result)
        return self._graph.replace(mapping=self._new.__getitem__, order=self._order)

    def _is_view(self, tensor: Tensor) -> bool:
        """Outside a nest, nothing else is inlined."""
        return tensor in self._inlining.recipes and tensor not in self._inlining.members

    def _sources(self, unit: Group | Node) -> Sequence[Tensor]:
        return self._grouping.sources_of(unit) if isinstance(unit, Node) else list(unit.sources)

    def _tensors(self, group: Group) -> list[Tensor]:
        return [*group.sources, *(y for y in group.members if y in self._needed)]

    def _packed(self) -> Iterator[list[Group] | Node]:
        """Small groups wait for one another, until something needs one of them."""
        waiting: list[Group] = []
        for unit in self._units:
            producers = {self._grouping.group_of.get(x) for x in self._sources(unit)}
            is_full = sum(len(self._tensors(group)) for group in waiting) > _MOST_PACKED_TENSORS
            if not producers.isdisjoint(waiting) or is_full or len(waiting) >= _MOST_PACKED_NESTS:
                yield waiting
                waiting = []
            if isinstance(unit, Node):
                yield unit
            elif unit.anchor or max(map(byte_size, self._tensors(unit))) > self._rules.packed_bytes:
                yield [unit]
            else:
                waiting.append(unit)
        if waiting:
            yield waiting

    def _stored(self, tensor: Tensor) -> Tensor:
        for view in upstream([tensor], stop=self._new):
            self._rebuild(view)
        return self._new[tensor]

    def _rebuild(self, node: Node) -> None:
        results = rebuild(node, [self._stored(x) for x in node.inputs])
        self._new.update(zip(node.outputs, results, strict=True))
        self._order.append(results[0].node)

    def _fuse(self, groups: Sequence[Group]) -> None:
        sources = list(dict.fromkeys(x for group in groups for x in group.sources))
        op = Fused(tuple(self._nest(group, sources) for group in groups))
        stored = [y for group in groups for y in group.members if y in self._needed]
        with derived_from(next(iter(groups[0].members)).origin):
            results = op.apply(*(self._new[x] for x in sources))
        for old, new in zip(stored, results, strict=True):
            self._new[old], new.name = new, old.name
        self._order.append(results[0].node)

    def _nest(self, group: Group, operands: Sequence[Tensor]) -> Nest:
        inputs = placeholders(x.type for x in group.sources)
        inner = dict(zip(group.sources, inputs, strict=True))
        for node in upstream(group.members, stop=group.sources):
            inner[node.outputs[0]] = rebuild(node, [inner[x] for x in node.inputs])[0]
        return Nest(
            body_graph(inputs, [inner[y] for y in group.members]),
            tuple(map(operands.index, group.sources)),
            group.domain,
            tuple(group.members.values()),
            tuple(index for index, y in enumerate(group.members) if y in self._needed),
            has_anchor=group.anchor is not None,
        )
