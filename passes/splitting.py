"""Splits a training step into a gradient graph and an update graph, with one vector between them.

The cut lies where the update's nodes read what depends on the batch. All that crosses it is a mean
over the batch, so the weighted mean of the shards' vectors is the vector of the whole batch. If the
loss is not linear in its sums over the batch, further graphs compute these beforehand.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gradir import ops
from gradir.ir import (
    FLOAT32,
    FLOAT64,
    INT64,
    Assign,
    Check,
    DType,
    Graph,
    GraphError,
    Input,
    Node,
    Origin,
    Role,
    Tensor,
    derived_from,
    upstream,
)
from gradir.ir.origin import new_site
from gradir.ir.rewrite import bypass, substitute_tensors, transform
from gradir.ops.random import SEED
from gradir.ops.slicing import split_by_sizes
from gradir.passes.totals import Totals

VECTOR, SHARD, SHARE = "shard/vector", "shard/number", "shard/share"
_SEEDS_PER_SHARD = 2**32


@dataclass(frozen=True)
class Split:
    gradient: Graph
    """From a shard and its number `SHARD` to its `VECTOR`, whose last cell is a spare 0.

    It reads the changing state, and gives it back unchanged as its update.
    """
    update: Graph
    """From the weighted mean of the vectors to the next state, and the step's scalar outputs."""
    totals: Sequence[Graph] = ()
    """Each from a shard to a `VECTOR` likewise, to be run first and in order. Later graphs take the
    sum of these vectors as `totals_input`, and the shard's `SHARE` of the examples."""


def split_step(step: Graph, kept: Sequence[str] = ()) -> Split:
    """The gradient graph also gives the shard's own value of each output in `kept`."""
    step = bypass(step, Assign)
    scalars = {name: _as_float(y) for name, y in step.outputs.items() if y.size == 1}
    step = step.replace(outputs={name: step.outputs[name] for name in kept} | scalars)
    step, totals = _with_whole_batch_totals(step)
    own_outputs = {name: step.outputs[name] for name in kept}
    step = step.replace(outputs={name: step.outputs[name] for name in scalars})
    local = _shard_tensors(step)
    own_checks = [pair for pair in step.checks if pair[1] in local]
    shared_checks = [pair for pair in step.checks if pair[1] not in local]
    roots = [*step.outputs.values(), *step.updates.values(), *(c for _, c in shared_checks)]
    read = [x for node in upstream(roots, stop=local) for x in node.inputs]
    crossing = [x for x in dict.fromkeys([*roots, *read]) if x in local]
    _require_means(crossing)
    with derived_from(Origin("shards", "", new_site(), Role.UPDATE)):
        vector, total, means = _packed(crossing, VECTOR)
    shared = dict(zip(roots, substitute_tensors(roots, means), strict=True))
    update = step.replace(
        mapping=lambda tensor: shared.get(tensor, tensor),
        inputs=[total],
        variables=[],
        checks=[(check, shared[condition]) for check, condition in shared_checks],
        binders={},
        memory=None,
    )
    return Split(_shard_graph(step, {VECTOR: vector, **own_outputs}, own_checks), update, totals)


def totals_input(number: int) -> str:
    """The input that takes the sum of the vectors of `Split.totals[number]`."""
    return f"shard/totals {number}"


