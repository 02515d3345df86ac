"""Small changes to a foreign model's message, which leave the rest of it as it is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from gradir.ir import TensorType
from gradir.onnx.importer.structure import needed_in_order, reads
from gradir.onnx.opaque import subgraphs
from gradir.onnx.writer import value_info


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph`, and its subgraphs at any depth."""
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from graphs_in(body)


def defined_names(graph: GraphProto) -> set[str]:
    """The values that `graph` itself defines."""
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {name for node in graph.node for name in node.output if name}


def all_names(graph: GraphProto) -> set[str]:
    return {name for each in graphs_in(graph) for name in defined_names(each)}


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    entries = (entry for entry in node.attribute if entry.name == name)
    return next(map(helper.get_attribute_value, entries), default)


def set_attributes(node: NodeProto, **values: Any) -> None:
    """Set each attribute, or remove it if its value is None."""
    remove_where(node.attribute, [entry.name in values for entry in node.attribute])
    given = {name: value for name, value in values.items() if value is not None}
    node.attribute.extend(helper.make_attribute(name, value) for name, value in given.items())


def remove_where(items: MutableSequence[Any], unwanted: Sequence[bool]) -> None:
    for index in reversed(range(len(items))):
        if unwanted[index]:
            del items[index]


def redirect(node: NodeProto, names: Mapping[str, str]) -> None:
    """Make `node` and its subgraphs read other values."""
    node.input[:] = [names.get(name, name) for name in node.input]
    for body in subgraphs(node):
        own = defined_names(body)
        outer = {old: new for old, new in names.items() if old not in own}
        for inner in body.node:
            redirect(inner, outer)
        for output in body.output:
            output.name = outer.get(output.name, output.name)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Give values other names, where they are defined and read."""
    for node in graph.node:
        redirect(node, names)
        node.output[:] = [names.get(name, name) for name in node.output]
    for values in (graph.input, graph.output, graph.initializer, graph.value_info):
        for value in values:
            value.name = names.get(value.name, value.name)


def store(graph: GraphProto, tensor: TensorProto) -> None:
    """Make `tensor` the value of its name, in the initializer or the node that defines it."""
    for old in graph.initializer:
        if old.name == tensor.name:
            _take_data(old, tensor)
            return
    for index, node in enumerate(graph.node):
        if tensor.name in node.output:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                _take_data(node.attribute[0].t, tensor)
                return
            del graph.node[index]
            break
    graph.initializer.append(tensor)


def _take_data(old: TensorProto, new: TensorProto) -> None:
    kept = TensorProto(name=old.name, metadata_props=old.metadata_props)
    if old.doc_string:
        kept.doc_string = old.doc_string
    old.CopyFrom(new)
    old.MergeFrom(kept)


def declare(info: ValueInfoProto, type: TensorType) -> None:
    info.type.CopyFrom(value_info(info.name, type).type)


def declare_changes(
    infos: Iterable[ValueInfoProto], old: Mapping[str, TensorType], new: Mapping[str, TensorType]
) -> None:
    """Update the sizes that differ. The others keep the names that the file gave them."""
    for info in infos:
        before, after = old.get(info.name), new.get(info.name)
        if after is None or before == after:
            continue
        dims = info.type.tensor_type.shape.dim
        if before is None or (before.dtype, before.ndim, len(dims)) != (
            after.dtype,
            *[after.ndim] * 2,
        ):
            declare(info, after)
            continue
        for dim, was, now in zip(dims, before.shape, after.shape, strict=True):
            if was != now and isinstance(now, int):
                dim.dim_value = now
            elif was != now:
                dim.dim_param = str(now)


def values_in_use(graph: GraphProto) -> set[str]:
    """The values that the outputs need, and the other results of the nodes that give them."""
    outputs = [output.name for output in graph.output]
    nodes = needed_in_order(graph.node, outputs)
    return {*outputs, *(name for node in nodes for name in [*reads(node), *node.output] if name)}


def prune(graph: GraphProto, used_before: set[str]) -> None:
    """Remove what the edits have left unused, and with it any node that was dead and read it."""
    used = values_in_use(graph)
    if not (gone := used_before - used):
        return
    remove_where(graph.node, [used.isdisjoint(node.output) for node in graph.node])
    stored = {tensor.name for tensor in graph.initializer}
    remove_where(graph.input, [x.name in gone and x.name in stored for x in graph.input])
    remove_where(graph.initializer, [tensor.name in gone for tensor in graph.initializer])
    defined = defined_names(graph)
    remove_where(graph.value_info, [info.name not in defined for info in graph.value_info])


def sort_nodes(graph: GraphProto) -> None:
    """Move each node that is read too early in front of its first reader."""
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    order: list[int] = []
    seen: set[int] = set()
    stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(range(len(nodes))))]
    while stack:
        if (needed := next((i for i in stack[-1][1] if i not in seen), None)) is not None:
            seen.add(needed)
            stack.append((needed, (producers[x] for x in reads(nodes[needed]) if x in producers)))
        elif (finished := stack.pop()[0]) is not None:
            order.append(finished)
    graph.node.extend([nodes[index] for index in order])
    del graph.node[: len(nodes)]


def list_initializers_as_inputs(model: ModelProto) -> None:
    """Files before IR version 4 must."""
    for graph in [model.graph] if model.ir_version < 4 else []:
        listed = {value.name for value in graph.input}
        for tensor in (tensor for tensor in graph.initializer if tensor.name not in listed):
            graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )


def set_metadata(model: ModelProto, entries: Mapping[str, str]) -> None:
    helper.set_model_props(model, {e.key: e.value for e in model.metadata_props} | dict(entries))
