"""Runs a graph on the user's inputs, and describes the values of each tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradir.ir import Array, Graph, Role, Target, Tensor, Trait
from gradir.runtime.probing import probe

_BINS = 24
_SAMPLE_SIZE = 20_000


def summarize_values(
    graph: Graph, feeds: Mapping[str, Array], target: Target
) -> dict[Tensor, dict[str, Any]]:
    """A tensor in which an infinity arises from finite numbers is marked as an overflow."""
    summaries: dict[Tensor, dict[str, Any]] = {}
    infinite: dict[Tensor, Array] = {}
    for tensor, array in probe(graph, feeds, target):
        summary = summaries[tensor] = summarize(array)
        if summary.get("inf"):
            infinite[tensor] = np.isinf(array)
            # An imported node may be several, of which only the last is shown.
            pieces = [x for x in tensor.inputs if x.origin.site == tensor.origin.site]
            pieces = [x for x in pieces if x.origin.role is Role.FORWARD is tensor.origin.role]
            if _overflows(tensor, infinite) or any("overflow" in summaries[x] for x in pieces):
                summary["overflow"] = True
    return summaries


def _overflows(y: Tensor, infinite: Mapping[Tensor, Array]) -> bool:
    """Whether it has an infinity that it was not given, as it is by a mask of -inf."""
    numbers = [value for value in y.op.attributes().values() if isinstance(value, float)]
    if not y.inputs or any(map(math.isinf, numbers)) or y.op.traits & Trait.MOVES_DATA:
        return False
    given = [infinite[x] for x in y.inputs if x in infinite]
    if not given or Trait.ELEMENTWISE not in y.op.traits:
        return not given
    fresh = infinite[y]
    for mask in given:
        fresh = fresh & ~mask
    return bool(fresh.any())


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