def _with_whole_batch_totals(step: Graph) -> tuple[Graph, list[Graph]]:
    """The step for one shard, and the graphs of the totals that it needs."""
    totals = Totals(step)
    for name, y in step.outputs.items():
        if y.size == 1 and not totals.is_exact(y):
            warnings.warn(
                f"the output {name!r} is not a mean over the examples, nor a function of such "
                "means, so each shard computes its own, and their average may differ from the "
                "whole batch's",
                stacklevel=2,
            )
    if not totals.rounds:
        return step, []
    graphs, whole, scaled = [], dict[Tensor, Tensor](), dict[Tensor, Tensor]()
    with derived_from(Origin("shards", "", new_site())):
        share = ops.input(SHARE, (), np.result_type(*{_wide(x) for x in totals.whole}))
        inputs = [*step.inputs.values(), share]
        for number, added in enumerate(totals.rounds):
            own = zip(substitute_tensors(added, scaled), added, strict=True)
            terms = [_scaled(x.astype(_wide(x)), share, 1 - totals.degrees[y]) for x, y in own]
            vector, total, parts = _packed(terms, totals_input(number))
            graph = _shard_graph(step.replace(memory=None), {VECTOR: vector}, [])
            graphs.append(graph.replace(inputs=[]))
            inputs.append(total)
            whole |= {y: parts[x].astype(y.dtype) for x, y in zip(terms, added, strict=True)}
            ready = [y for y, needed in totals.whole.items() if all(x in whole for x in needed)]
            for y, value in zip(ready, substitute_tensors(ready, whole), strict=True):
                degree = totals.degrees.get(y, 0)
                if y not in scaled and (y.type.is_float or not degree):
                    scaled[y] = _scaled(value, share, degree)

    def replace(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        return [scaled[y] for y in node.outputs] if scaled.keys() >= {*node.outputs} else None

    return transform(step, replace).replace(inputs=inputs), graphs


def _wide(x: Tensor) -> DType:
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def _scaled(x: Tensor, share: Tensor, power: float) -> Tensor:
    return (x.astype(share.dtype) * share**power).astype(x.dtype) if power else x


def _packed(tensors: Sequence[Tensor], name: str) -> tuple[Tensor, Tensor, dict[Tensor, Tensor]]:
    """The vector of the tensors and a spare 0, an input of its type, and that input's parts."""
    dtype = np.result_type(FLOAT32, *{x.dtype for x in tensors})
    cells = [x.astype(dtype).reshape(-1) for x in tensors]
    vector = ops.concatenate([*cells, ops.zeros(1, dtype)])
    total = ops.input(name, vector.shape, dtype)
    *parts, _ = split_by_sizes(total, [*(x.size for x in tensors), 1], 0)
    pairs = zip(tensors, parts, strict=True)
    return vector, total, {x: part.reshape(x.shape).astype(x.dtype) for x, part in pairs}


def _shard_graph(
    step: Graph, outputs: Mapping[str, Tensor], checks: Sequence[tuple[Check, Tensor]]
) -> Graph:
    shard = ops.input(SHARD, (), INT64)
    inputs = [*step.inputs.values(), shard]
    graph = step.replace(outputs=outputs, inputs=inputs, updates={}, variables=[], checks=checks)
    state = {x: x for name, x in graph.variables.items() if name in step.updates}
    if SEED in graph.variables:
        seed, results = graph.variables[SEED], graph.results
        with derived_from(seed.origin):
            own_seed = seed + shard * _SEEDS_PER_SHARD
        moved = dict(zip(results, substitute_tensors(results, {seed: own_seed}), strict=True))
        graph = graph.replace(mapping=lambda tensor: moved.get(tensor, tensor))
    return graph.replace(updates=state)


def _shard_tensors(step: Graph) -> set[Tensor]:
    """The tensors before the update that differ from one shard to the next."""
    varying: set[Tensor] = set()

    def varies(node: Node) -> bool:
        is_source = isinstance(node.op, Input) or node.outputs[0] is step.variables.get(SEED)
        return is_source or bool(node.op.size_names) or not varying.isdisjoint(node.inputs)

    for node in step.nodes:
        if varies(node):
            varying.update(node.outputs)
    return {tensor for tensor in varying if tensor.origin.role is not Role.UPDATE}


def _as_float(y: Tensor) -> Tensor:
    with derived_from(y.origin):
        return y if y.type.is_float else y.astype(FLOAT32)


def _require_means(crossing: Sequence[Tensor]) -> None:
    if not crossing:
        raise GraphError("nothing in the step depends on its inputs, so there is nothing to share")
    for x in crossing:
        if not (x.type.is_float and x.type.is_static):
            raise GraphError(
                f"the update reads {x.describe()}, which cannot be averaged over shards",
                origin=x.origin,
            )
