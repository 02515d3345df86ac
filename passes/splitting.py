"""Splits a training step into a gradient graph and an update graph, with one vector between them.

The cut lies where the update's nodes read what depends on the batch. All that crosses it is a mean
over the batch, so the weighted mean of the shards' vectors is the vector of the whole batch. If a
mean divides by something else than the number of examples, a third graph computes that beforehand.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradir import ops
from gradir.ir import (
    FLOAT32,
    INT64,
    Assign,
    Check,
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
from gradir.passes.divisors import Divisors

VECTOR, SHARD = "shard/vector", "shard/number"
TOTALS, SHARE = "shard/totals", "shard/share"
_SEEDS_PER_SHARD = 2**32


@dataclass(frozen=True)
class Split:
    gradient: Graph
    """From a shard and its number `SHARD` to its `VECTOR`, whose last cell is a spare 0.

    It reads the changing state, and gives it back unchanged as its update.
    """
    update: Graph
    """From the weighted mean of the vectors to the next state, and the step's scalar outputs."""
    totals: Graph | None = None
    """From a shard to a `VECTOR` likewise. If there is one, the gradient graph also takes the sum
    of these as `TOTALS`, and the shard's `SHARE` of the examples."""


def split_step(step: Graph) -> Split:
    step = bypass(step, Assign)
    step = step.replace(outputs={k: _as_float(y) for k, y in step.outputs.items() if y.size == 1})
    step, totals = _with_whole_batch_divisors(step)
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
    return Split(_shard_graph(step, vector, own_checks), update, totals)


def _with_whole_batch_divisors(step: Graph) -> tuple[Graph, Graph | None]:
    """The step for one shard, and the graph of the totals that it needs, if it needs any."""
    divisors = Divisors(step)
    for name, y in step.outputs.items():
        if not divisors.is_exact(y):
            warnings.warn(
                f"the output {name!r} is not a mean over the examples or their labels, so each "
                "shard computes its own, and their average may differ from the whole batch's",
                stacklevel=2,
            )
    if not divisors.totals:
        return step, None
    with derived_from(Origin("shards", "", new_site())):
        vector, total, whole = _packed(divisors.totals, TOTALS)
        share = ops.input(SHARE, (), total.dtype)
        values = substitute_tensors(list(divisors.degrees), whole)
        replacements = {}
        for (old, degree), new in zip(divisors.degrees.items(), values, strict=True):
            scaled = (new.astype(share.dtype) * share**degree).astype(old.dtype) if degree else new
            replacements[old.node] = [scaled]
    totals = _shard_graph(step.replace(memory=None), vector, [])
    step = transform(step, lambda node, _: replacements.get(node))
    return step.replace(inputs=[*step.inputs.values(), total, share]), totals.replace(inputs=[])


def _packed(tensors: Sequence[Tensor], name: str) -> tuple[Tensor, Tensor, dict[Tensor, Tensor]]:
    """The vector of the tensors and a spare 0, an input of its type, and that input's parts."""
    dtype = np.result_type(FLOAT32, *{x.dtype for x in tensors})
    cells = [x.astype(dtype).reshape(-1) for x in tensors]
    vector = ops.concatenate([*cells, ops.zeros(1, dtype)])
    total = ops.input(name, vector.shape, dtype)
    *parts, _ = split_by_sizes(total, [*(x.size for x in tensors), 1], 0)
    pairs = zip(tensors, parts, strict=True)
    return vector, total, {x: part.reshape(x.shape).astype(x.dtype) for x, part in pairs}


def _shard_graph(step: Graph, vector: Tensor, checks: Sequence[tuple[Check, Tensor]]) -> Graph:
    shard = ops.input(SHARD, (), INT64)
    inputs = [*step.inputs.values(), shard]
    graph = step.replace(
        outputs={VECTOR: vector}, inputs=inputs, updates={}, variables=[], checks=checks
    )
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
