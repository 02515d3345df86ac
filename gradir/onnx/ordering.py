"""Puts the nodes of a model that onnxruntime has optimised back into the original's order."""

from __future__ import annotations

from onnx import GraphProto, ModelProto


def in_original_order(optimized: bytes, original: bytes) -> bytes:
    """A node stands where its result was made, or else just before the first one that needs it."""
    before = ModelProto.FromString(original).graph.node
    places = {value: index for index, node in enumerate(before) for value in node.output if value}
    model = ModelProto.FromString(optimized)
    keyed = []
    for index, node in reversed(list(enumerate(model.graph.node))):
        place = min((places[y] for y in node.output if y in places), default=len(before))
        keyed.append(((place, index), node))
        for value in filter(None, node.input):
            places[value] = min(places.get(value, place), place)
    ordered = GraphProto(node=[node for _, node in sorted(keyed, key=lambda pair: pair[0])])
    model.graph.ClearField("node")
    model.graph.node.extend(ordered.node)
    return model.SerializeToString()
