"""The scene of an ONNX model as it stands, for files that cannot be imported too."""

from __future__ import annotations

import math
import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from gradir.ir import Role
from gradir.ir.errors import FileError
from gradir.onnx import conventions
from gradir.onnx.importer.origins import scope_of
from gradir.onnx.opaque import subgraphs
from gradir.onnx.reading import read_bytes
from gradir.tools.viewer.onnx_facts import Facts, infer_shapes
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

_LARGEST_CONSTANT = 8
_RECORDED_SITES = 2**40
"""Keeps the sites that a file records apart from those of the tensors that it is imported as."""
_ELEMENT_NAMES = {"float": "f32", "double": "f64"}
_ABBREVIATIONS = [("float", "f"), ("uint", "u"), ("int", "i")]


def scene_of_model(model: ModelProto, folder: Path, facts: Facts) -> Scene:
    """`facts` adds to what the file says of its nodes and weights."""
    if not facts.has_types or any(any(subgraphs(node)) for node in model.graph.node):
        model = infer_shapes(model, facts.given)
    scene = Scene(assumed=dict(facts.sizes or {}))
    results = _Reader(scene, folder, model.graph, ChainMap(), (), facts).read()
    scene.add_outputs([*zip([y.name for y in model.graph.output], results, strict=True)])
    scene.attach_state()
    return scene


class _Reader:
    """Adds one graph or subgraph to the scene."""

    def __init__(
        self,
        scene: Scene,
        folder: Path,
        graph: GraphProto,
        outer: ChainMap[str, Operand],
        within: tuple[str, ...],
        facts: Facts | None,
    ) -> None:
        self.scene, self.graph, self.within, self.facts = scene, graph, within, facts
        self.folder, self.values = folder, outer.new_child()
        described = [*graph.value_info, *graph.output, *graph.input]
        self.types: MutableMapping[str, TypeProto] = {v.name: v.type for v in described}

    def read(self) -> list[Operand]:
        """The graph's results."""
        sparse = [tensor.values for tensor in self.graph.sparse_initializer]
        for tensor in [*self.graph.initializer, *sparse]:
            self._add_tensor(tensor.name, tensor)
        for value in self.graph.input:
            if value.name not in self.values.maps[0]:
                self._add_leaf(value.name, kind=Kind.INPUT)
        # Results are declared first, because a careless file lists its nodes in any order.
        added = [(node, self._add_node(node)) for node in self.graph.node]
        for node, vertex in added:
            operands = [self._operand(name) for name in node.input if name]
            vertex.operands = (*operands, *self._add_bodies(node, vertex))
        return [self._operand(output.name) for output in self.graph.output]

    def _add_node(self, node: NodeProto) -> Vertex:
        if node.op_type == "Constant" and node.output and node.attribute:
            attribute = node.attribute[0]
            if attribute.type == AttributeProto.TENSOR:
                return self._add_tensor(node.output[0], attribute.t)
        fields = {
            "site": self._fresh_site(),
            "types": tuple(_type_text(self.types.get(output)) for output in node.output),
            **(self.facts.of_node(node) if self.facts else {}),
            **_recorded_origin(node),
        }
        vertex = Vertex(
            kind=Kind.OP,
            op=node.op_type,
            name=", ".join(filter(None, node.output)),
            node_name=node.name,
            attributes=describe_attributes(node),
            scope=self.within + split_scope(scope_of(node)),
            checksum=_attribute_checksum(node, self.folder),
            **fields,
        )
        return self._define(vertex, list(node.output))

    def _add_bodies(self, node: NodeProto, holder: Vertex) -> Iterator[Operand]:
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                label = f"{node.name.rpartition('/')[2] or holder.op} {attribute.name}"
                within = (*holder.scope, label)
                facts = self.facts and self.facts.of_body(node, attribute.name)
                yield from _Reader(self.scene, self.folder, body, self.values, within, facts).read()

    def _add_tensor(self, name: str, tensor: TensorProto) -> Vertex:
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        size = math.prod(tensor.dims)
        is_weight = _element_text(tensor.data_type).startswith(("f", "bf")) and bool(tensor.dims)
        kind = Kind.PARAMETER if is_weight or size > _LARGEST_CONSTANT else Kind.CONSTANT
        vertex = self._add_leaf(name, kind=kind, size=size)
        vertex.checksum = vertex.checksum or _tensor_checksum(tensor, self.folder)
        if vertex.kind is Kind.CONSTANT:
            vertex.attributes = (("value", _tensor_text(tensor)),)
        return vertex

    def _add_leaf(self, name: str, **known: Any) -> Vertex:
        is_carried = self.within and known["kind"] is Kind.INPUT  # another tensor in each step
        fields = {
            "site": self._fresh_site(),
            "types": (_type_text(self.types.get(name)),),
            **known,
            **(self.facts.of_leaf(name) if self.facts and not is_carried else {}),
        }
        vertex = Vertex(op=fields["kind"].capitalize(), name=name, scope=self.within, **fields)
        return self._define(vertex, [name])

    def _define(self, vertex: Vertex, names: list[str]) -> Vertex:
        index = self.scene.add(vertex)
        self.values.update({name: Operand(index, result) for result, name in enumerate(names)})
        return vertex

    def _operand(self, name: str) -> Operand:
        if name not in self.values:
            vertex = self._add_leaf(name, kind=Kind.INPUT)
            vertex.attributes = (("problem", "nothing in the file defines this value"),)
        return self.values[name]

    def _fresh_site(self) -> int:
        return -2 - len(self.scene.vertices)  # below any that a file or a graph has


