"""Activation functions."""

from __future__ import annotations

from gradir import ops
from gradir.ir import Tensor, TensorLike
from gradir.ir.types import normalize_axis
from gradir.ops.activation import LogSoftmax, Relu, Softmax


def relu(features: TensorLike) -> Tensor:
    """max(features, 0). The slope at 0 is 0."""
    return Relu().of(features)


def softmax(logits: TensorLike, axis: int | None = None) -> Tensor:
    """Normalised exponentials along `axis`, by default the last."""
    x = ops.as_tensor(logits)
    return Softmax(normalize_axis(-1 if axis is None else axis, x.ndim))(x)


def log_softmax(logits: TensorLike, axis: int | None = None) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    x = ops.as_tensor(logits)
    return LogSoftmax(normalize_axis(-1 if axis is None else axis, x.ndim))(x)
