"""Low-rank adapters (Hu et al., 2021), with PEFT's names, shapes, initial values and scale."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

import numpy as np

from gradir import ops
from gradir.finetune.adapters import DOWN, UP, adapter_modules
from gradir.finetune.enclosed import EnclosedHead, EnclosedLayer, enclosed_layers, is_flipped
from gradir.finetune.head import is_new_head, uniform_by_fan_in
from gradir.finetune.layers import (
    Layer,
    activations_of,
    bias_addition,
    find_layers,
    free_name,
    heads,
    rearrangements,
)
from gradir.ir import (
    Graph,
    GraphError,
    Node,
    OptionError,
    Origin,
    Tensor,
    Variable,
    derived_from,
    rebuild,
    transform,
)
from gradir.ir.errors import suggest
from gradir.ir.graph import require_graph
from gradir.ir.naming import select_tensors
from gradir.ir.options import require_count, require_positive
from gradir.ops.convolution import Conv
from gradir.ops.products import MatMul
from gradir.ops.quantization import before_quantization
from gradir.ops.statistics import wide_type
from gradir.ops.window import Window
from gradir.passes.training import is_training_step

_CALL = "add_lora"
_Pair: TypeAlias = tuple[Tensor, Tensor]


def add_lora(
    model: Graph,
    targets: str | Iterable[str] | None = None,
    rank: int = 8,
    alpha: float | None = None,
    *,
    trainable: str | Iterable[str] = (),
    seed: int = 0,
) -> Graph:
    """`model` with low-rank adapters as its parameters, and its own weights frozen.

    A layer that matches `targets` computes x·W + (alpha / rank)·x·A·B, where B starts at zero and
    `alpha` defaults to twice the rank. A target is a glob over the names of modules and weights,
    or the end of a module's name, such as "q_proj". The default is every matrix product but the
    head, or every convolution if there is none. A new head stays trainable, as does `trainable`.
    """
    require_graph(model, "given adapters")
    if is_training_step(model):
        raise GraphError("a training step cannot take adapters", hint="add them to its model")
    rank, seed = require_count("rank", rank), require_count("seed", seed, least=0)
    alpha = 2 * rank if alpha is None else alpha
    require_positive("alpha", alpha)
    patterns = [trainable] if isinstance(trainable, str) else list(trainable)
    kept = {model.variables[x] for x in select_tensors(patterns, model.variables, "parameter")}
    kept.update(filter(is_new_head, model.parameters.values()))
    existing = adapter_modules(model)
    own = {model.variables[module + end] for module in existing for end in (DOWN, UP)}
    layers = [x for x in [*find_layers(model), *enclosed_layers(model)] if x.stored not in own]
    chosen = _default_targets(model, layers) if targets is None else _matching(layers, targets)
    for module in {layer.module for layer in chosen}.intersection(existing):
        if (present := model.variables[module + DOWN].shape[0]) != rank:
            raise OptionError(f"{module!r} has an adapter already, of rank {present}")
    chosen = [layer for layer in chosen if layer.module not in existing]
    return _with_adapters(model, _parameters(chosen, rank, seed), alpha / rank, kept | own)


def was_frozen(state: Tensor) -> bool:
    """Whether it was a parameter until `add_lora` froze it."""
    return isinstance(state.op, Variable) and not state.op.trainable and state.origin.call == _CALL


def _default_targets(model: Graph, layers: Sequence[Layer]) -> list[Layer]:
    def is_learned(layer: Layer) -> bool:
        stored = layer.stored
        is_weight = layer.is_quantized or stored.name in model.parameters or was_frozen(stored)
        return is_weight and not is_new_head(stored)

    learned, last = list(filter(is_learned, layers)), set(heads(model, layers).values())
    inner = [
        layer for layer in learned if layer not in last and not isinstance(layer, EnclosedHead)
    ]
    products = [layer for layer in inner if not layer.is_convolution]
    convolutions = [layer for layer in inner if getattr(layer.node.op, "groups", 0) == 1]
    if not learned:
        raise GraphError("the model has no matrix product or convolution with a weight to adapt")
    return products or convolutions or learned


def _matching(layers: Sequence[Layer], targets: str | Iterable[str]) -> list[Layer]:
    patterns = [targets] if isinstance(targets, str) else list(targets)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise OptionError(f"targets must be one or more names or globs, not {targets!r:.60}")

    def matches(layer: Layer, pattern: str) -> bool:
        modules = [layer.module, layer.module.removesuffix("/kernel")]  # as `nn` names weights
        names = [*modules, *layer.names]
        is_end = any(module.endswith((f".{pattern}", f"/{pattern}")) for module in modules)
        return is_end or pattern in names or any(fnmatchcase(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(layer, pattern) for layer in layers):
            hint = suggest(pattern, dict.fromkeys(layer.module for layer in layers))
            raise OptionError(f"no matrix product or convolution matches {pattern!r}", hint=hint)
    return [layer for layer in layers if any(matches(layer, pattern) for pattern in patterns)]


def _parameters(layers: Sequence[Layer], rank: int, seed: int) -> dict[Layer, _Pair]:
    """Each layer's A and B. Layers that read one weight in the same way share them."""
    modules: dict[object, str] = {}
    pairs: dict[str, _Pair] = {}
    found = {}
    for layer in layers:
        slices = [x.op for x in rearrangements(layer.weight) if x.size != layer.stored.size]
        use = layer.module, layer.stored, layer.shape, layer.output_axis, *slices
        if use not in modules:
            module = modules[use] = free_name(layer.module, pairs)
            (outputs, *rest), dtype = layer.shape, wide_type(layer.product.type).dtype
            down = uniform_by_fan_in((rank, *rest), module, seed)
            up = np.zeros((outputs, rank, *[1] * len(rest[1:])))
            with derived_from(_origin(layer)):
                pairs[module] = (
                    ops.parameter(module + DOWN, down, dtype),
                    ops.parameter(module + UP, up, dtype),
                )
        found[layer] = pairs[modules[use]]
    return found


