"""Traces the kernels of a plan back to the nodes that they compute."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from gradir.ir import Graph, Node, Tensor, Trait, rebuild
from gradir.ir.leaves import NamedLeaf
from gradir.passes.flops import node_flops
from gradir.passes.fusion.nests import Fused, is_reduction


class Unfused(NamedTuple):
    graph: Graph
    copies: dict[Node, Node]
    """The node of `graph` for each node inside a fused kernel, and for each one outside any."""


def work_shares(node: Node) -> dict[Node, float]:
    """The nodes inside a fused kernel, or else the node itself, with shares that add up to 1."""
    if not isinstance(node.op, Fused):
        return {node: 1.0}
    nests = node.op.nests
    computed = [each for nest in nests for each in nest.body.nodes if each.inputs]
    work = {each: _work(each) for each in computed or [nest.results[0].node for nest in nests]}
    total = sum(work.values())
    return {each: part / total if total else 1 / len(work) for each, part in work.items()}


def kernel_title(node: Node) -> str:
    """A short name that like kernels share. A fused one is named after its main work."""
    if not isinstance(node.op, Fused):
        return node.op.kind
    nests = node.op.nests
    if anchors := [next(iter(nest.members)) for nest in nests if nest.has_anchor]:
        return f"fused {anchors[0].op.kind}"
    reduces = any(is_reduction(member) for nest in nests for member in nest.members)
    return "fused reduction" if reduces else "fused elementwise"


def unfuse(graph: Graph) -> Unfused:
    """`graph` with its fused kernels opened. What several of them recompute is there only once."""
    new: dict[Tensor, Tensor] = {}
    copies: dict[Node, Node] = {}
    known: dict[Hashable, tuple[Tensor, ...]] = {}

    def copy(node: Node) -> None:
        operands = tuple(new[x] for x in node.inputs)
        key = node.op, operands, node.origin, node.outputs[0].name
        if key not in known:
            known[key] = rebuild(node, operands)
        new.update(zip(node.outputs, known[key], strict=True))
        copies[node] = known[key][0].node

    for node in graph.nodes:
        if not isinstance(node.op, Fused):
            copy(node)
            continue
        for nest in node.op.nests:
            operands = [new[node.inputs[place]] for place in nest.operands]
            new.update(zip(nest.body.inputs.values(), operands, strict=True))
            for inner in nest.body.nodes:
                if not isinstance(inner.op, NamedLeaf):
                    copy(inner)
        results = [new[y] for nest in node.op.nests for y in nest.results]
        new.update(zip(node.outputs, results, strict=True))
    order = list(dict.fromkeys(copies.values()))
    return Unfused(graph.replace(mapping=new.__getitem__, order=order), copies)


def _work(node: Node) -> int:
    """Moving an element counts as much as one operation on it."""
    if Trait.VIEW in node.op.traits:
        return 0
    return max(int(node_flops(node)), int(node.outputs[0].size))
