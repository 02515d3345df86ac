"""The determinant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradir.ir import (
    Array,
    Emitter,
    Op,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    register_batching,
    register_gradient,
)
from gradir.ir.types import require_kind
from gradir.ops.creation import arange
from gradir.ops.elementwise import where
from gradir.ops.gather import take
from gradir.ops.shape import swapaxes


@dataclass(frozen=True)
class Det(Op):
    """Of each matrix in the last two axes."""

    traits = Trait.FINITE_AT_ZERO

    def infer(self, x: TensorType) -> TensorType:
        require_kind("take the determinant of", x, "f")
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ShapeError(f"cannot take the determinant of {x}: it is not square")
        return x.with_shape(x.shape[:-2])

    def evaluate(self, x: Array) -> Any:
        return np.linalg.det(x.astype(np.float64))

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return emit.node("Det", x)


@register_gradient(Det, linear=True)
def _det_gradient(op: Det, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    # ONNX has no inverse. Cofactors need n^4 elements, but are right for singular matrices too.
    n, g = x.shape[-1], g[..., None, None]
    if n == 1:
        return (g,)
    cells, rest = arange(n), arange(n - 1)
    others = where(rest < cells[:, None], rest, rest + 1)
    minors = swapaxes(take(take(x, others, -2), others, -1), -3, -2)
    signs = (1 - (cells[:, None] + cells) % 2 * 2).astype(x.dtype)
    return (g * signs * op(minors),)


@register_batching(Det)
def _batch_det(op: Det, x: Tensor) -> Tensor:
    return op(x)
