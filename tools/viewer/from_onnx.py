"""The scene of an ONNX model as it stands, for files that cannot be imported too."""

from __future__ import annotations

import math
import zlib
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from contextlib import suppress

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from gradir.ir import Role
from gradir.onnx import conventions
from gradir.tools.viewer.scene import (
    Kind,
    Operand,
    Scene,
    Vertex,
    describe_array,
    shorten,
    split_scope,
)

_LARGEST_CONSTANT = 8
_ELEMENT_NAMES = {"float": "f32", "double": "f64"}
_ABBREVIATIONS = [("float", "f"), ("uint", "u"), ("int", "i")]


def scene_of_model(model: ModelProto) -> Scene:
    with suppress(Exception):  # shapes are a help, and onnx raises many things for a broken file
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    scene = Scene()
    reader = _Reader(scene, model.graph, ChainMap(), ())
    for output, operand in zip(model.graph.output, reader.read(), strict=True):
        scene.add_output(output.name, operand)
    return scene


class _Reader:
    """Adds one graph or subgraph to the scene."""

    def __init__(
        self,
        scene: Scene,
        graph: GraphProto,
        outer: ChainMap[str, Operand],
        within: tuple[str, ...],
    ) -> None:
        self.scene, self.graph, self.within = scene, graph, within
        self.values = outer.new_child()
        described = [*graph.value_info, *graph.output, *graph.input]
        self.types: MutableMapping[str, TypeProto] = {v.name: v.type for v in described}

    def read(self) -> list[Operand]:
        """The graph's results."""
        sparse = [tensor.values for tensor in self.graph.sparse_initializer]
        for tensor in [*self.graph.initializer, *sparse]:
            self._add_tensor(tensor.name, tensor)
        for value in self.graph.input:
            if value.name not in self.values.maps[0]:
                self._define(self._leaf(Kind.INPUT, value.name), [value.name])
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
        notes = {entry.key: entry.value for entry in node.metadata_props}
        site = notes.get(conventions.SITE_KEY, "")
        role = notes.get(conventions.ROLE_KEY, "")
        vertex = Vertex(
            kind=Kind.OP,
            op=node.op_type,
            name=", ".join(filter(None, node.output)),
            types=tuple(_type_text(self.types.get(output)) for output in node.output),
            attributes=describe_attributes(node),
            scope=self.within + split_scope(notes.get(conventions.SCOPE_KEY, _folder(node.name))),
            source=notes.get(conventions.SOURCE_KEY, node.name),
            site=int(site) if site.isdecimal() else self._fresh_site(),
            role=Role(role) if role in list(Role) else Role.FORWARD,
            region=notes.get(conventions.REGION_KEY, ""),
            bytes=sum(self._bytes(output) for output in node.output),
        )
        return self._define(vertex, list(node.output))

    def _add_bodies(self, node: NodeProto, holder: Vertex) -> Iterator[Operand]:
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                label = f"{node.name.rpartition('/')[2] or holder.op} {attribute.name}"
                yield from _Reader(self.scene, body, self.values, (*holder.scope, label)).read()

    def _add_tensor(self, name: str, tensor: TensorProto) -> Vertex:
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        is_small = math.prod(tensor.dims) <= _LARGEST_CONSTANT
        is_weight = _element_text(tensor.data_type).startswith(("f", "bf")) and bool(tensor.dims)
        vertex = self._leaf(Kind.PARAMETER if is_weight or not is_small else Kind.CONSTANT, name)
        vertex.checksum = zlib.crc32(tensor.raw_data or tensor.SerializeToString())
        if vertex.kind is Kind.CONSTANT:
            vertex.attributes = (("value", _tensor_text(tensor)),)
        return self._define(vertex, [name])

    def _leaf(self, kind: Kind, name: str) -> Vertex:
        return Vertex(
            kind=kind,
            op=kind.capitalize(),
            name=name,
            types=(_type_text(self.types.get(name)),),
            scope=self.within,
            site=self._fresh_site(),
            bytes=self._bytes(name),
        )

    def _define(self, vertex: Vertex, names: list[str]) -> Vertex:
        index = self.scene.add(vertex)
        self.values.update({name: Operand(index, result) for result, name in enumerate(names)})
        return vertex

    def _operand(self, name: str) -> Operand:
        if name not in self.values:
            vertex = self._define(self._leaf(Kind.INPUT, name), [name])
            vertex.attributes = (("problem", "nothing in the file defines this value"),)
        return self.values[name]

    def _fresh_site(self) -> int:
        return -1 - len(self.scene.vertices)  # the sites that a file records are not negative

    def _bytes(self, name: str) -> int:
        """With every named size taken as 1."""
        tensor = self.types.get(name, TypeProto()).tensor_type
        if not tensor.HasField("shape") or tensor.elem_type not in helper.get_all_tensor_dtypes():
            return 0
        self.scene.assumed |= {d.dim_param: 1 for d in tensor.shape.dim if d.dim_param}
        sizes = [dim.dim_value if dim.HasField("dim_value") else 1 for dim in tensor.shape.dim]
        return math.prod(sizes) * int(helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize)


def describe_attributes(node: NodeProto) -> tuple[tuple[str, str], ...]:
    domain = [("domain", node.domain)] if node.domain else []
    return (*domain, *[(each.name, _attribute_text(each)) for each in node.attribute])


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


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
