"""The bodies of ONNX functions: the model's own, and those by which the standard defines ops."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto, defs

from gradir.ir import Tensor
from gradir.onnx.importer.node import Value
from gradir.onnx.opaque import subgraphs
from gradir.onnx.writer import value_info


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {("" if e.domain == "ai.onnx" else e.domain): e.version for e in owner.opset_import}


def standard_body(
    node: NodeProto, schema: defs.OpSchema, opset: int, inputs: Sequence[Value | None]
) -> FunctionProto | None:
    """The standard's definition of a node in terms of other ops, if it has one."""
    if versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(_nearest(versions, opset))  # type: ignore[attr-defined]
    elif versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [
            value_info("", x.type).type if isinstance(x, Tensor) else TypeProto() for x in inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            _nearest(versions, opset),
            node.SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    else:
        return None
    function = FunctionProto.FromString(body)
    return function if function.node else None


def instantiate(
    function: FunctionProto,
    call: NodeProto,
    defaults: Mapping[str, AttributeProto],
    omitted: Container[str],
) -> Sequence[NodeProto]:
    """The function's nodes, with the call's attributes filled in and its omitted inputs blank."""
    given = {entry.name: entry for entry in [*function.attribute_proto, *call.attribute]}
    attributes = {name: entry for name, entry in {**defaults, **given}.items() if entry.type}
    copy = FunctionProto(node=function.node)
    _fill(copy.node, attributes, omitted)
    return copy.node


def _fill(
    nodes: Sequence[NodeProto], attributes: Mapping[str, AttributeProto], omitted: Container[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for graph in subgraphs(node):
            _fill(graph.node, attributes, omitted)
        for index, entry in reversed(list(enumerate(node.attribute))):
            if entry.ref_attr_name in attributes:
                name = entry.name
                entry.CopyFrom(attributes[entry.ref_attr_name])
                entry.name = name
            elif entry.ref_attr_name:
                del node.attribute[index]


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
