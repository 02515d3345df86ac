"""Finds a graph's layers: the matrix products and convolutions that have a stored weight."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradir.ir import Graph, Input, Node, Tensor, Variable, upstream
from gradir.ir.effects import value_operands
from gradir.ir.naming import aliases
from gradir.ops.arithmetic import Add
from gradir.ops.convolution import Conv
from gradir.ops.elementwise import Cast, Identity
from gradir.ops.products import MatMul
from gradir.ops.quantization import stored_codes
from gradir.ops.shape import Reshape, Transpose
from gradir.ops.slicing import Slice

REARRANGING = Identity | Cast | Transpose | Reshape | Slice
"""The ops that may stand between a stored weight and its layer."""


@dataclass(frozen=True)
class Layer:
    """A product of an activation and a weight, which is operand `side` of `node`."""

    node: Node
    side: int
    stored: Tensor
    """The state that the weight is read from: its values, or its quantised codes."""

    @property
    def x(self) -> Tensor:
        return self.node.inputs[1 - self.side]

    @property
    def weight(self) -> Tensor:
        return self.node.inputs[self.side]

    @property
    def product(self) -> Tensor:
        return self.node.outputs[0]

    @property
    def is_quantized(self) -> bool:
        return not self.stored.type.is_float

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.node.op, Conv)

    @property
    def output_axis(self) -> int:
        """The axis of `weight` that has an entry for each output feature."""
        if not isinstance(op := self.node.op, MatMul):
            return 0
        return int(not op.transpose_b) if self.side else int(op.transpose_a)

    @property
    def feature_axis(self) -> int:
        """The axis of `product` that has the output features."""
        return 1 if self.is_convolution else self.product.ndim - 2 + self.side

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape in PyTorch's order: outputs, inputs, and any kernel."""
        sizes = tuple(map(int, self.weight.shape))
        return sizes[::-1] if self.output_axis else sizes

    @cached_property
    def names(self) -> list[str]:
        """The weight's names, the best first. A tied weight has those of several modules."""
        names = list(dict.fromkeys([*aliases(self.stored), str(self.stored.name)]))
        own = f".{self.node.origin.scope.rpartition('/')[2]}.weight"
        return sorted(names, key=lambda name: not f".{name}".endswith(own))

    @property
    def module(self) -> str:
        """The layer's name: that of its PyTorch module if the file tells, or else its weight's."""
        modules = (name.removesuffix(".weight") for name in self.names if name.endswith(".weight"))
        return next(modules, self.names[0])


def find_layers(graph: Graph) -> list[Layer]:
    """In the order in which they run. A weight that is applied twice gives two."""
    activations = activations_of(graph)
    layers = []
    for node in graph.nodes:
        for side in weight_sides(node):
            stored = stored_weight(node.inputs[side])
            if stored is not None and node.inputs[1 - side] in activations:
                layers.append(Layer(node, side, stored))
    return layers


def weight_sides(node: Node) -> list[int]:
    """The operands of `node` that have the type of a layer's weight."""
    if isinstance(node.op, MatMul):
        sides = [side for side in (1, 0) if node.inputs[side].ndim == 2]
    else:
        sides = [1] if isinstance(node.op, Conv) else []
    return [s for s in sides if node.inputs[s].type.is_float and node.inputs[s].type.is_static]


def has_later_product(graph: Graph, tensor: Tensor) -> bool:
    """Whether `tensor` reaches a matrix product or a convolution that has a weight."""
    reached, seen = [tensor], set[Node]()
    for x in reached:
        for node in (node for node in graph.consumers[x] if node not in seen):
            weights = (node.inputs[side] for side in weight_sides(node))
            if any(not rearrangements(w)[0].inputs or stored_codes(w) is not None for w in weights):
                return True
            seen.add(node)
            reached += node.outputs
    return False


def activations_of(graph: Graph) -> set[Tensor]:
    """The tensors that depend on an input's values."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.op, Input) or not found.isdisjoint(value_operands(node)):
            found.update(node.outputs)
    return found


def rearrangements(tensor: Tensor) -> list[Tensor]:
    """The tensors from the one that `tensor` rearranges, which comes first, to `tensor` itself."""
    chain = [tensor]
    while isinstance(chain[0].op, REARRANGING):
        chain.insert(0, chain[0].inputs[0])
    return chain


def stored_weight(weight: Tensor) -> Tensor | None:
    """The state whose values or codes `weight` is read from, if there is one."""
    source = rearrangements(weight)[0]
    is_state = isinstance(source.op, Variable) and source.type.is_float
    return source if is_state else stored_codes(weight)


def bias_addition(graph: Graph, layer: Layer, activations: set[Tensor]) -> Node | None:
    """The node that adds the layer's bias, if nothing else reads the product."""
    y = layer.product
    while y not in graph.outputs.values() and len(graph.consumers[y]) == 1:
        (reader,) = graph.consumers[y]
        if isinstance(reader.op, Add) and sum(x in activations for x in reader.inputs) == 1:
            return reader if reader.outputs[0].type == y.type else None
        if not isinstance(reader.op, Identity):
            break
        y = reader.outputs[0]
    return None


def last_layers(layers: Sequence[Layer], outputs: Iterable[Tensor]) -> list[Layer]:
    """The layers that reach one of `outputs` without going through another layer."""
    products = {layer.product: layer for layer in layers}
    outputs = list(outputs)
    between = upstream(outputs, stop=products, operands=value_operands)
    reached = {*outputs, *(x for node in between for x in value_operands(node))}
    return [layer for product, layer in products.items() if product in reached]


def heads(graph: Graph, layers: Sequence[Layer]) -> dict[str, Layer]:
    """For each output that is made from a single layer which no other follows, that layer."""
    found = {name: last_layers(layers, [y]) for name, y in graph.outputs.items()}
    single = {name: last[0] for name, last in found.items() if len(last) == 1}
    # A decoder also gives its keys and values, which later layers read.
    return {name: x for name, x in single.items() if not has_later_product(graph, x.product)}


def free_name(name: str, taken: Iterable[str]) -> str:
    """`name`, or else with the first number after it that makes it new."""
    names, candidate, number = set(taken), name, 0
    while candidate in names:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
