"""The scene of an IR graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradir.ir import Constant, Dim, Graph, Input, Node, Op, Tensor, Variable
from gradir.ir.dims import names_in, substitute
from gradir.ir.text import format_attribute
from gradir.onnx.conventions import next_name
from gradir.ops.fence import Fence
from gradir.passes.flops import node_flops
from gradir.tools.viewer.scene import (
    Kind,
    Operand,
    Scene,
    Vertex,
    checksum,
    describe_array,
    shorten,
    split_scope,
)


def scene_of_graph(graph: Graph, measured: Mapping[Node, dict[str, Any]] | None = None) -> Scene:
    dims = (dim for tensor in graph.inputs.values() for dim in tensor.shape)
    scene = Scene(assumed=dict.fromkeys(sorted(name.text for name in names_in(dims)), 1))
    updates = {next_name(name): value for name, value in graph.updates.items()}
    results = {**graph.outputs, **updates}
    operands = _add_nodes(scene, graph, (), measured or {})
    for name, tensor in results.items():
        scene.add_output(name, operands[tensor])
    return scene


def _add_nodes(
    scene: Scene,
    graph: Graph,
    within: tuple[str, ...],
    measured: Mapping[Node, dict[str, Any]],
) -> dict[Tensor, Operand]:
    found: dict[Tensor, Operand] = {}
    for node in graph.nodes:
        vertex = _vertex(node, scene.assumed)
        vertex.scope = _nest(within, vertex.scope)
        operands = [found[operand] for operand in node.inputs]
        vertex.operands = (*operands, *_add_bodies(scene, vertex, node.op.bodies))
        vertex.measured = measured.get(node)
        index = scene.add(vertex)
        for result in node.outputs:
            found[result] = Operand(index, result.index)
    return found


def _add_bodies(scene: Scene, holder: Vertex, bodies: Sequence[Graph]) -> Iterator[Operand]:
    """Each body becomes a block, whose results lead into the node that holds it."""
    for number, body in enumerate(bodies, 1):
        label = f"{holder.op} body" + (f" {number}" if len(bodies) > 1 else "")
        taken = {vertex.scope for vertex in scene.vertices}
        while (*holder.scope, label) in taken:
            label += "'"
        found = _add_nodes(scene, body, (*holder.scope, label), {})
        yield from (found[result] for result in body.outputs.values())


def _nest(within: tuple[str, ...], scope: tuple[str, ...]) -> tuple[str, ...]:
    """A body's nodes usually repeat the scope of the node that holds them."""
    outer = within[:-1]
    return within + (scope[len(outer) :] if scope[: len(outer)] == outer else scope)


def _vertex(node: Node, sizes: Mapping[str, int]) -> Vertex:
    op, origin = node.op, node.origin
    kind = _kind(op)
    return Vertex(
        kind=kind,
        op=op.kind if kind is Kind.OP else kind.capitalize(),
        name=", ".join(tensor.name for tensor in node.outputs if tensor.name),
        types=tuple([str(tensor.type) for tensor in node.outputs]),
        attributes=() if isinstance(op, Input | Variable) else _attributes(op),
        scope=split_scope(origin.scope),
        source=origin.source,
        site=origin.site,
        role=origin.role,
        region=origin.region,
        is_fence=isinstance(op, Fence),
        flops=_count(node_flops(node), sizes),
        bytes=sum(_count(t.size, sizes) * t.dtype.itemsize for t in node.outputs),
        checksum=checksum(op.value) if isinstance(op, Variable | Constant) else 0,
    )


def _kind(op: Op) -> Kind:
    match op:
        case Input():
            return Kind.INPUT
        case Variable():
            return Kind.PARAMETER if op.trainable else Kind.STATE
        case Constant():
            return Kind.CONSTANT
    return Kind.OP


def _attributes(op: Op) -> tuple[tuple[str, str], ...]:
    def text(value: Any) -> str:
        is_array = isinstance(value, np.ndarray)
        return describe_array(value) if is_array else shorten(format_attribute(value))

    return tuple([(name, text(value)) for name, value in op.attributes().items()])


def _count(amount: Dim, sizes: Mapping[str, int]) -> int:
    """Zero where the amount depends on data."""
    value = amount if isinstance(amount, int) else substitute(amount, sizes)
    return value if isinstance(value, int) else 0
