"""Puts the nodes of a model that onnxruntime has optimised back into the original's order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto


def in_original_order(optimized: bytes, original: bytes) -> bytes:
    """A node stands where its result was made, or else just before the first one that needs it."""
    before = ModelProto.FromString(original).graph.node
    places = {value: index for index, node in enumerate(before) for value in node.output if value}
    model = ModelProto.FromString(optimized)
    _rename_shadowing_values(model.graph, {})
    keyed = []
    for index, node in reversed(list(enumerate(model.graph.node))):
        place = min((places[y] for y in node.output if y in places), default=len(before))
        keyed.append(((place, index), node))
        for value in filter(None, _reads(node)):
            places[value] = min(places.get(value, place), place)
    ordered = GraphProto(node=[node for _, node in sorted(keyed, key=lambda pair: pair[0])])
    model.graph.ClearField("node")
    model.graph.node.extend(ordered.node)
    return model.SerializeToString()


def _bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for body in _bodies(node):
        for inner in body.node:
            yield from _reads(inner)


def _rename_shadowing_values(graph: GraphProto, outer: Mapping[str, str]) -> None:
    """onnxruntime may make up the same name in a body and around it, and then refuses the model.

    `outer` has the new name of each value of the graphs around.
    """
    own: list[Any] = [*graph.input, *graph.initializer]
    defined = {
        *(value.name for value in own),
        *(y for node in graph.node for y in node.output if y),
    }
    names, taken = dict(outer), {*outer.values(), *defined}
    for name in sorted(defined):
        new = name
        while name in outer and new in taken:
            new += "'"
        names[name] = new
        taken.add(new)
    for value in [*own, *graph.output, *graph.value_info]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
        for body in _bodies(node):
            _rename_shadowing_values(body, names)
