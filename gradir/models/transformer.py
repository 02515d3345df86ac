"""A transformer encoder (Vaswani et al., 2017), with normalisation before each part."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from gradir import nn, ops
from gradir.ir import Dim, ShapeError, Tensor, scope


class TransformerEncoder(nn.Layer):
    """(batch, length, width) features to the same shape.

    With a `vocabulary`, the input is (batch, length) token ids, which are embedded and given
    sinusoidal positions. The feed-forward part has `hidden` features, by default 4 * `width`.
    """

    def __init__(
        self,
        name: str = "encoder",
        *,
        layers: int = 4,
        width: int = 256,
        heads: int = 4,
        hidden: int | None = None,
        vocabulary: int | None = None,
        dropout_rate: float = 0.1,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        self.width = width
        with self.building():
            self.embedding = None
            if vocabulary is not None:
                self.embedding = nn.Embedding("embedding", vocabulary, width)
            self.blocks = [
                _Block(f"layer_{index + 1}", width, heads, hidden or 4 * width, dropout_rate)
                for index in range(layers)
            ]
            self.norm = nn.LayerNorm("norm", width)

    def __call__(
        self, x: Tensor, *, training: bool, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """`mask` is (batch, length), and false at padding. With `causal`, no token looks ahead."""
        with scope(self.name):
            if x.ndim != (3 if self.embedding is None else 2):
                raise ShapeError(
                    f"cannot encode {x.type}",
                    hint="give (batch, length, width), or with a vocabulary (batch, length) ids",
                )
            if mask is not None and mask.shape != x.shape[:2]:
                raise ShapeError(f"the mask {mask.type} must have the batch and length of {x.type}")
            if self.embedding is not None:
                x = self.embedding(x) + _positions(x.shape[1], self.width).astype(self.dtype)
            keys = None if mask is None else mask.astype(bool)[:, None]
            for block in self.blocks:
                x = block(x, training=training, mask=keys, causal=causal)
            return self.norm(x)


class _Block(nn.Layer):
    def __init__(self, name: str, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__(name)
        glorot = nn.initializers.glorot_uniform
        with self.building():
            self.attention_norm = nn.LayerNorm("attention_norm", width)
            self.attention = nn.MultiHeadAttention("attention", width, heads)
            self.feed_forward_norm = nn.LayerNorm("feed_forward_norm", width)
            self.expand = nn.Dense("expand", width, hidden, kernel_initializer=glorot)
            self.contract = nn.Dense("contract", hidden, width, kernel_initializer=glorot)
            self.dropout = nn.Dropout("dropout", dropout)

    def __call__(self, x: Tensor, *, training: bool, mask: Tensor | None, causal: bool) -> Tensor:
        with scope(self.name):
            y = self.attention(self.attention_norm(x), training=training, mask=mask, causal=causal)
            x = x + self.dropout(y, training=training)
            y = self.contract(nn.gelu(self.expand(self.feed_forward_norm(x))))
            return x + self.dropout(y, training=training)


def _positions(length: Dim, width: int) -> Tensor:
    """Sines on the even features and cosines on the odd ones, at falling frequencies."""
    features = np.arange(width)
    frequencies = 10000.0 ** -(features // 2 * 2 / width)
    angles = ops.arange(length).astype("float32")[:, None] * frequencies
    return ops.sin(angles + features % 2 * np.pi / 2)
