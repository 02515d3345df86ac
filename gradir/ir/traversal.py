"""Walks over nodes. None of them recurses, since graphs may be very deep."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter

from gradir.ir.dims import Name
from gradir.ir.errors import GraphError
from gradir.ir.tensor import Node, Tensor


def upstream(
    roots: Iterable[Tensor],
    *,
    stop: Container[Tensor] = (),
    operands: Callable[[Node], Sequence[Tensor]] = attrgetter("inputs"),
) -> list[Node]:
    """The nodes that `roots` need, each after its operands, without going through `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterable[Tensor]]] = [(None, iter(roots))]
    while stack:
        node, remaining = stack[-1]
        for tensor in remaining:
            if tensor.node not in seen and tensor not in stop:
                seen.add(tensor.node)
                stack.append((tensor.node, iter(operands(tensor.node))))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def nested_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by those of its bodies."""
    for node in nodes:
        yield node
        for body in node.op.bodies:
            yield from nested_nodes(body.nodes)


def consumers_of(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """For each tensor that `nodes` read or produce, those of them that read it."""
    consumers: dict[Tensor, list[Node]] = {}
    for node in nodes:
        for operand in dict.fromkeys(node.inputs):
            consumers.setdefault(operand, []).append(node)
        for result in node.outputs:
            consumers.setdefault(result, [])
    return consumers


def order_nodes(
    roots: Sequence[Tensor], known: Mapping[Name, Tensor], *, is_body: bool
) -> tuple[tuple[Node, ...], dict[Name, Tensor]]:
    """Sort a graph's nodes, and find the tensor that binds each size that their attributes name.

    A binder counts as an operand, so it stays in the graph even if only its shape is used.
    """
    binders: dict[Name, Tensor] = {}

    def operands(node: Node) -> list[Tensor]:
        sizes = sorted(node.op.size_names & binders.keys(), key=str)
        return [*node.inputs, *(binders[name] for name in sizes)]

    nodes = upstream(roots)
    while True:
        reached = {name: t for node in reversed(nodes) for name, t in node.bound_sizes().items()}
        mentions = [(name, node) for node in nodes for name in node.op.size_names]
        found: dict[Name, Tensor] = {}
        for name, _ in mentions:
            if name not in binders and name not in found:
                outside = () if is_body else name.binders
                candidates = [reached.get(name), known.get(name), *outside]
                if available := [tensor for tensor in candidates if tensor is not None]:
                    found[name] = available[0]
        binders |= found
        if all(name in reached and not tensor.inputs for name, tensor in found.items()):
            break
        nodes = upstream(roots, operands=operands)
    for name, node in () if is_body else mentions:
        if name not in binders:
            raise GraphError(f"no input has an axis of size {name.text!r}", origin=node.origin)
    return tuple(nodes), binders
