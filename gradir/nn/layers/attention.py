"""Multi-head attention."""

from __future__ import annotations

from numpy.typing import DTypeLike

from gradir import ops
from gradir.ir import OptionError, ShapeError, Tensor, scope
from gradir.ir.options import require_count
from gradir.nn import initializers
from gradir.nn.attending import attention
from gradir.nn.layers.base import Layer
from gradir.nn.layers.linear import Dense
from gradir.ops.random import checked_rate


class MultiHeadAttention(Layer):
    """`attention` in `heads` projections of (..., length, width), joined by one more."""

    def __init__(
        self,
        name: str,
        width: int,
        heads: int,
        *,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        if require_count("width", width) % require_count("heads", heads):
            raise OptionError(f"cannot split a width of {width} among {heads} heads")
        self.heads, self.dropout_rate = heads, checked_rate(dropout_rate)
        glorot = initializers.glorot_uniform
        with self.building():
            self.query, self.key, self.value, self.output = (
                Dense(role, width, width, use_bias=use_bias, kernel_initializer=glorot)
                for role in ("query", "key", "value", "output")
            )

    def __call__(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        training: bool,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        """`x` attends to `context`, or to itself.

        `mask` broadcasts to (..., queries, keys) for all heads, or has a head axis before those.
        """
        context = x if context is None else context
        with scope(self.name):
            if x.ndim < 2 or context.ndim != x.ndim:
                raise ShapeError(f"{x.type} and {context.type} must be (..., length, width)")
            if mask is not None and 2 < mask.ndim <= x.ndim:
                mask = ops.expand_dims(mask, -3)
            heads = attention(
                self._split(self.query(x)),
                self._split(self.key(context)),
                self._split(self.value(context)),
                mask=mask,
                causal=causal,
                dropout_rate=self.dropout_rate if training else 0.0,
            )
            joined = ops.swapaxes(heads, -2, -3)
            return self.output(joined.reshape(*joined.shape[:-2], x.shape[-1]))

    def _split(self, x: Tensor) -> Tensor:
        return ops.swapaxes(x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads), -2, -3)
