"""Finds the adapters in a graph, also once it has been called, saved or loaded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gradir.finetune.enclosed import enclosed_layer
from gradir.finetune.layers import REARRANGING, Layer, activations_of, find_layers
from gradir.ir import Array, Graph, GraphError, Node, Tensor, Variable
from gradir.ops.arithmetic import Add, Mul
from gradir.ops.convolution import Conv
from gradir.ops.creation import scalar_value
from gradir.ops.elementwise import Identity
from gradir.ops.products import MatMul

DOWN, UP = ".lora_A.weight", ".lora_B.weight"
"""How the names of an adapter's two parameters end."""


@dataclass(frozen=True)
class Use:
    """A place where an adapter's result is added to `base`, the result of `layer` or its weight."""

    addition: Node
    base: Tensor
    layer: Layer


@dataclass(frozen=True, eq=False)
class Adapter:
    """It adds scale · up · down to the weight of its layers."""

    module: str
    down: Array
    up: Array
    scale: float
    uses: Sequence[Use]

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def layer(self) -> Layer:
        return self.uses[0].layer

    def update(self) -> Array:
        """What it adds, laid out as the weight is when the layer reads it."""
        flat = (self.scale * self.up.reshape(-1, self.rank)) @ self.down.reshape(self.rank, -1)
        return flat.T if self.layer.output_axis else flat.reshape(self.layer.shape)


def adapter_modules(graph: Graph) -> list[str]:
    """The names of the layers that have an adapter."""
    modules = (name.removesuffix(DOWN) for name in graph.variables if name.endswith(DOWN))
    return [module for module in modules if module + UP in graph.variables]


def find_adapters(graph: Graph) -> list[Adapter]:
    if not (modules := adapter_modules(graph)):
        return []
    layers, activations = {x.product: x for x in find_layers(graph)}, activations_of(graph)
    adapters = []
    for module in modules:
        additions = list(_additions(graph, graph.variables[module + UP]))
        uses = [_use(graph, node, update, layers, activations) for node, update, _ in additions]
        down, up = graph.state[module + DOWN], graph.state[module + UP]
        shape, scales = (len(up), *down.shape[1:]), {scale for *_, scale in additions}
        found = [use for use in uses if use and use.layer.shape == shape]
        if len(found) < len(uses) or len(scales) != 1:
            raise GraphError(
                f"the adapter of {module!r} is no longer added to its layer as add_lora left it",
                hint="use the model from before it was optimised or changed, with with_state",
            )
        adapters.append(Adapter(module, down, up, scales.pop(), found))
    return adapters


def _additions(graph: Graph, up: Tensor) -> Iterator[tuple[Node, Tensor, float]]:
    """Each node that ends a linear path from `up`, its operand on that path, and the scale."""
    pending = [(up, 1.0)]
    while pending:
        tensor, scale = pending.pop()
        for reader in graph.consumers[tensor]:
            factor = scalar_value(reader.inputs[-1]) if isinstance(reader.op, Mul) else None
            if factor is not None:
                pending.append((reader.outputs[0], scale * factor))
            elif isinstance(reader.op, REARRANGING | MatMul | Conv):
                pending.append((reader.outputs[0], scale))
            else:
                yield reader, tensor, scale


def _use(
    graph: Graph,
    addition: Node,
    update: Tensor,
    layers: Mapping[Tensor, Layer],
    activations: set[Tensor],
) -> Use | None:
    if not isinstance(addition.op, Add):
        return None
    y = base = addition.inputs[addition.inputs[0] is update]
    if isinstance(base.op, Variable):
        layer = enclosed_layer(graph, addition.outputs[0], base)
        return Use(addition, base, layer) if layer else None
    while y not in layers and isinstance(y.op, Add | Identity):
        operands = [x for x in y.inputs if x in activations]
        if len(operands) != 1:
            return None
        (y,) = operands
    return Use(addition, base, layers[y]) if y in layers else None
