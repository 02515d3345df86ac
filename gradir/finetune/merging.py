"""Adds adapters into the weights that they adapt."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gradir.finetune.adapters import Adapter, find_adapters
from gradir.finetune.layers import REARRANGING, free_name, rearrangements
from gradir.finetune.lora import was_frozen
from gradir.ir import Array, Graph, GraphError, Node, Tensor, Variable, rebuild, transform
from gradir.ir.arrays import freeze, release
from gradir.ir.graph import require_graph
from gradir.ir.rewrite import substitute_tensors
from gradir.ops.elementwise import Cast
from gradir.ops.slicing import Slice
from gradir.ops.statistics import wide_type


def merge_lora(model: Graph) -> Graph:
    """`model` with its adapters added into its weights, which are trainable again.

    A layer whose weight is tied to another gets a weight of its own. Adapters over quantised
    weights stay as they are, with a warning: rounding would lose most of what they learned.
    """
    require_graph(model, "merged")
    if not (adapters := find_adapters(model)):
        raise GraphError("the model has no adapters to merge", hint="add_lora adds them")
    plain, merged = take_out_adapters(model, adapters)
    if left := sum(adapter.layer.is_quantized for adapter in adapters):
        warnings.warn(
            f"{left} adapters stay unmerged, as their weights are quantised", stacklevel=2
        )

    def finished(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(op := node.op, Variable):
            return None
        if op.name in merged:
            op = dataclasses.replace(op, value=freeze(merged[op.name]()))
        if was_frozen(node.outputs[0]) and not left:
            op = dataclasses.replace(op, trainable=True)
        return rebuild(node, [], op)

    return transform(plain, finished)


def take_out_adapters(
    model: Graph, adapters: Sequence[Adapter]
) -> tuple[Graph, dict[str, Callable[[], Array]]]:
    """`model` without the adapters that can be merged, and how to compute each merged weight."""
    by_weight: dict[Tensor, list[Adapter]] = {}
    weights: dict[Node, Tensor] = {}
    for adapter in (adapter for adapter in adapters if not adapter.layer.is_quantized):
        stored = adapter.layer.stored
        if _is_tied(model, adapter):
            taken = [*model.named_tensors, *(str(weight.name) for weight in by_weight)]
            stored = _copy_of(stored, free_name(f"{adapter.module}.weight", taken))
            for layer in (use.layer for use in adapter.uses):
                (weights[layer.node],) = substitute_tensors([layer.weight], {layer.stored: stored})
        by_weight.setdefault(stored, []).append(adapter)
    uses = [use for found in by_weight.values() for adapter in found for use in adapter.uses]
    bases = {use.addition: use.addition.inputs.index(use.base) for use in uses}
    sides = {use.layer.node: use.layer.side for use in uses}

    def without_adapter(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if node in weights:
            x = operands[1 - sides[node]]
            return rebuild(node, [x, weights[node]] if sides[node] else [weights[node], x])
        return [operands[bases[node]]] if node in bases else None

    merged = {str(w.name): partial(_merged, w, found) for w, found in by_weight.items()}
    return transform(model, without_adapter, keep_state=False), dict(merged)


def _copy_of(stored: Tensor, name: str) -> Tensor:
    assert isinstance(stored.op, Variable)
    (copy,) = rebuild(stored.node, [], dataclasses.replace(stored.op, name=name, aliases=()))
    return copy.named(name)


def _is_tied(model: Graph, adapter: Adapter) -> bool:
    """Whether anything but the adapter's layers reads the elements that it would change."""
    own = {node for use in adapter.uses for node in (use.layer.node, use.addition)}
    weight = adapter.layer.weight
    others = [x for x, reader in _readers(model, adapter.layer.stored) if reader not in own]
    if not others or not any(isinstance(x.op, Slice) for x in rearrangements(weight)):
        return bool(others)
    return any(np.isin(_positions(x), _positions(weight)).any() for x in others)


def _readers(model: Graph, stored: Tensor) -> Iterator[tuple[Tensor, Node | None]]:
    """Each arrangement of `stored`, with each node that computes on it; None for an output."""
    pending = [stored]
    while pending:
        tensor = pending.pop()
        if tensor in model.outputs.values():
            yield tensor, None
        for reader in model.consumers[tensor]:
            if isinstance(reader.op, REARRANGING):
                pending += reader.outputs
            else:
                yield tensor, reader


def _merged(stored: Tensor, adapters: Sequence[Adapter]) -> Array:
    assert isinstance(stored.op, Variable)
    total = stored.op.value.astype(wide_type(stored.type).dtype, order="C")
    release(stored.op.value)
    for adapter in adapters:
        view = arranged_as(adapter.layer.weight, total)
        if np.may_share_memory(view, total):
            view += adapter.update()
        else:
            total.reshape(-1)[_positions(adapter.layer.weight)] += adapter.update()
    return total.astype(stored.dtype, copy=False)


def _positions(weight: Tensor) -> Array:
    """Where in the flattened stored tensor each element of `weight` lies."""
    stored = rearrangements(weight)[0]
    return arranged_as(weight, np.arange(int(stored.size)).reshape([*map(int, stored.shape)]))


def arranged_as(weight: Tensor, stored: Array) -> Array:
    """The elements of `stored` as `weight` has them, in their own type; a view if possible."""
    for tensor in rearrangements(weight)[1:]:
        stored = stored if isinstance(tensor.op, Cast) else tensor.op.evaluate(stored)
    return stored
