"""Scaled dot-product attention."""

from __future__ import annotations

import math

from gradir import ops
from gradir.ir import BOOL, ShapeError, Tensor, TensorLike
from gradir.ir.types import broadcast_shapes, require_kind
from gradir.nn.activations import dropout, softmax
from gradir.ops.products import MatMul


def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    *,
    mask: TensorLike | None = None,
    causal: bool = False,
    scale: float | None = None,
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
    factor = 1 / ops.sqrt(ops.constant(q.shape[-1], q.dtype)) if scale is None else scale
    scores = MatMul(transpose_b=True)(q * factor, k)
    allowed = ops.arange(q.shape[-2])[:, None] >= ops.arange(k.shape[-2]) if causal else None
    seeing = None
    if mask is not None:
        given = _checked_mask(mask, scores)
        if given.dtype == BOOL:
            allowed = given if allowed is None else allowed & given
            seeing = ops.any(allowed, -1, keepdims=True)
            allowed = allowed | ~seeing  # a row of -inf would give NaN
        else:
            scores = scores + given.astype(q.dtype)
    if allowed is not None:  # selecting on the small mask and adding beats selecting scores
        scores = scores + ops.where(allowed, ops.constant(0, q.dtype), -math.inf)
    result = dropout(softmax(scores), rate=dropout_rate) @ v
    return result if seeing is None else result * seeing.astype(q.dtype)


def _checked_mask(mask: TensorLike, scores: Tensor) -> Tensor:
    tensor = ops.as_tensor(mask)
    require_kind("mask attention with", tensor.type, "bf")
    if not tensor.ndim or broadcast_shapes("mask", scores.type, tensor.type) != scores.shape:
        raise ShapeError(f"the mask {tensor.type} does not fit the scores {scores.type}")
    return tensor
