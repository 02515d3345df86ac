"""Replaces tensors of a graph by others, which may be computed from the old ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradir.ir import (
    Assign,
    Check,
    Graph,
    GraphError,
    Input,
    Node,
    ShapeError,
    Tensor,
    TensorLike,
    Trait,
    derived_from,
    rebuild,
    upstream,
)
from gradir.ir.leaves import NamedLeaf
from gradir.ops.creation import as_tensor
from gradir.ops.elementwise import Identity
from gradir.ops.reduction import Reduction


def replace_tensors(graph: Graph, replacements: Mapping[Any, TensorLike]) -> Graph:
    """`graph`, in which everything that read an old tensor reads its replacement."""
    if not isinstance(replacements, Mapping):
        raise GraphError(
            f"replacements must be a dict, not a {type(replacements).__name__}",
            hint='write graph.replace({"hidden": new_tensor})',
        )
    place = {node: index for index, node in enumerate(graph.nodes)}
    chosen: dict[Tensor, Tensor] = {}
    for key, value in replacements.items():
        old = _find(graph, key, place)
        if old in chosen:
            raise GraphError(f"{old.describe()} is replaced twice")
        chosen[old] = _named_as(old, _detached(as_tensor(value, old.dtype), old, place))
    final = _rebuild_all(graph, chosen, place)
    # A replaced input or weight stays only if something still reads it, which the graph finds.
    inputs = [final[x] for x in graph.inputs.values() if isinstance(final[x].op, Input)]
    return graph.replace(
        mapping=final.__getitem__,
        inputs=inputs,
        variables=[],
        updates={
            state: final[value]
            for name, value in graph.updates.items()
            if (state := graph.variables[name]) not in chosen
            and not _rides(graph.consumers[state], value)
        },
        checks=[(c, final[x]) for c, x in graph.checks if not _rides(graph.consumers[x], x)],
        binders={name: final[x] for name, x in graph.binders.items() if x not in chosen},
    )


def _rides(readers: Sequence[Node], value: Tensor) -> bool:
    """Whether an effect on the dataflow has `value`. It lasts only as long as its carrier does."""
    return any(isinstance(node.op, Assign | Check) and node.inputs[-1] is value for node in readers)


def _find(graph: Graph, key: object, place: Mapping[Node, int]) -> Tensor:
    if isinstance(key, str):
        return graph.tensor(key)
    if not isinstance(key, Tensor):
        raise GraphError(f"only a tensor or its name can be replaced, not {key!r:.60}")
    if key.node not in place:
        raise GraphError(
            f"{key.describe()} is not in this graph",
            hint="a graph that was changed has new tensors; find them with graph.tensor(name)",
        )
    return key


def _named_as(old: Tensor, new: Tensor) -> Tensor:
    if not old.name or isinstance(old.op, NamedLeaf):
        return new
    return Identity()(new).named(old.name)


def _detached(new: Tensor, old: Tensor, place: Mapping[Node, int]) -> Tensor:
    """`new`, on copies of the graph's nodes that follow `old`, so that they go on reading `old`."""

    def operands(node: Node) -> Sequence[Tensor]:
        return node.inputs if place.get(node, len(place)) > place[old.node] else ()

    copies = {old: old}
    for node in upstream([new], stop=copies, operands=operands):
        if not copies.keys().isdisjoint(node.inputs):
            with derived_from(node.origin):
                results = node.op.apply(*(copies.get(x, x) for x in node.inputs))
            for y, copy in zip(node.outputs, results, strict=True):
                copy.name, copies[y] = None if node in place else y.name, copy
    return copies.get(new, new)


def _rebuild_all(
    graph: Graph, chosen: Mapping[Tensor, Tensor], place: Mapping[Node, int]
) -> dict[Tensor, Tensor]:
    """What stands for each tensor of the graph.

    The graph's nodes read the replacements. The nodes of a replacement read the old tensors, as
    those are computed once everything before them has been replaced.
    """

    def with_replacements(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*tensors, *(chosen[x] for x in tensors if x in chosen)]

    def operands(node: Node) -> Sequence[Tensor]:
        return with_replacements(node.inputs) if node in place else node.inputs

    tensors = [y for node in graph.nodes for y in node.outputs]
    built: dict[Tensor, Tensor] = {}
    for node in upstream(with_replacements(tensors), operands=operands):
        reads = [chosen.get(x, x) for x in node.inputs] if node in place else node.inputs
        if not all(x in built for x in reads):
            raise GraphError(
                "the replacements depend on one another in a cycle", hint="make them one at a time"
            )
        new = [built[x] for x in reads]
        results = rebuild(node, new)
        _refuse_stale_sizes(node, new, results)
        built.update(zip(node.outputs, results, strict=True))
    return {y: built[chosen.get(y, y)] for y in tensors}


def _refuse_stale_sizes(node: Node, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """A slice's bounds and a mean's count were worked out for the old shape, and would be wrong."""
    if not operands or (old := node.inputs[0]).shape == (new := operands[0]).shape:
        return
    if isinstance(node.op, Reduction):
        is_stale = old.ndim != new.ndim or any(old.shape[a] != new.shape[a] for a in node.op.axes)
    else:
        is_stale = Trait.MOVES_DATA in node.op.traits and results[0].type == node.outputs[0].type
    if is_stale:
        raise ShapeError(
            f"this {node.op.kind} was built for {old.type}, and cannot take {new.type}",
            hint="keep the shape, or replace a later tensor; for other named sizes, call the graph",
            origin=node.origin,
        )
