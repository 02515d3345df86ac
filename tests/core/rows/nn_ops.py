import math

import numpy as np

import gradir as gr
from gradir import ops
from gradir.ops import nonlinear, normalization, pooling, resampling
from gradir.ops.attention import Attention, AttentionGradient
from gradir.ops.batch_norm import BatchNormGradient
from gradir.ops.stabilized import Stabilized
from gradir.ops.window import Window, same_pads
from tests.support.table import Row, positive

PLANES = ("n", 2, "h", "w")


def window(x, kernel, strides, pads=None, dilations=(1, 1)):
    return Window(
        kernel, strides, dilations, pads or same_pads(x.shape[2:], kernel, strides, dilations)
    )


def pool_rows(name, *geometry):
    return [
        Row(f"{pool.__name__} {name}", lambda x, p=pool: p(x, window(x, *geometry)), PLANES)
        for pool in (pooling.max_pool, pooling.average_pool)
    ]


def einsum_row(equation, *shapes):
    return Row(
        f"einsum {equation}",
        lambda *xs: ops.einsum(equation, *xs),
        *shapes,
        reference=lambda *xs: np.einsum(equation, *xs),
    )


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)


def mixed(a, b, c):
    """Three results as one, so that a gradient reaches each."""
    return a * b + c * (a + 2)


def attended(q, k, v, bias):
    weights = np.exp(0.7 * q @ k.swapaxes(-1, -2) + bias)
    sums = weights.sum(-1, keepdims=True)
    return weights / sums @ v, np.log(sums)


def attention_gradients(g, q, k, v, bias):
    results = Attention(0.7, True).apply(q, k, v, bias)
    found = AttentionGradient(0.7, True, bias_gradient=True).apply(g, q, k, v, *results, bias)
    return ops.concatenate([part.reshape(-1) for part in found])


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