def _with_adapters(
    model: Graph, parameters: Mapping[Layer, _Pair], scale: float, kept: set[Tensor]
) -> Graph:
    activations = activations_of(model)
    enclosed = {x.stored.node: x for x in parameters if isinstance(x, EnclosedLayer)}
    layers = {x.node: x for x in parameters if not isinstance(x, EnclosedLayer)}
    ends = {layer: _last_node(model, layer, activations) for layer in layers.values()}
    updates: dict[Node, Tensor] = {}

    def adapted(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, Variable):
            state = _with_trainable(node, node.outputs[0] in kept)
            if inner := enclosed.get(node):
                with derived_from(_origin(inner)):
                    return [state + _weight_update(inner, *parameters[inner], scale)]
            return [state]
        if layer := layers.get(node):
            with derived_from(_origin(layer)):
                x = before_quantization(operands[1 - layer.side])
                updates[ends[layer]] = _update(layer, x, *parameters[layer], scale)
        if node not in updates:
            return None
        (base,) = rebuild(node, operands)
        with derived_from(updates[node].origin):
            y = base + updates[node]
        y.name = base.name
        return [y]

    return transform(model, adapted, keep_state=False)


def _last_node(model: Graph, layer: Layer, activations: set[Tensor]) -> Node:
    """Where a file's node adds the bias too, the adapter follows it and leaves that node whole."""
    return (not layer.product.name and bias_addition(model, layer, activations)) or layer.node


def _with_trainable(node: Node, trainable: bool) -> Tensor:
    assert isinstance(node.op, Variable)
    if node.op.trainable == trainable or not node.outputs[0].type.is_float:
        return node.outputs[0]
    with derived_from(dataclasses.replace(node.origin, call=_CALL)):
        return dataclasses.replace(node.op, trainable=trainable)()


def _update(layer: Layer, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """What the adapter adds. As in PEFT, it is computed in float32 in a model of halves."""
    op, x, up = layer.node.op, x.astype(down.dtype), up if scale == 1 else up * scale
    if isinstance(op, MatMul) and layer.side:
        y = MatMul(False, True)(MatMul(op.transpose_a, True)(x, down), up)
    elif isinstance(op, MatMul):
        y = MatMul()(up, MatMul(False, op.transpose_b)(down, x))
    else:
        assert isinstance(op, Conv)
        ones, filters = (1,) * op.window.ndim, ops.broadcast_to(down, (op.groups, *down.shape))
        hidden = op(x, down if op.groups == 1 else filters.reshape(-1, *down.shape[1:]))
        y = Conv(Window(ones, ones, ones, ((0, 0),) * len(ones)), op.groups)(hidden, up)
    return y.astype(layer.product.dtype)


def _weight_update(layer: Layer, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """A body takes the adapted weight whole, which costs the gradient of all its elements."""
    rank, stored = down.shape[0], layer.stored
    update = (up * scale).reshape(-1, rank) @ down.reshape(rank, -1)
    return (update.T if is_flipped(layer) else update).reshape(stored.shape).astype(stored.dtype)


def _origin(layer: Layer) -> Origin:
    origin = layer.node.origin
    return dataclasses.replace(origin, scope=f"{origin.scope}/lora".lstrip("/"), call=_CALL)
