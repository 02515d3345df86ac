"""Reductions and running sums under TensorFlow's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from gradir import ops
from gradir.ir import Axes, Tensor, TensorLike


class Reducer(Protocol):
    def __call__(
        self, input_tensor: TensorLike, axis: Axes = None, keepdims: bool = False
    ) -> Tensor: ...


def _reducer(name: str, function: Callable[..., Tensor]) -> Reducer:
    def reduce(input_tensor: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return function(input_tensor, axis=axis, keepdims=keepdims)

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"`gradir.{function.__name__}` with TensorFlow's arguments."
    return reduce


reduce_all = _reducer("reduce_all", ops.all)
reduce_any = _reducer("reduce_any", ops.any)
reduce_euclidean_norm = _reducer("reduce_euclidean_norm", ops.norm)
reduce_logsumexp = _reducer("reduce_logsumexp", ops.logsumexp)
reduce_max = _reducer("reduce_max", ops.max)
reduce_mean = _reducer("reduce_mean", ops.mean)
reduce_min = _reducer("reduce_min", ops.min)
reduce_prod = _reducer("reduce_prod", ops.prod)
reduce_std = _reducer("reduce_std", ops.std)
reduce_sum = _reducer("reduce_sum", ops.sum)
reduce_variance = _reducer("reduce_variance", ops.var)


def cumsum(x: TensorLike, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums. `exclusive` leaves out each element itself; `reverse` runs from the end."""
    return ops.cumsum(x, axis, exclusive=exclusive, reverse=reverse)