ROWS = [
    Row("gelu", nonlinear.gelu, ("n", 5), reference=gelu),
    Row("gelu by tanh", lambda x: nonlinear.gelu(x, True), ("n", 5)),
    Row("softplus", nonlinear.softplus, ("n", 5), reference=lambda x: np.logaddexp(0, x)),
    Row(
        "leaky_relu",
        lambda x: nonlinear.leaky_relu(x, -0.3) + nonlinear.leaky_relu(x, 0.1),
        ("n", 5),
        reference=lambda x: np.where(x > 0, 2 * x, -0.2 * x),
    ),
    Row(
        "elu",
        lambda x: nonlinear.elu(x, 1.5),
        ("n", 5),
        reference=lambda x: np.where(x > 0, x, 1.5 * np.expm1(x)),
    ),
    *pool_rows("tiled", (2, 3), (2, 3)),
    *pool_rows("overlapping", (3, 2), (2, 1), ((1, 1), (0, 1))),
    *pool_rows("dilated", (2, 3), (1, 1), None, (3, 2)),
    Row(
        "upsample",
        pooling.Upsample((2, 3)),
        PLANES,
        reference=lambda x: x.repeat(2, 2).repeat(3, 3),
    ),
    Row(
        "top_k",
        lambda x: ops.top_k(x, 3, 1)[0],
        ("n", "h", 2),
        reference=lambda x: -np.sort(-x, 1)[:, :3],
    ),
    Row("cumsum", lambda x: ops.cumsum(x, 1), ("n", "h", 2), reference=lambda x: x.cumsum(1)),
    Row(
        "cumsum exclusive and reversed",
        lambda x: ops.cumsum(x, -1, exclusive=True, reverse=True),
        ("n", "h"),
        reference=lambda x: x.sum(1, keepdims=True) - x.cumsum(1),
    ),
    Row(
        "prod",
        lambda x: ops.prod(x, (0, 2)),
        positive("n", 2, 5),
        reference=lambda x: x.prod((0, 2)),
    ),
    Row("std", lambda x: ops.std(x, 1, ddof=1), ("n", "h"), reference=lambda x: x.std(1, ddof=1)),
    Row(
        "norm",
        lambda x: ops.norm(x, 2, 1) + ops.norm(x, 3, 1),
        ("n", "h"),
        reference=lambda x: np.linalg.norm(x, 2, 1) + np.linalg.norm(x, 3, 1),
    ),
    Row(
        "logsumexp",
        lambda x: ops.logsumexp(x, 1),
        ("n", "h", 2),
        reference=lambda x: np.log(np.exp(x).sum(1)),
    ),
    Row(
        "layer_norm",
        lambda x, gamma, beta: normalization.layer_norm(x, [1, 2], gamma, beta, 0.1),
        *[("n", "h", 4), (4,), ("h", 4)],
        reference=lambda x, gamma, beta: standardized(x, (1, 2)) * gamma + beta,
    ),
    Row(
        "standardize an inner axis",
        lambda x: normalization.standardize(x, [1], 0.1),
        ("n", "h", 4),
        reference=lambda x: standardized(x, 1),
    ),
    Row(
        "batch_norm",
        lambda x, gamma, beta: normalization.batch_norm(x, [0, 1], gamma, beta, 0.1)[0],
        *[("n", "h", 4), (4,), (4,)],
        reference=lambda x, gamma, beta: standardized(x, (0, 1)) * gamma + beta,
    ),
    Row(
        "batch_norm with its statistics",
        lambda x, gamma: mixed(*normalization.batch_norm(x, [0, 2], gamma, None, 0.1)),
        *[("n", 3, "w"), (3, 1)],
        reference=lambda x, gamma: mixed(
            standardized(x, (0, 2)) * gamma,
            x.mean((0, 2), keepdims=True),
            x.var((0, 2), keepdims=True),
        ),
    ),
    Row(
        "batch_norm's statistics alone",
        lambda x: mixed(1, *normalization.batch_norm(x, [1], None, None, 0.1)[1:]),
        ("n", "h"),
        reference=lambda x: mixed(1, x.mean(1, keepdims=True), x.var(1, keepdims=True)),
    ),
    Row(
        "batch_norm's gradient",
        lambda g, x, gamma, mean, variance: mixed(
            *BatchNormGradient((0,), 0.1).apply(g, x, gamma, mean, variance)
        ),
        *[("h", 4), ("h", 4), (1, 4), (1, 4), positive(1, 4)],
    ),
    Row(
        "attention with a bias and its log-sum-exp",
        lambda *operands: ops.multiply(*Attention(0.7, False).apply(*operands)),
        *[("n", 2, "h", 4), ("n", 2, "w", 4), ("n", 2, "w", 3), (2, "h", "w")],
        reference=lambda *operands: np.multiply(*attended(*operands)),
    ),
    Row(
        "causal attention with shared keys",
        lambda q, k, v: Attention(0.7, True).apply(q, k, v)[0],
        *[(2, "h", 4), ("w", 4), ("n", 1, "w", 3)],
        reference=lambda q, k, v: attended(
            q, k, v, np.where(np.tri(q.shape[1], len(k)), 0, -np.inf)
        )[0],
    ),
    Row(
        "attention's gradient",
        attention_gradients,
        *[("n", "h", 3), ("n", "h", 4), ("n", "w", 4), ("n", "w", 3), ("w",)],
    ),
    Row(
        "local_response_norm",
        lambda x: normalization.local_response_norm(x, 1, (1, 2), 1.5, 0.3, 0.75),
        ("n", 5, "w"),
    ),
    Row(
        "interpolate",
        lambda x: resampling.interpolate(
            x, 1, resampling.source_positions(x.shape[1], 9, "half_pixel")
        ),
        ("n", "h", 2, 3),
    ),
    Row(
        "resample with any weights",
        lambda x, w: resampling.Resample(1)(x, gr.constant([2, 0, 1, 0]), w),
        ("n", "h", 3),
        (4, 3),
    ),
    Row("stabilized", lambda x: Stabilized()(gr.square(x), x * x, x), ("n", 3)),
    einsum_row("...ij,kj->k...i", ("n", 2, "h", 3), (4, 3)),
    einsum_row("bij,bjk,lk", ("n", 2, 3), (1, 3, "h"), (4, "h")),
    einsum_row("iji,k->kij", ("h", 2, "h"), (3,)),
]
