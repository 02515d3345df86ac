"""Scaled dot-product attention."""

from __future__ import annotations

import math

from gradir import ops
from gradir.ir import BOOL, ShapeError, Tensor, TensorLike, TensorType
from gradir.ir.types import broadcast_shapes, require_kind
from gradir.nn.activations import dropout, softmax
from gradir.ops.attention import Attention, causal_mask
from gradir.ops.products import MatMul
from gradir.ops.random import checked_rate


def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    *,
    mask: TensorLike | None = None,
    causal: bool = False,
    scale: float | Tensor | None = None,
    dropout_rate: float = 0.0,
) -> Tensor:
    """softmax(scale * query @ key.T) @ value, on (..., length, features). Leading axes broadcast.

    `mask` broadcasts to (..., queries, keys). A boolean one is true where a query may look, and a
    query that may look nowhere gives zeros; a float one is added to the scores. With `causal`,
    query i sees keys 0 to i. `scale` defaults to 1 / sqrt(features).
    """
    q, k, v = ops.as_operands(query, key, value)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            f"the query {q.type}, key {k.type} and value {v.type} do not fit",
            hint="query and key share their last size; key and value share the one before",
        )
    if scale is None and not isinstance(q.shape[-1], int):
        q, scale = q / ops.sqrt(ops.constant(q.shape[-1], q.dtype)), 1
    scale = 1 / math.sqrt(max(int(q.shape[-1]), 1)) if scale is None else scale
    if isinstance(scale, Tensor):
        q, scale = q * scale, 1
    bias: list[Tensor] = []
    seeing = None
    if mask is not None:
        given = _checked_mask(mask, MatMul(transpose_b=True).infer(q.type, k.type))
        if given.dtype == BOOL:
            allowed = causal_mask(q, k) & given if causal else given
            seeing = ops.any(allowed, -1, keepdims=True)
            allowed = allowed | ~seeing  # a row of -inf would give NaN
            given, causal = ops.where(allowed, ops.constant(0, q.dtype), -math.inf), False
        bias = [given]
    op = Attention(float(scale), bool(causal))
    if checked_rate(dropout_rate):
        probabilities = softmax(op.scores(q, k, *bias)).astype(v.dtype)
        result = dropout(probabilities, rate=dropout_rate) @ v
    else:
        result, _ = op.apply(q, k, v, *bias)
    return result if seeing is None else result * seeing.astype(q.dtype)


def _checked_mask(mask: TensorLike, scores: TensorType) -> Tensor:
    tensor = ops.as_tensor(mask)
    require_kind("mask attention with", tensor.type, "bf")
    if not tensor.ndim or broadcast_shapes("mask", scores, tensor.type) != scores.shape:
        raise ShapeError(f"the mask {tensor.type} does not fit the scores {scores}")
    return tensor
