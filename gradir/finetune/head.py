"""Gives a model a new last layer, for another number of classes."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Sequence

import numpy as np

from gradir.finetune.layers import (
    Layer,
    activations_of,
    bias_addition,
    find_layers,
    free_name,
    heads,
    rearrangements,
    stored_weight,
    weight_sides,
)
from gradir.finetune.resizing import resized
from gradir.ir import (
    Array,
    Constant,
    Graph,
    GraphError,
    Node,
    OptionError,
    ShapeError,
    Tensor,
    Variable,
    derived_from,
    transform,
    upstream,
)
from gradir.ir.arrays import frozen_copy
from gradir.ir.effects import value_operands
from gradir.ir.errors import suggest
from gradir.ir.graph import require_graph
from gradir.ir.options import require_count
from gradir.ops.convolution import Conv
from gradir.ops.elementwise import Identity
from gradir.ops.gather import Take
from gradir.ops.quantization import before_quantization
from gradir.ops.shape import Reshape, Transpose
from gradir.ops.slicing import Slice, replace_at

_CALL = "replace_head"


def replace_head(model: Graph, classes: int, *, output: str | None = None, seed: int = 0) -> Graph:
    """`model`, with a new last layer that has `classes` outputs.

    That layer is the matrix product or convolution from which `output` is made; a softmax, a pool
    or a resize after it stays. Its weights start as those of PyTorch's `Linear`, its bias at zero.
    """
    require_graph(model, "given a new head")
    classes, seed = require_count("classes", classes), require_count("seed", seed, least=0)
    layer = _find_head(model, output)
    if isinstance(layer.node.op, Conv) and layer.node.op.groups > 1:
        raise GraphError(f"the last layer, {layer.module!r}, is a grouped convolution")
    activations = activations_of(model)
    addition = bias_addition(model, layer, activations)
    biases = [x for x in addition.inputs if x not in activations] if addition else []
    weight = _new_weight(model, layer, classes, seed)
    bias = _new_bias(model, layer, classes, *biases)
    rounded = _rounded_after(model, layer)

    def rebuilt(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if node is layer.node:
            x = before_quantization(operands[1 - layer.side])
            y = _renewed(node, [x, weight] if layer.side else [weight, x])
            return [y if addition else _with_bias(y, bias)]
        if node is addition:
            pairs = zip(node.inputs, operands, strict=True)
            return [_renewed(node, [new if old in activations else bias for old, new in pairs])]
        try:
            if classes != layer.shape[0] and _looks_up_class(node, layer):
                raise ShapeError(f"it looks each up in a table of {layer.shape[0]} labels")
            results = resized(node, operands)
            return [_unrounded(results[0], node)] if node in rounded else results
        except ShapeError as error:
            cause = f"what follows the last layer cannot take {classes} classes: {error.cause}"
            hint = "keep the model up to that layer, with gr.Graph and model.tensor"
            raise GraphError(cause, hint=hint, origin=node.origin) from None

    return transform(model, rebuilt, keep_state=False)


def is_new_head(parameter: Tensor) -> bool:
    """Whether `replace_head` made it."""
    return parameter.origin.call == _CALL


def uniform_by_fan_in(shape: Sequence[int], name: str, seed: int) -> Array:
    """PyTorch's initial weights for a layer of `shape`, which has the outputs first."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    return np.random.default_rng([seed, zlib.crc32(name.encode())]).uniform(-bound, bound, shape)


def _looks_up_class(node: Node, layer: Layer) -> bool:
    """Whether it gives the label of the best class, as scikit-learn's classifiers do."""
    if not isinstance(node.op, Take) or node.inputs[0].size != layer.shape[0]:
        return False
    table, index = (upstream([x], stop=[layer.x]) for x in node.inputs)
    return layer.node in index and layer.node not in table


def _rounded_after(model: Graph, layer: Layer) -> set[Node]:
    """The last nodes of the quantisations after the head. Their ranges suit only the old one."""
    later = {layer.product}
    for node in model.nodes:
        if not later.isdisjoint(value_operands(node)):
            later.update(node.outputs)
    return {y.node for y in later if (x := before_quantization(y)) is not y and x in later}


def _unrounded(y: Tensor, old: Node) -> Tensor:
    with derived_from(dataclasses.replace(old.origin, call=_CALL)):
        y = Identity()(before_quantization(y))
    y.name = old.outputs[0].name
    return y


