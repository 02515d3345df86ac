"""Scaled dot-product attention, and its gradient, each as one op.

q, k and v are (..., length, features), and their leading axes broadcast. They may be halves; the
softmax is at least float32. A bias is added to the scores, and may have any float type.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradir.ir import (
    Composite,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    register_batching,
    register_gradient,
)
from gradir.ir.types import broadcast_shapes, common_dtype, require_kind
from gradir.ops.activation import Softmax
from gradir.ops.batch_axis import aligned, first_mapped
from gradir.ops.creation import arange, constant
from gradir.ops.elementwise import where
from gradir.ops.products import MatMul
from gradir.ops.reduction import sum_to
from gradir.ops.statistics import logsumexp, wide_type, widened


@dataclass(frozen=True)
class AttentionOp(Composite):
    """Base of attention and its gradient. With `causal`, query i sees keys 0 to i.

    Both expansions build the probabilities alike, so that merging equal nodes computes them once.
    """

    scale: float
    causal: bool

    def scores(self, q: Tensor, k: Tensor, *bias: Tensor) -> Tensor:
        """What the softmax is taken of: (..., queries, keys), at least float32."""
        scores = widened(MatMul(transpose_b=True)(q * self.scale, k))
        for term in bias:
            scores = scores + term.astype(scores.dtype)
        if self.causal:  # selecting on the small mask and adding beats selecting scores
            scores = scores + where(causal_mask(q, k), constant(0, scores.dtype), -math.inf)
        return scores

    def pull_back_scores(self, g: Tensor, q: Tensor, k: Tensor, *bias: Tensor) -> list[Tensor]:
        """The gradients by q, k and the bias, from the gradient `g` of the scores."""
        narrow = g.astype(q.dtype)
        dq = sum_to(MatMul()(narrow, k), q.shape) * self.scale
        dk = sum_to(MatMul(transpose_a=True)(narrow, q * self.scale), k.shape)
        return [dq, dk, *(sum_to(g, term.shape).astype(term.dtype) for term in bias)]


class Attention(AttentionOp):
    """(q, k, v[, bias]) -> (softmax(scores) @ v, the log-sum-exp of each row of the scores).

    The second result is (..., queries, 1). A row whose scores are all -inf gives NaN.
    """

    traits = Trait.CONTRACTS

    def infer(
        self, q: TensorType, k: TensorType, v: TensorType, *bias: TensorType
    ) -> tuple[TensorType, TensorType]:
        common_dtype("attend with", q, k, v)
        require_kind("attend with", q, "f")
        scores = MatMul(transpose_b=True).infer(q, k)
        for term in bias:
            require_kind("bias attention with", term, "f")
            if broadcast_shapes("bias attention with", scores, term) != scores.shape:
                raise ShapeError(f"the bias {term} does not fit the scores {scores}")
        return MatMul().infer(scores, v), wide_type(scores).with_shape((*scores.shape[:-1], 1))

    def expand(self, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scores(q, k, *bias)
        return MatMul()(_softmax(scores).astype(v.dtype), v), logsumexp(scores, -1, keepdims=True)


@dataclass(frozen=True)
class AttentionGradient(AttentionOp):
    """(g, q, k, v, out, log-sum-exp[, bias]) -> (dq, dk, dv[, dbias]), for the gradient g of out.

    `out` and the log-sum-exp must be the results of `Attention` on these operands. A fused kernel
    rebuilds the probabilities from them; the expansion does not read them.
    """

    bias_gradient: bool = False

    def infer(
        self, g: TensorType, q: TensorType, k: TensorType, v: TensorType, *others: TensorType
    ) -> tuple[TensorType, ...]:
        out, log_sums, *bias = others
        if g != out or (out, log_sums) != Attention(self.scale, self.causal).infer(q, k, v, *bias):
            raise ShapeError(f"{g}, {out} and {log_sums} do not fit attention on {q}, {k} and {v}")
        return (q, k, v, *bias) if self.bias_gradient else (q, k, v)

    def expand(
        self, g: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Tensor
    ) -> tuple[Tensor, ...]:
        bias = others[2:]
        p = _softmax(self.scores(q, k, *bias))
        dv = sum_to(MatMul(transpose_a=True)(p.astype(v.dtype), g), v.shape)
        dp = sum_to(widened(MatMul(transpose_b=True)(g, v)), p.shape)
        by_scores = p * (dp - (dp * p).sum(-1, keepdims=True))
        dq, dk, *dbias = self.pull_back_scores(by_scores, q, k, *bias)
        return (dq, dk, dv, *dbias) if self.bias_gradient else (dq, dk, dv)


@register_gradient(Attention, linear=True)
def _attention_gradient(
    op: Attention,
    g: Sequence[Tensor | None],
    y: Sequence[Tensor],
    *operands: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    (by_out, by_log_sums), (q, k, v, *bias) = g, operands
    parts: list[Tensor | None] = [None] * len(operands)
    if by_out is not None:
        gradient = AttentionGradient(op.scale, op.causal, bias_gradient=any(wanted[3:]))
        found = gradient.apply(by_out, q, k, v, *y, *bias)
        parts[: len(found)] = found
    if by_log_sums is not None:
        by_scores = _softmax(op.scores(q, k, *bias)) * by_log_sums
        for index, part in zip(
            (0, 1, 3), op.pull_back_scores(by_scores, q, k, *bias), strict=False
        ):
            parts[index] = part if (first := parts[index]) is None else first + part
    return parts


@register_batching(Attention)
def _batch_attention(op: Attention, *operands: Tensor, mapped: Sequence[bool]) -> list[Tensor]:
    examples = (x.type.with_shape(x.shape[m:]) for x, m in zip(operands, mapped, strict=True))
    results = zip(op.apply(*first_mapped(operands, mapped)), op.infer(*examples), strict=True)
    return [y.reshape(y.shape[0], *example.shape) for y, example in results]


@register_batching(AttentionGradient)
def _batch_attention_gradient(op: AttentionGradient, *operands: Tensor) -> list[Tensor]:
    found = op.apply(*aligned(operands, [True] * len(operands)))
    _, q, k, v, _, _, *bias = operands
    return [dx.reshape(x.shape) for dx, x in zip(found, (q, k, v, *bias), strict=False)]


def causal_mask(q: Tensor, k: Tensor) -> Tensor:
    """(queries, keys), true where the key does not come after the query."""
    return arange(q.shape[-2])[:, None] >= arange(k.shape[-2])


def _softmax(scores: Tensor) -> Tensor:
    return Softmax(scores.ndim - 1)(scores)
