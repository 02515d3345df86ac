"""Runs a graph on the user's inputs: time, live memory and values for each node."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import Array, Constant, Graph, Node, Target
from gradir.ir.binding import bind
from gradir.passes.attribution import kernel_title, unfuse, work_shares
from gradir.passes.footprint import live_bytes
from gradir.passes.fusion.nests import Fused
from gradir.runtime import Session
from gradir.runtime.probing import probe
from gradir.runtime.profiling import Profile, profile

_TIMED_RUNS = 5
_BINS = 24
_SAMPLE_SIZE = 20_000


class Measurements(NamedTuple):
    profile: Profile
    graph: Graph
    """The graph that ran, with its fused kernels opened, so that each node is in its own layer."""
    by_node: dict[Node, dict[str, Any]]


def measure(session: Session, feeds: Mapping[str, ArrayLike]) -> Measurements:
    """A fused kernel never stores its inner values, so they come from a run of standard ops."""
    timing = profile(session, feeds, runs=_TIMED_RUNS)
    graph, copies = unfuse(timing.graph)
    by_node: dict[Node, dict[str, Any]] = {
        node: {"seconds": 0, "live": 0, "values": []} for node in graph.nodes
    }
    seconds, numbers = timing.seconds, itertools.count(1)
    for node, live in zip(timing.graph.nodes, live_bytes(timing.graph), strict=True):
        number = next(numbers) if isinstance(node.op, Fused) else None
        for inner, share in work_shares(node).items():
            facts = by_node[copies[inner]]
            facts["seconds"] += share * seconds.get(node, 0)
            facts["live"] = facts["live"] or (live if inner.inputs else 0)
            if number:
                kernel = {"title": kernel_title(node), "seconds": seconds.get(node, 0)}
                facts.setdefault("kernels", {})[number] = kernel
    arrays, _ = bind(graph.inputs, feeds)
    for tensor, array in probe(graph, arrays, Target.parse(session.device)):
        if not isinstance(tensor.op, Constant):
            by_node[tensor.node]["values"].append(summarize(array))
    return Measurements(timing, graph, by_node)


def summarize(array: Array) -> dict[str, Any]:
    """Counts and extremes are exact. Of a large array, the rest describes a fixed sample."""
    values = array.reshape(-1)
    summary: dict[str, Any] = {"size": values.size, "zeros": int(np.count_nonzero(values == 0))}
    if not (is_finite := np.isfinite(values)).all():
        summary |= {"nan": int(np.isnan(values).sum()), "inf": int(np.isinf(values).sum())}
        values = values[is_finite]
    if not values.size:
        return summary
    least, most = float(values.min()), float(values.max())
    if values.size > _SAMPLE_SIZE:
        values = values[np.random.default_rng(0).integers(values.size, size=_SAMPLE_SIZE)]
    scale = max(-least, most) or 1.0  # so that huge values do not overflow below
    sample = values.astype(np.float64) / scale
    shares = (sample - least / scale) / ((most / scale - least / scale) or 1.0)
    counts = np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(int), minlength=_BINS)
    moments = {"mean": float(sample.mean()) * scale, "deviation": float(sample.std()) * scale}
    return summary | moments | {"min": least, "max": most, "counts": counts.tolist()}
