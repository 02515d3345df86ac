"""Adaptive scaling's formulas. Each takes tensors, and gives a float32 scalar.

`room` is the share of `u_max` that may be used. A training step lowers it after an overflow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist

from gradir import ops
from gradir.ir import FLOAT32, Tensor
from gradir.passes.precision.options import AdaptiveScale
from gradir.passes.precision.products import Contraction

LARGEST_SCALE = 2.0**120  # scales are float32 themselves


def product_factor(
    g: Tensor,
    w: Tensor,
    sums: Contraction,
    scale: Tensor,
    options: AdaptiveScale,
    room: Tensor | float = 1,
) -> Tensor:
    """What to multiply `g` by, so that its product with `w` stays in range."""
    g, w = _magnitude(g), _magnitude(w)
    terms = ops.constant(sums.terms, FLOAT32)
    greatest = g.max() * w.max()
    if options.method == "approx_range":
        smallest = _rms(g) * _rms(w) * ops.sqrt(terms / 2) * _normal_edge(options)
    elif options.method == "abs_range":
        smallest = _without_zeros(g).min() * _without_zeros(w).min() * terms
    else:
        g, w = _by_term(g, w, sums.axes)
        smallest = (_without_zeros(g).min(1) * _without_zeros(w).min(1)).min()
        greatest = (g.max(1) * w.max(1)).max()
    peak = ops.maximum(greatest * terms, g.max()) / room
    return ops.where(greatest > 0, _between(options.u_min / smallest, peak, scale, options), 1)


def attention_factor(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_scale: float,
    scale: Tensor,
    options: AdaptiveScale,
    room: Tensor | float = 1,
) -> Tensor:
    """What to multiply `g` by, so that all products in attention's gradient stay in range.

    The probabilities are not at hand. Even ones give the smallest gradients, and sharp ones the
    largest.
    """
    g, q, k, v = map(_magnitude, (g, q, k, v))
    q = q * abs(score_scale)
    queries, keys, width = (ops.constant(n, FLOAT32) for n in (g.shape[-2], *v.shape[-2:]))
    scores = _rms(g) * _rms(v) * ops.sqrt(width) / keys
    typical = [
        scores,
        scores * _rms(k) * ops.sqrt(keys) * abs(score_scale),
        scores * _rms(q) * ops.sqrt(queries),
        _rms(g) * ops.sqrt(queries) / keys,
    ]
    smallest = _without_zeros(ops.stack(typical)).min() * _normal_edge(options)
    # For each query, this bounds the sum of the magnitudes of its scores' gradients.
    rows = _row_norms(g) * _row_norms(v).max()
    greatest = [
        rows.max(),
        rows.max() * k.max() * max(abs(score_scale), 1),
        _sum_over_queries(rows * q.max(-1, keepdims=True), k).max() / 2,
        _sum_over_queries(g, v).max(),
    ]
    factor = _between(options.u_min / smallest, ops.stack(greatest).max() / room, scale, options)
    return ops.where(g.max() > 0, factor, 1)


def cast_factor(
    g: Tensor, scale: Tensor, options: AdaptiveScale, room: Tensor | float = 1, *, lognormal: bool
) -> Tensor:
    """What to multiply the float32 `g` by, before it is narrowed."""
    size = _magnitude(g)
    if lognormal:
        counted = (size > 0).astype(FLOAT32)
        logarithms = ops.log(ops.where(size > 0, size, 1))
        mean = logarithms.sum() / counted.sum()
        spread = ops.sqrt(ops.square((logarithms - mean) * counted).sum() / counted.sum())
        smallest = ops.exp(mean + spread * NormalDist().inv_cdf(options.underflow))
    else:
        # Equal values have no spread, but that says nothing of their size.
        spread = _rms(g - g.mean())
        spread = ops.where(spread > size.max() * 1e-6, spread, size.max())
        smallest = spread * _normal_edge(options)
    factor = _between(options.u_min / smallest, size.max() / room, scale, options)
    return ops.where(size.max() > 0, factor, 1)


def weight_factor(g: Tensor, x: Tensor, options: AdaptiveScale) -> Tensor:
    """1, unless a weight's gradient, which sums g * x over the whole batch, could overflow."""
    bound = _norm(g.astype(FLOAT32)) * _norm(x.astype(FLOAT32))
    return _power_of_two_below(ops.minimum(options.u_max / bound, 1))


def common_scale(
    gs: Sequence[Tensor], scales: Sequence[Tensor], options: AdaptiveScale, room: Tensor | float = 1
) -> Tensor:
    """The largest of `scales` at which the sum cannot overflow, or the least, halved until so."""
    peaks = ops.stack([_magnitude(g).max() for g in gs])
    candidates = ops.stack(scales)
    limit = options.u_max * room / (peaks / candidates).sum()
    best = ops.where(candidates < limit, candidates, 0).max()
    halved = candidates.min() * _power_of_two_below(limit / candidates.min())
    return ops.where(best > 0, best, ops.where(halved < limit, halved, halved / 2))


def capped(factor: Tensor, scale: Tensor, options: AdaptiveScale) -> Tensor:
    """`factor` within the caps on itself and on the scale that it leads to."""
    largest = min(options.max_scale or LARGEST_SCALE, LARGEST_SCALE)
    limit = ops.minimum(largest / scale, min(options.max_factor or LARGEST_SCALE, LARGEST_SCALE))
    factor = ops.minimum(factor, limit)
    return _power_of_two_below(factor) if options.power_of_two else factor


def _between(needed: Tensor, peak: Tensor, scale: Tensor, options: AdaptiveScale) -> Tensor:
    """The factor against underflow, but at least 1. Overflow of `peak` wins a conflict."""
    return capped(ops.minimum(ops.maximum(needed, 1), options.u_max / peak), scale, options)


def _power_of_two_below(x: Tensor) -> Tensor:
    # The floor of a logarithm would be off by one at some exact powers.
    nearest = 2.0 ** ops.round(ops.log(x) / math.log(2))
    return ops.where(nearest > x, nearest / 2, nearest)


def _normal_edge(options: AdaptiveScale) -> float:
    """The tolerated share of a unit normal's values is smaller than this in magnitude."""
    return NormalDist().inv_cdf((1 + options.underflow) / 2)


def _by_term(g: Tensor, w: Tensor, axes: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    """Both as matrices, of which only rows of equal index meet in a product."""
    if axes is None:
        return g.reshape(1, -1), w.reshape(1, -1)
    g, w = ops.moveaxis(g, axes[0], 0), ops.moveaxis(w, axes[1], 0)
    return g.reshape(g.shape[0], -1), w.reshape(w.shape[0], -1)


def _magnitude(x: Tensor) -> Tensor:
    return abs(x.astype(FLOAT32))


def _without_zeros(magnitude: Tensor) -> Tensor:
    return ops.where(magnitude > 0, magnitude, math.inf)


def _norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.square(x).sum())


def _row_norms(x: Tensor) -> Tensor:
    return ops.sqrt(ops.square(x).sum(-1, keepdims=True))


def _sum_over_queries(x: Tensor, keys: Tensor) -> Tensor:
    """`x`, summed over all the queries that read the same matrix of `keys`."""
    return ops.sum_to(x, (*keys.shape[:-2], 1, x.shape[-1]))


def _rms(x: Tensor) -> Tensor:
    return ops.sqrt(ops.square(x).mean())
