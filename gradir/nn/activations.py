"""Activation functions, and dropout."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import DimLike, Tensor, TensorLike, as_dim
from gradir.ir.types import normalize_axis
from gradir.ops import nonlinear, random
from gradir.ops.activation import LogSoftmax, Relu, Softmax

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def relu(features: TensorLike) -> Tensor:
    """max(features, 0). The slope at 0 is 0."""
    return Relu().of(features)


def relu6(features: TensorLike) -> Tensor:
    """`features` limited to [0, 6]. The slope at both limits is 0."""
    return ops.minimum(6, relu(features))


def leaky_relu(features: TensorLike, alpha: float | Tensor = 0.2) -> Tensor:
    """`features` where positive, else `alpha` times them. The slope at 0 is `alpha`."""
    if isinstance(alpha, Tensor):
        x, alpha = ops.as_operands(features, alpha)
        return ops.where(x > 0, x, x * alpha)
    return nonlinear.leaky_relu(features, alpha)


def elu(features: TensorLike) -> Tensor:
    """`features` where positive, else exp(features) - 1."""
    return nonlinear.elu(features)


def selu(features: TensorLike) -> Tensor:
    """The self-normalising variant of `elu`. The slope at 0 is that of the positive side."""
    x = ops.as_tensor(features)
    return (ops.maximum(x, 0) + (ops.exp(-relu(-x)) - 1) * _SELU_ALPHA) * _SELU_SCALE


def softplus(features: TensorLike) -> Tensor:
    """log(1 + exp(features)), without overflow."""
    return nonlinear.softplus(features)


def gelu(features: TensorLike, approximate: bool = False) -> Tensor:
    """`features` times the normal distribution function, or its approximation by tanh."""
    return nonlinear.gelu(features, approximate)


def silu(features: TensorLike, beta: float = 1.0) -> Tensor:
    """features * sigmoid(beta * features), also known as swish."""
    return nonlinear.silu(features, beta)


def softmax(logits: TensorLike, axis: int | None = None) -> Tensor:
    """Normalised exponentials along `axis`, by default the last."""
    x = ops.as_tensor(logits)
    return Softmax(normalize_axis(-1 if axis is None else axis, x.ndim))(x)


def log_softmax(logits: TensorLike, axis: int | None = None) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    x = ops.as_tensor(logits)
    return LogSoftmax(normalize_axis(-1 if axis is None else axis, x.ndim))(x)


def dropout(
    x: TensorLike,
    *,
    rate: float,
    noise_shape: Sequence[DimLike | None] | None = None,
    seed: int | None = None,
) -> Tensor:
    """Zero a share `rate` of `x`, and scale the rest by 1 / (1 - rate).

    Every call and every run of a session has a mask of its own, which the saved state determines.
    The mask has `noise_shape`, in which None stands for the size of `x`, and broadcasts.
    """
    x = ops.as_tensor(x)
    if noise_shape is None:
        return random.dropout(x, rate, seed=seed)
    axes = enumerate(noise_shape, -len(noise_shape))
    shape = [x.shape[normalize_axis(a, x.ndim)] if n is None else as_dim(n) for a, n in axes]
    return random.dropout(x, rate, tuple(shape), seed)
