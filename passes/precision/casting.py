"""The precision pass: it puts casts around the nodes that compute in a half type."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from gradir import ops
from gradir.ir import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    DType,
    Graph,
    Node,
    OptionError,
    Tensor,
    Variable,
    derived_from,
    rebuild,
    require_choice,
)
from gradir.ir.arrays import freeze
from gradir.ir.errors import suggest
from gradir.ir.rewrite import substitute_tensors
from gradir.ops.elementwise import Elementwise
from gradir.passes.precision.policy import float_operands, half_nodes, scope_matches

_HALVES = {"float16": FLOAT16, "bfloat16": BFLOAT16}
PRECISIONS = ("float32", *_HALVES)


def mixed_precision(
    graph: Graph, *, precision: str = "float16", keep_float32: str | Iterable[str] = ()
) -> Graph:
    """`graph` with its products, and the activations between them, computed in a half type.

    `precision` is "float16" or "bfloat16". Inputs and outputs keep their types, and parameters are
    float32, so that small updates are not lost. `keep_float32` names scopes to leave as they are,
    as globs.
    """
    require_choice("precision", precision, tuple(_HALVES))
    half = _HALVES[precision]
    exempt = [keep_float32] if isinstance(keep_float32, str) else list(keep_float32)
    require_scopes(exempt, graph.nodes)
    chosen = half_nodes(graph, lambda node: scope_matches(node.origin.scope, exempt))
    results = set(graph.results)
    new: dict[Tensor, Tensor] = {}
    casts: dict[Tensor, Tensor] = {}

    def converted(x: Tensor, dtype: DType) -> Tensor:
        """One cast serves all readers, so that their gradients are summed before it."""
        if x.dtype == dtype:
            return x
        if x not in casts:
            with derived_from(x.origin):
                casts[x] = x.astype(dtype)
        return casts[x]

    def half_operand(node: Node, old: Tensor) -> Tensor:
        x, shape = new[old], node.outputs[0].shape
        if isinstance(node.op, Elementwise) and x.shape != shape:
            # The gradient of a broadcast is a long sum. Simplification undoes this detour.
            return ops.broadcast_to(converted(x, old.dtype), shape).astype(half)
        return converted(x, half)

    masters = _master_weights(graph, graph.parameters)
    for node in graph.nodes:
        if node.outputs[0] in masters:
            new[node.outputs[0]] = masters[node.outputs[0]]
            continue
        halved = float_operands(node) if node in chosen else []
        with derived_from(node.origin):
            operands = [
                half_operand(node, x) if x in halved else converted(new[x], x.dtype)
                for x in node.inputs
            ]
        for old, y in zip(node.outputs, rebuild(node, operands), strict=True):
            # All readers of an output go through it, or a gradient by it would miss them.
            new[old] = converted(y, old.dtype) if old in results else y

    def counterpart(old: Tensor) -> Tensor:
        return converted(new[old], masters.get(old, old).dtype)

    return graph.replace(mapping=counterpart)


def with_precision(graph: Graph, precision: str) -> Graph:
    require_choice("precision", precision, PRECISIONS)
    return mixed_precision(graph, precision=precision) if precision in _HALVES else graph


def with_master_weights(graph: Graph, names: Iterable[str]) -> Graph:
    """`graph` in which these parameters are at least float32, and are cast to the type they had."""
    if not (masters := _master_weights(graph, names)):
        return graph

    casts = {}
    for w, master in masters.items():
        with derived_from(w.origin):
            casts[w] = master.astype(w.dtype)
    roots = [*graph.results, *graph.binders.values()]
    new = dict(zip(roots, substitute_tensors(roots, casts), strict=True))
    return graph.replace(mapping=lambda x: masters.get(x, new.get(x, x)))


def _master_weights(graph: Graph, names: Iterable[str]) -> dict[Tensor, Tensor]:
    """A float32 parameter for each of these that has a half type."""
    masters = {}
    for name in names:
        w = graph.parameters[name]
        if isinstance(w.op, Variable) and w.type.is_half and name not in graph.updates:
            with derived_from(w.origin):
                masters[w] = replace(w.op, value=freeze(w.op.value.astype(FLOAT32)))()
    return masters


def require_scopes(patterns: Iterable[str], nodes: Iterable[Node]) -> None:
    scopes = list(dict.fromkeys(node.origin.scope for node in nodes))
    for pattern in patterns:
        if not any(scope_matches(scope, [pattern]) for scope in scopes):
            hint = suggest(pattern, filter(None, scopes))
            raise OptionError(f"no scope matches {pattern!r}", hint=hint)
