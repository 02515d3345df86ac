"""Finds the layers in the bodies of branches and loops, whose weights lie outside of them."""

from __future__ import annotations

from collections.abc import Iterator

from gradir.finetune.layers import Layer, has_later_product, weight_sides
from gradir.ir import Graph, Tensor
from gradir.ops.branching import Cond
from gradir.ops.elementwise import Cast, Identity
from gradir.ops.shape import Transpose


class EnclosedLayer(Layer):
    """`node` lies in a body. It stands for all the layers that read the weight, in any body."""


class EnclosedHead(EnclosedLayer):
    """The last layer of a branch."""


def enclosed_layers(graph: Graph) -> list[Layer]:
    found = (enclosed_layer(graph, state, state) for state in graph.variables.values())
    return [layer for layer in found if layer]


def enclosed_layer(graph: Graph, operand: Tensor, stored: Tensor) -> Layer | None:
    """The layer whose weight `operand` is, if only layers in bodies read it, and all alike."""
    if not operand.type.is_float or not all(node.op.bodies for node in graph.consumers[operand]):
        return None
    layers = list(_readers(graph, operand, stored, in_branch=False))
    layouts = {layer and (layer.shape, is_flipped(layer)) for layer in layers}
    return layers[0] if len(layouts) == 1 else None


def is_flipped(layer: Layer) -> bool:
    """Whether the weight is stored with its inputs first."""
    flips, weight = layer.output_axis, layer.weight
    while weight.inputs:
        flips, weight = flips + isinstance(weight.op, Transpose), weight.inputs[0]
    return bool(flips % 2)


def _readers(
    graph: Graph, tensor: Tensor, stored: Tensor, *, in_branch: bool
) -> Iterator[Layer | None]:
    """None stands for a reader that is no layer."""
    if tensor in graph.outputs.values():
        yield None
    for node in graph.consumers[tensor]:
        op = node.op
        if op.bodies and not (graph.is_body and tensor.inputs):
            # Each body takes the captures last, as the node does.
            for body in op.bodies:
                pairs = zip(reversed(node.inputs), reversed([*body.inputs.values()]), strict=False)
                for inner in (inner for outer, inner in pairs if outer is tensor):
                    if inner.type != tensor.type:
                        yield None
                    yield from _readers(body, inner, stored, in_branch=isinstance(op, Cond))
        elif isinstance(op, Identity | Cast) or op == Transpose((1, 0)):
            yield from _readers(graph, node.outputs[0], stored, in_branch=in_branch)
        elif sides := [side for side in weight_sides(node) if node.inputs[side] is tensor]:
            is_last = in_branch and not has_later_product(graph, node.outputs[0])
            yield (EnclosedHead if is_last else EnclosedLayer)(node, sides[0], stored)
        else:
            yield None
