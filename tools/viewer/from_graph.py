"""The scene of an IR graph."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto

from gradir.ir import Graph, Input, Node, Op, Tensor, Variable
from gradir.ir.text import format_attribute
from gradir.onnx import Opaque
from gradir.onnx.conventions import next_name
from gradir.onnx.importer.origins import imported_name
from gradir.ops.fence import Fence
from gradir.ops.window import Window
from gradir.passes.attribution import kernel_title
from gradir.passes.flops import node_flops
from gradir.passes.fusion.nests import Fused
from gradir.tools.viewer.from_onnx import describe_attributes
from gradir.tools.viewer.layers import describe_layer, kind_of, written_layer
from gradir.tools.viewer.scene import (
    Kind,
    Operand,
    Scene,
    Vertex,
    checksum_of_op,
    count,
    describe_array,
    shorten,
    split_scope,
)


def scene_of_graph(
    graph: Graph,
    sizes: Mapping[str, int] | None,
    extras: Mapping[Node, Mapping[str, Any]] | None = None,
) -> Scene:
    """FLOPs and bytes are counted at `sizes`. `extras` has further fields for some vertices."""
    scene = Scene(assumed=dict(sizes or {}))
    operands = _Reader(scene, sizes, extras or {}).read(graph, ())
    updates = {next_name(name): value for name, value in graph.updates.items()}
    scene.add_outputs([(k, operands[y]) for k, y in {**graph.outputs, **updates}.items()])
    scene.attach_state()
    return scene


class _Reader:
    def __init__(
        self,
        scene: Scene,
        sizes: Mapping[str, int] | None,
        extras: Mapping[Node, Mapping[str, Any]],
    ) -> None:
        self.scene, self.sizes, self.extras = scene, sizes, extras
        self._facts: dict[Hashable, dict[str, Any]] = {}
        self._body_scopes: set[tuple[str, ...]] = set()

    def read(self, graph: Graph, within: tuple[str, ...]) -> dict[Tensor, Operand]:
        found: dict[Tensor, Operand] = {}
        for node in graph.nodes:
            origin = node.origin
            scope = _nest(within, split_scope(origin.scope))
            summary = describe_layer(node, origin.call)
            vertex = Vertex(
                name=", ".join([tensor.name for tensor in node.outputs if tensor.name]),
                node_name=imported_name(origin),
                call=origin.call if kind_of(node.op) is Kind.OP else "",
                summary=summary,
                layer=written_layer(origin, summary),
                operands=(*map(found.__getitem__, node.inputs), *self._read_bodies(node.op, scope)),
                scope=scope,
                source=origin.source,
                site=origin.site,
                role=origin.role,
                region=origin.region,
                **self._shared_facts(node),
                **self.extras.get(node, {}),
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
        return self._facts.get(key) or self._facts.setdefault(key, _facts(node, self.sizes))


def _nest(within: tuple[str, ...], scope: tuple[str, ...]) -> tuple[str, ...]:
    """A body's nodes usually repeat the scope of the node that holds them."""
    outer = within[:-1]
    return within + (scope[len(outer) :] if scope[: len(outer)] == outer else scope)


def _facts(node: Node, sizes: Mapping[str, int] | None) -> dict[str, Any]:
    op, kind = node.op, kind_of(node.op)
    return {
        "kind": kind,
        "op": kernel_title(node) if kind is Kind.OP else kind.capitalize(),
        "types": tuple(str(tensor.type) for tensor in node.outputs),
        "attributes": () if isinstance(op, Input | Variable) else _attributes(op),
        "is_fence": isinstance(op, Fence),
        "flops": count(node_flops(node), sizes),
        "size": sum(count(y.size, sizes) for y in node.outputs),
        "bytes": sum(count(y.size, sizes) * y.dtype.itemsize for y in node.outputs),
        "checksum": checksum_of_op(op),
    }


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

    attributes = dict(op.attributes())
    if isinstance(window := attributes.get("window"), Window):
        del attributes["window"]
        attributes = vars(window) | attributes
    return tuple([(name, text(value)) for name, value in attributes.items()])
