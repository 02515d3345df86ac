"""The scene of an IR graph."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto

from gradir.ir import Constant, Dim, Graph, Input, Node, Op, Tensor, Variable
from gradir.ir.binding import size_names
from gradir.ir.dims import substitute
from gradir.ir.text import format_attribute
from gradir.onnx import Opaque
from gradir.onnx.conventions import next_name
from gradir.ops.fence import Fence
from gradir.passes.attribution import kernel_title
from gradir.passes.flops import node_flops
from gradir.passes.fusion.nests import Fused
from gradir.tools.viewer.from_onnx import describe_attributes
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
    scene = Scene(assumed=dict.fromkeys(size_names(graph.inputs), 1))
    operands = _Reader(scene, measured or {}).read(graph, ())
    updates = {next_name(name): value for name, value in graph.updates.items()}
    for name, tensor in {**graph.outputs, **updates}.items():
        scene.add_output(name, operands[tensor])
    scene.attach_state()
    return scene


class _Reader:
    def __init__(self, scene: Scene, measured: Mapping[Node, dict[str, Any]]) -> None:
        self.scene, self.measured = scene, measured
        self._facts: dict[Hashable, dict[str, Any]] = {}
        self._body_scopes: set[tuple[str, ...]] = set()

    def read(self, graph: Graph, within: tuple[str, ...]) -> dict[Tensor, Operand]:
        found: dict[Tensor, Operand] = {}
        for node in graph.nodes:
            origin = node.origin
            scope = _nest(within, split_scope(origin.scope))
            vertex = Vertex(
                name=", ".join([tensor.name for tensor in node.outputs if tensor.name]),
                operands=(*map(found.__getitem__, node.inputs), *self._read_bodies(node.op, scope)),
                scope=scope,
                source=origin.source,
                site=origin.site,
                role=origin.role,
                region=origin.region,
                measured=self.measured.get(node),
                **self._shared_facts(node),
            )
            index = self.scene.add(vertex)
            for result in node.outputs:
                found[result] = Operand(index, result.index)
        return found

    def _read_bodies(self, op: Op, scope: tuple[str, ...]) -> Iterator[Operand]:
        """Each body becomes a block, whose results lead into the node that holds it."""
        for body in op.bodies:
            scopes = ((*scope, f"{op.kind} body {number}") for number in itertools.count(1))
            within = next(each for each in scopes if each not in self._body_scopes)
            self._body_scopes.add(within)
            first = len(self.scene.vertices)
            found = self.read(body, within)
            for vertex in self.scene.vertices[first:]:
                vertex.flops = 0  # they are counted for the node that holds the body
            yield from (found[result] for result in body.outputs.values())

    def _shared_facts(self, node: Node) -> dict[str, Any]:
        """What is the same for all nodes with this op and these types, as in a network's layers."""
        key = (node.op, *[operand.type for operand in node.inputs])
        return self._facts.get(key) or self._facts.setdefault(key, _facts(node, self.scene.assumed))


def _nest(within: tuple[str, ...], scope: tuple[str, ...]) -> tuple[str, ...]:
    """A body's nodes usually repeat the scope of the node that holds them."""
    outer = within[:-1]
    return within + (scope[len(outer) :] if scope[: len(outer)] == outer else scope)


def _facts(node: Node, sizes: Mapping[str, int]) -> dict[str, Any]:
    op, kind = node.op, _kind(node.op)
    return {
        "kind": kind,
        "op": kernel_title(node) if kind is Kind.OP else kind.capitalize(),
        "types": tuple(str(tensor.type) for tensor in node.outputs),
        "attributes": () if isinstance(op, Input | Variable) else _attributes(op),
        "is_fence": isinstance(op, Fence),
        "flops": _count(node_flops(node), sizes),
        "bytes": sum(_count(t.size, sizes) * t.dtype.itemsize for t in node.outputs),
        "checksum": checksum(op.value) if isinstance(op, Variable | Constant) else 0,
    }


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
    if isinstance(op, Fused):
        return (("computes", op.describe()),)
    if isinstance(op, Opaque):
        nodes = ModelProto.FromString(op.fragment).graph.node
        own = [describe_attributes(node) for node in nodes if node.op_type == op.op_type]
        return (*(own[0] if own else ()), ("not translated", op.reason))

    def text(value: Any) -> str:
        is_array = isinstance(value, np.ndarray)
        return describe_array(value) if is_array else shorten(format_attribute(value))

    return tuple([(name, text(value)) for name, value in op.attributes().items()])


def _count(amount: Dim, sizes: Mapping[str, int]) -> int:
    """Zero where the amount depends on data."""
    value = amount if isinstance(amount, int) else substitute(amount, sizes)
    return value if isinstance(value, int) else 0
