"""Orders a graph's nodes for a low peak of memory.

The order follows from the dataflow and the origins alone, so scheduling twice changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradir.ir import Graph, Node, Role, Tensor, upstream
from gradir.passes.footprint import byte_sizes

_STRONG_REDUCTION = 8
"""A node whose result is this many times smaller than an operand runs as early as it can."""


def schedule(graph: Graph) -> Graph:
    """The same graph, with its nodes in an order that frees tensors early.

    Exported files list the nodes in this order, and sessions follow it.
    """
    order = NaturalOrder(graph)
    nodes = _hasten_freeing_nodes(graph, order)
    return graph.replace(order=[*order.leaves, *nodes])


class NaturalOrder:
    """The forward nodes depth first, then the gradients layer by layer, from the last one back.

    Whatever belongs to no layer's gradient, such as a recomputation, comes when it is needed. An
    update comes as soon as its gradients are complete.
    """

    def __init__(self, graph: Graph) -> None:
        self.size = byte_sizes(graph)
        self._binders = graph.binders
        kept = [*graph.inputs.values(), *graph.variables.values(), *graph.results]
        nodes = upstream(kept, operands=self.operands)
        self.leaves = [node for node in nodes if not self.operands(node)]
        self._depth: dict[Node, int] = {}
        for node in nodes:
            below = (self._depth[operand.node] for operand in self.operands(node))
            self._depth[node] = max(below, default=0) + 1

        done = set(self.leaves)
        forward = _forward_nodes(nodes)
        self.forward = self._expand(self._forward_goals(nodes, forward), done)
        done.update(self.forward)
        rest = [node for node in nodes if node not in done]
        self.backward = self._expand(self._backward_goals(rest, graph.results), done)

    def operands(self, node: Node) -> Sequence[Tensor]:
        """What must exist before `node` runs: its operands, and the binders of its sizes."""
        if names := node.op.size_names & self._binders.keys():
            binders = [self._binders[name] for name in sorted(names, key=str)]
            return [*node.inputs, *(binder for binder in binders if binder.node is not node)]
        return node.inputs

    def _expand(self, goals: Iterable[Node], done: set[Node]) -> list[Node]:
        """Each goal after what it needs. Short side branches wait for the long chain they join."""

        def deepest_first(node: Node) -> list[Tensor]:
            needed = [operand for operand in self.operands(node) if operand.node not in done]
            return sorted(needed, key=lambda operand: -self._depth[operand.node])

        roots = [goal.outputs[0] for goal in goals if goal not in done]
        return upstream(roots, operands=deepest_first)

    def _forward_goals(self, nodes: Sequence[Node], forward: set[Node]) -> list[Node]:
        read = {operand.node for node in forward for operand in node.inputs}
        goals = [n for n in nodes if n in forward and (n not in read or self._reduces(n))]
        return sorted(goals, key=self._depth.__getitem__)

    def _reduces(self, node: Node) -> bool:
        largest = max((self.size(operand) for operand in node.inputs if operand.inputs), default=0)
        return sum(map(self.size, node.outputs)) * _STRONG_REDUCTION <= largest

    def _backward_goals(self, nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
        ranks = {
            node.origin.site: len(self.forward) - position
            for position, node in enumerate(self.forward)
        }
        final = {result.node for result in results}
        due: dict[Node, int] = {}
        goals: dict[Node, tuple[int, int]] = {}
        for node in nodes:
            rank = ranks.get(node.origin.site, 0) if node.origin.role is Role.GRADIENT else 0
            due[node] = max([rank, *(due.get(operand.node, 0) for operand in node.inputs)])
            if rank or node in final:
                goals[node] = (due[node], rank or due[node])
        return sorted(goals, key=goals.__getitem__)


def _forward_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Roles alone would not do: a loss may itself contain gradients."""
    saved = [
        operand
        for node in nodes
        if node.origin.role is Role.GRADIENT
        for operand in node.inputs
        if operand.origin.role is Role.FORWARD
    ]
    forward = set(upstream(saved))
    for node in nodes:
        if node.origin.role is Role.FORWARD and all(
            operand.node in forward or not operand.inputs for operand in node.inputs
        ):
            forward.add(node)
    return forward


def _hasten_freeing_nodes(graph: Graph, order: NaturalOrder) -> list[Node]:
    """Keep to `order`, but run at once each node that can run and frees as much as it takes."""
    nodes = [*order.forward, *order.backward]
    readers: dict[Tensor, dict[Node, None]] = {y: {} for node in nodes for y in node.outputs}
    missing = dict.fromkeys(nodes, 0)
    for node in nodes:
        for operand in dict.fromkeys(order.operands(node)):
            if operand in readers:
                readers[operand][node] = None
                missing[node] += 1
    freeable = readers.keys() - set(graph.results)

    def pays(node: Node) -> bool:
        dying = {x for x in node.inputs if x in freeable and len(readers[x]) == 1}
        return bool(dying) and sum(map(order.size, dying)) >= sum(map(order.size, node.outputs))

    done: dict[Node, None] = {}
    for planned in nodes:
        stack = [planned]
        while stack:
            node = stack.pop()
            if node in done or missing[node] or not (node is planned or pays(node)):
                continue
            done[node] = None
            for operand in dict.fromkeys(order.operands(node)):
                if operand in readers:
                    del readers[operand][node]
                    stack += readers[operand] if len(readers[operand]) == 1 else ()
            for reader in (reader for result in node.outputs for reader in readers[result]):
                missing[reader] -= 1
                stack.append(reader)
    return list(done)
