"""A densely connected stack of atrous convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import DTypeLike

from gradir import nn
from gradir.ir import Tensor, scope

RATES = (1, 1, 2, 2, 1, 4, 1, 2, 8, 1, 2, 1, 4, 2, 1, 2, 4, 1)


class DenseDilatedStack(nn.Layer):
    """NHWC images to features of the same shape: the sum of the input and every convolution.

    Each convolution reads dropout(layer_norm(relu(the sum so far))). Filters are 3 and 4 wide in
    turn, and 2 high for rates up to 2, else 1: a hard case for atrous fusion.
    """

    def __init__(
        self,
        name: str = "stack",
        *,
        channels: int = 32,
        rates: Sequence[int] = RATES,
        dropout_rate: float = 0.1,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        with self.building():
            self.units = [
                _Unit(f"layer_{index + 1}", channels, 3 + index % 2, rate, dropout_rate)
                for index, rate in enumerate(rates)
            ]

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            for unit in self.units:
                x = unit(x, training=training)
            return x


class _Unit(nn.Layer):
    def __init__(self, name: str, channels: int, width: int, rate: int, dropout: float) -> None:
        super().__init__(name)
        kernel_size = (2 if rate <= 2 else 1, width)
        with self.building():
            self.norm = nn.LayerNorm("norm", channels)
            self.dropout = nn.Dropout("dropout", dropout)
            self.conv = nn.Conv2d("conv", channels, channels, kernel_size, rate=rate)

    def __call__(self, total: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            return total + self.conv(self.dropout(self.norm(nn.relu(total)), training=training))
