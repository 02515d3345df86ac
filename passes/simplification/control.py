"""Control flow: branches that are known, and loops that run once or repeat one another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from gradir.ir import Graph, Node, Role, Tensor, derived_from, rebuild, rewrite, rewrites, transform
from gradir.ir.graph import body_graph
from gradir.ops.bodies import inline
from gradir.ops.branching import Cond
from gradir.ops.creation import scalar_value
from gradir.ops.looping import Scan


@rewrites(Cond)
def take_known_branch(tensor: Tensor) -> Tensor | None:
    condition, *captures = tensor.inputs
    if (holds := scalar_value(condition)) is None:
        return None
    return inline(tensor.op.bodies[0 if holds else 1], captures)[tensor.index]


@rewrites(Scan)
def unroll_single_step(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Scan(length=1) as op, operands):
            carry, sequences, captures = op.split(operands)
            elements = [x.reshape(x.shape[1:]) for x in sequences]
            results = inline(op.body, [*carry, *elements, *captures])
            return results[tensor.index].reshape(tensor.shape)
    return None


RULES = (take_known_branch, unroll_single_step)


@dataclass
class _Merged:
    """One scan in place of several. `sources` says which output stands for each of theirs."""

    op: Scan
    lead: Node
    sources: dict[Tensor, int]
    outputs: Sequence[Tensor] = ()


def merge_scans(graph: Graph) -> Graph:
    """Run scans with the same operands and carry as one, and stack only outputs that are read.

    The gradient of a scan repeats it to record the carry. Without a change, `graph` is returned.
    """
    holders = [node for node in graph.nodes if node.op.bodies]
    if not holders:
        return graph
    alike: dict[object, list[Node]] = defaultdict(list)
    for node in holders:
        if isinstance(op := node.op, Scan):
            alike[node.inputs, op.carried, op.scanned, op.length, op.reverse].append(node)
    read = {*graph.results, *(operand for node in graph.nodes for operand in node.inputs)}
    plans = {y.node: m for nodes in alike.values() for m in _plan(nodes, read) for y in m.sources}
    inner = {node: node.op.map_bodies(merge_scans) for node in holders if node not in plans}
    if not plans and all(op is node.op for node, op in inner.items()):
        return graph

    def merge(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if node not in plans:
            return rebuild(node, operands, inner.get(node))
        plan = plans[node]
        with derived_from(plan.lead.origin):
            plan.outputs = plan.outputs or plan.op.apply(*operands)
        return [plan.outputs[plan.sources[y]] if y in plan.sources else y for y in node.outputs]

    return transform(graph, merge)


def _plan(nodes: Sequence[Node], read: Collection[Tensor]) -> Iterator[_Merged]:
    op = nodes[0].op
    assert isinstance(op, Scan)
    inputs = list(op.body.inputs.values())
    results = [result for node in nodes for result in inline(node.op.bodies[0], inputs)]
    shared = rewrite(body_graph(inputs, results))
    inside = dict(zip([y for n in nodes for y in n.outputs], shared.outputs.values(), strict=True))
    by_carry: dict[tuple[Tensor, ...], list[Node]] = defaultdict(list)
    for node in nodes:
        by_carry[tuple(inside[y] for y in node.outputs[: op.carried])].append(node)
    for carry, members in by_carry.items():
        stacks = [y for node in members for y in node.outputs[op.carried :] if y in read]
        stacked = list(dict.fromkeys(inside[y] for y in stacks))
        if len(members) > 1 or op.carried + len(stacked) < len(members[0].outputs):
            sources = {y: y.index for node in members for y in node.outputs[: op.carried]}
            sources |= {y: op.carried + stacked.index(inside[y]) for y in stacks}
            body = body_graph(list(shared.inputs.values()), [*carry, *stacked])
            lead = min(members, key=lambda node: node.origin.role is not Role.FORWARD)
            yield _Merged(replace(op, body=body), lead, sources)