def _recorded_origin(node: NodeProto) -> Mapping[str, Any]:
    """What gradir has written into a file of its own."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    site, role = notes.get(conventions.SITE_KEY, ""), notes.get(conventions.ROLE_KEY, "")
    if not site.isdecimal():
        return {}
    recorded = {
        "site": int(site) + _RECORDED_SITES,
        "role": Role(role) if role in list(Role) else Role.FORWARD,
        "source": notes.get(conventions.SOURCE_KEY, ""),
        "region": notes.get(conventions.REGION_KEY, ""),
        "call": notes.get(conventions.CALL_KEY, ""),
        "layer": notes.get(conventions.LAYER_KEY, ""),
    }
    return {key: value for key, value in recorded.items() if value}


def _tensor_checksum(tensor: TensorProto, folder: Path) -> int:
    try:
        return checksum(read_bytes(tensor, folder))
    except FileError:  # its data are missing or damaged
        return zlib.crc32(tensor.SerializeToString())


def _attribute_checksum(node: NodeProto, folder: Path) -> int:
    """The text of a long list or a float leaves things out. Subgraphs are compared node by node."""
    total = 0
    for attribute in node.attribute:
        if attribute.HasField("t"):
            total ^= _tensor_checksum(attribute.t, folder)
        elif not attribute.HasField("g") and not attribute.graphs:
            total ^= zlib.crc32(attribute.SerializeToString())
    return total


def describe_attributes(node: NodeProto) -> tuple[tuple[str, str], ...]:
    domain = [("domain", node.domain)] if node.domain else []
    return (*domain, *[(each.name, _attribute_text(each)) for each in node.attribute])


def _element_text(code: int) -> str:
    if code not in TensorProto.DataType.values():
        return "?"
    name: str = TensorProto.DataType.Name(code).lower()
    for long, short in _ABBREVIATIONS:
        name = _ELEMENT_NAMES.get(name, name).replace(long, short)
    return name


def _type_text(type: TypeProto | None) -> str:
    if type is None or not type.HasField("tensor_type"):
        return ((type and type.WhichOneof("value")) or "").removesuffix("_type")
    tensor = type.tensor_type
    if not tensor.HasField("shape"):
        return _element_text(tensor.elem_type)
    sizes = [
        str(dim.dim_value) if dim.HasField("dim_value") else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]
    return f"{_element_text(tensor.elem_type)}[{', '.join(sizes)}]"


def _tensor_text(tensor: TensorProto) -> str:
    count = math.prod(tensor.dims)
    if count <= _LARGEST_CONSTANT and tensor.data_location != TensorProto.EXTERNAL:
        with suppress(ValueError, TypeError, KeyError):
            return describe_array(onnx.numpy_helper.to_array(tensor))
    return f"{count:,} values"


def _attribute_text(attribute: AttributeProto) -> str:
    if attribute.type == AttributeProto.TENSOR:
        return _tensor_text(attribute.t)
    if attribute.type == AttributeProto.STRING:
        return shorten(attribute.s.decode(errors="replace"))
    if attribute.type == AttributeProto.INT:
        return str(attribute.i)
    if attribute.type == AttributeProto.FLOAT:
        return f"{attribute.f:.6g}"
    floats = [f"{value:.6g}" for value in attribute.floats]
    strings = [text.decode(errors="replace") for text in attribute.strings]
    listed = [*map(str, attribute.ints), *floats, *strings]
    if len(listed) > 2 * _LARGEST_CONSTANT:  # tree ensembles keep their weights in attributes
        return f"{len(listed):,} values"
    return shorten(f"[{', '.join(listed)}]") if listed else "..."