def _renewed(node: Node, operands: Sequence[Tensor]) -> Tensor:
    with derived_from(dataclasses.replace(node.origin, call=_CALL)):
        y = node.op(*operands)
    y.name = node.outputs[0].name
    return y


def _with_bias(product: Tensor, bias: Tensor) -> Tensor:
    with derived_from(product.origin):
        y = product + bias
    y.name = product.name
    return y


def _find_head(model: Graph, output: str | None) -> Layer:
    found = heads(model, find_layers(model))
    if output is not None:
        if output not in model.outputs:
            hint = suggest(output, model.outputs)
            raise OptionError(f"the model has no output named {output!r}", hint=hint)
        found = {name: layer for name, layer in found.items() if name == output}
    if not found:
        which = "none of its outputs is" if output is None else f"{output!r} is not"
        raise GraphError(
            f"the model has no head: {which} made from one matrix product or convolution",
            hint='to add one, write gr.Graph({"logits": nn.Dense(...)(model.outputs[name])})',
        )
    if len(set(found.values())) > 1:
        raise OptionError(
            f"the model has several heads, for the outputs {', '.join(map(repr, found))}",
            hint="choose one with output=",
        )
    name, layer = next(iter(found.items()))
    _refuse_later_weights(model, layer, name)
    return layer


def _refuse_later_weights(model: Graph, layer: Layer, output: str) -> None:
    """A product by a computed weight is no `Layer`, so the one before it looks like the head."""
    activations, learned = activations_of(model), {x.node for x in model.parameters.values()}
    for node in upstream([model.outputs[output]], stop=[layer.product]):
        weights = [node.inputs[side] for side in weight_sides(node)]
        if any(w not in activations and not learned.isdisjoint(upstream([w])) for w in weights):
            raise GraphError(
                "the last layer computes its weight from its parameters, as a cosine head does, "
                "and cannot be replaced",
                hint="keep the model up to that layer, with gr.Graph and model.tensor",
                origin=node.origin,
            )


def _new_weight(model: Graph, layer: Layer, classes: int, seed: int) -> Tensor:
    """It lies as the old one did, so that the nodes of the model's file still fit."""
    value = uniform_by_fan_in((classes, *layer.shape[1:]), layer.module, seed)
    value = value.T if layer.output_axis else value
    chain = rearrangements(layer.weight)
    if layer.is_quantized or any(isinstance(x.op, Reshape | Slice) for x in chain):
        chain = [layer.weight]
    for tensor in reversed(chain[1:]):
        if isinstance(tensor.op, Transpose):
            value = value.transpose(np.argsort(tensor.op.order))
    return _in_place_of(model, chain, value, f"{layer.module}.weight")


def _new_bias(model: Graph, layer: Layer, classes: int, old: Tensor | None = None) -> Tensor:
    trailing = layer.product.ndim - layer.feature_axis
    name, shape = f"{layer.module}.bias", (classes, *[1] * (trailing - 1))
    if old is not None and old.ndim >= trailing and old.size == layer.shape[0]:
        chain = rearrangements(old)
        if chain[0].shape == layer.shape[:1] and stored_weight(old) in (None, chain[0]):
            return _in_place_of(model, chain, np.zeros(classes), name)
        sizes = replace_at(old.shape, old.ndim - trailing, classes)
        return _in_place_of(model, [old], np.zeros([int(size) for size in sizes]), name)
    with derived_from(dataclasses.replace(layer.node.origin, call=_CALL)):
        zeros = frozen_copy(np.zeros(classes, layer.product.dtype))
        return Variable(free_name(name, model.named_tensors), zeros, True)().reshape(shape)


def _in_place_of(model: Graph, chain: Sequence[Tensor], value: Array, name: str) -> Tensor:
    """The end of `chain`, read from a new parameter. That has the old name unless it is shared."""
    old, array = chain[0], frozen_copy(value.astype(chain[0].dtype))
    is_shared = any(len(model.consumers[x]) > 1 for x in chain)
    if isinstance(old.op, Variable) and not is_shared:
        op = dataclasses.replace(old.op, value=array, trainable=True, guess="")
    elif isinstance(old.op, Constant) and old.name and not is_shared:
        op = Variable(old.name, array, trainable=True)
    else:
        op = Variable(free_name(name, model.named_tensors), array, trainable=True)
    with derived_from(dataclasses.replace(old.origin, call=_CALL)):
        new = op()
    for tensor in chain[1:]:
        (new,) = resized(tensor.node, [new])
    return new
