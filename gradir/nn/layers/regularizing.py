"""Normalisation layers, and dropout."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from gradir import ops
from gradir.ir import FLOAT32, OptionError, Tensor, scope
from gradir.ir.options import require_count
from gradir.nn.activations import dropout
from gradir.nn.layers.base import Layer
from gradir.nn.normalization import fused_batch_norm, group_norm, layer_norm
from gradir.ops.random import checked_rate


class _Normalizing(Layer):
    """A scale `gamma` and an offset `beta` for each channel. Both are at least float32."""

    def __init__(self, name: str, channels: int, epsilon: float, dtype: DTypeLike | None) -> None:
        super().__init__(name, dtype=dtype)
        if not epsilon >= 0:
            raise OptionError(f"epsilon must not be negative, but is {epsilon!r}")
        self.epsilon, self.dtype = epsilon, np.promote_types(self.dtype, FLOAT32)
        self.gamma = self.parameter("gamma", (channels,), 1)
        self.beta = self.parameter("beta", (channels,), 0)


class BatchNorm(_Normalizing):
    """Training normalises by the batch, and moves the averages that inference normalises by."""

    def __init__(
        self,
        name: str,
        channels: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        data_format: str = "NHWC",
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, channels, epsilon, dtype)
        if not 0 <= momentum <= 1:
            raise OptionError(f"momentum must be in [0, 1], not {momentum!r}")
        self.momentum, self.data_format = momentum, data_format
        self.moving_mean = self.state("moving_mean", np.zeros(channels))
        self.moving_variance = self.state("moving_variance", np.ones(channels))

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            y, mean, variance = fused_batch_norm(
                *(x, self.gamma, self.beta, self.moving_mean, self.moving_variance),
                epsilon=self.epsilon,
                data_format=self.data_format,
                is_training=training,
                exponential_avg_factor=1 - self.momentum,
            )
            if training:
                y = ops.assign(self.moving_mean, mean, carrier=y)
                y = ops.assign(self.moving_variance, variance, carrier=y)
            return y


class LayerNorm(_Normalizing):
    """Normalises each vector along `axis`."""

    def __init__(
        self,
        name: str,
        features: int,
        *,
        axis: int = -1,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, features, epsilon, dtype)
        self.axis = axis

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            return layer_norm(x, self.gamma, self.beta, axis=self.axis, epsilon=self.epsilon)


class GroupNorm(_Normalizing):
    """Normalises each sample's `groups` runs of channels apart."""

    def __init__(
        self,
        name: str,
        channels: int,
        groups: int,
        *,
        epsilon: float = 1e-5,
        data_format: str = "NHWC",
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, channels, epsilon, dtype)
        if channels % require_count("groups", groups):
            raise OptionError(f"cannot split {channels} channels into {groups} equal groups")
        self.groups, self.data_format = groups, data_format

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            operands = x, self.groups, self.gamma, self.beta
            return group_norm(*operands, epsilon=self.epsilon, data_format=self.data_format)


class InstanceNorm(GroupNorm):
    """Normalises each channel of each sample apart."""

    def __init__(
        self,
        name: str,
        channels: int,
        *,
        epsilon: float = 1e-5,
        data_format: str = "NHWC",
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(
            name, channels, channels, epsilon=epsilon, data_format=data_format, dtype=dtype
        )


class Dropout(Layer):
    """`dropout` in training, and nothing in inference."""

    def __init__(self, name: str, rate: float, *, seed: int | None = None) -> None:
        super().__init__(name, seed=seed)
        self.rate = checked_rate(rate)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            return dropout(x, rate=self.rate, seed=self.seed) if training else x
