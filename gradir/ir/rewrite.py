"""The rewrite driver. It carries origins and names across, so that no rule has to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from gradir.ir.op import Op
from gradir.ir.origin import derived_from
from gradir.ir.tensor import Node, Tensor
from gradir.ir.traversal import upstream

if TYPE_CHECKING:
    from gradir.ir.effects import Effect
    from gradir.ir.graph import Graph

Rewrite: TypeAlias = Callable[[Tensor], Tensor | None]
Replacer: TypeAlias = Callable[[Node, Sequence[Tensor]], Sequence[Tensor] | None]


@dataclass(frozen=True)
class Rule:
    """A rewrite, and the op classes whose results it is tried on."""

    kinds: tuple[type[Op], ...]
    apply: Rewrite


def rewrites(*kinds: type[Op]) -> Callable[[Rewrite], Rule]:
    """Make a rule of a function that returns a better tensor of the same type, or None."""
    return lambda apply: Rule(kinds, apply)


def rewrite(graph: Graph, rules: Sequence[Rule] = ()) -> Graph:
    """Merge equal nodes, and apply the first rule that fits until none does. Bodies included."""
    driver = _Driver(rules)
    for node in graph.nodes:
        driver.normalize(node)
    return graph.replace(mapping=driver.result)


def transform(
    graph: Graph, replace: Replacer, *, keep_order: bool = False, keep_state: bool = True
) -> Graph:
    """Offer each node once, with its new operands, for a pass that works from a plan.

    `replace` sees the original node, and returns its new results or None to keep its op. If it
    replaces nodes only one for one, or by an operand, `keep_order` keeps the graph's schedule.
    Without `keep_state`, state that nothing reads any more leaves the graph.
    """
    new = _replay(graph.nodes, {}, replace)
    order = dict.fromkeys(new[node.outputs[0]].node for node in graph.nodes) if keep_order else ()
    unlisted: dict[str, Sequence[Tensor]] = {} if keep_state else {"variables": []}
    return graph.replace(mapping=new.__getitem__, order=list(order) or graph.nodes, **unlisted)


def bypass(graph: Graph, kind: type[Effect]) -> Graph:
    """Take effects of this kind off the dataflow. The graph keeps those that it has collected."""
    return transform(
        graph, lambda node, new: new[:1] if isinstance(node.op, kind) else None, keep_order=True
    )


def substitute_tensors(
    results: Sequence[Tensor],
    replacements: Mapping[Tensor, Tensor],
    replace: Replacer = lambda node, operands: None,
) -> list[Tensor]:
    """`results`, computed from the replacements. Nodes that do not depend on them are shared.

    `replace` is offered each node on the way, as in `transform`.
    """
    nodes = upstream(results, stop=replacements)
    new = _replay(nodes, dict(replacements), replace)
    return [new[tensor] for tensor in results]


def rebuild(node: Node, operands: Sequence[Tensor], op: Op | None = None) -> tuple[Tensor, ...]:
    """The results of `node` on other operands, or with another op. Unchanged nodes are reused."""
    op = node.op if op is None else op
    if op is node.op and tuple(operands) == node.inputs:
        return node.outputs
    with derived_from(node.origin):
        results = op.apply(*operands)
    for old, new in zip(node.outputs, results, strict=True):
        new.name = old.name
    return results


def _replay(
    nodes: Sequence[Node], new: dict[Tensor, Tensor], replace: Replacer
) -> dict[Tensor, Tensor]:
    for node in nodes:
        operands = [new[operand] for operand in node.inputs]
        with derived_from(node.origin):
            results = replace(node, operands) or rebuild(node, operands)
        for old, result in zip(node.outputs, results, strict=True):
            new.setdefault(old, result)
            _pass_name_on(old, result)
    return new


def _pass_name_on(old: Tensor, new: Tensor) -> None:
    # Only a node made for `old` takes its name: any other may be shared with the original graph.
    if new.name is None and new.origin is old.origin and new.node.inputs:
        new.name = old.name


class _Driver:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._rules_by_kind: dict[type[Op], list[Rewrite]] = {}
        self._results: dict[Node, Sequence[Tensor]] = {}
        self._by_value: dict[tuple[Op, tuple[Tensor, ...]], Sequence[Tensor]] = {}
        self._finished_bodies: set[Graph] = set()

    def result(self, tensor: Tensor) -> Tensor:
        return self._results[tensor.node][tensor.index]

    def normalize(self, root: Node) -> None:
        """Run `_visit` on an explicit stack, as one replacement can set off a chain of others."""
        stack: list[Iterator[Node]] = [iter([root])]
        while stack:
            needed = next(stack[-1], None)
            if needed is None:
                stack.pop()
            elif needed not in self._results:
                stack.append(self._visit(needed))

    def _visit(self, node: Node) -> Iterator[Node]:
        """Find the final results of `node`. Yields each node that must be finished first."""
        for operand in node.inputs:
            yield operand.node
        op = node.op.map_bodies(self._rewrite_body)
        operands = tuple([self.result(operand) for operand in node.inputs])
        results = self._by_value.get((op, operands))
        if results is None:
            current = rebuild(node, operands, op)
            results = self._by_value[op, operands] = self._results[current[0].node] = list(current)
            for index, tensor in enumerate(current):
                if (better := self._improve(tensor)) is not None:
                    yield better.node
                    results[index] = self.result(better)
        self._results[node] = results

    def _improve(self, tensor: Tensor) -> Tensor | None:
        kind = type(tensor.op)
        if kind not in self._rules_by_kind:
            self._rules_by_kind[kind] = [r.apply for r in self._rules if issubclass(kind, r.kinds)]
        with derived_from(tensor.origin):
            for apply in self._rules_by_kind[kind]:
                better = apply(tensor)
                if better is not None and better is not tensor:
                    if better.type != tensor.type:
                        raise AssertionError(f"{apply.__name__} made {tensor.type} {better.type}")
                    _pass_name_on(tensor, better)
                    return better
        return None

    def _rewrite_body(self, body: Graph) -> Graph:
        if body not in self._finished_bodies:
            body = rewrite(body, self._rules)
            self._finished_bodies.add(body)
        return body
