"""Layers own their parameters, and can be applied any number of times."""

from __future__ import annotations

import zlib

import numpy as np
from numpy.typing import DTypeLike

from gradir import ops
from gradir.ir import Array, Tensor, scope
from gradir.ir.origin import scoped_name
from gradir.nn.convolution import conv2d


class Layer:
    """Its parameters are named `<scope>/<name>/<role>`, and are seeded by that name."""

    def __init__(self, name: str, dtype: DTypeLike) -> None:
        self.name = name
        self._prefix, self._dtype = scoped_name(name), dtype

    def _parameter(self, role: str, value: Array) -> Tensor:
        with scope(self.name):
            return ops.parameter(f"{self._prefix}/{role}", value, self._dtype)

    def _state(self, role: str, value: Array) -> Tensor:
        with scope(self.name):
            return ops.state(f"{self._prefix}/{role}", value, self._dtype)

    def _he_normal(self, *shape: int) -> Array:
        generator = np.random.default_rng(zlib.crc32(self._prefix.encode()))
        return generator.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape)


class Dense(Layer):
    def __init__(
        self,
        name: str,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(name, dtype)
        self.kernel = self._parameter("kernel", self._he_normal(in_features, out_features))
        self.bias = self._parameter("bias", np.zeros(out_features)) if use_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            y = x @ self.kernel
            return y if self.bias is None else y + self.bias


class Conv2d(Layer):
    def __init__(
        self,
        name: str,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        strides: int = 1,
        rate: int = 1,
        padding: str = "SAME",
        use_bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(name, dtype)
        self.strides, self.rate, self.padding = strides, rate, padding
        self.kernel = self._parameter(
            "kernel", self._he_normal(kernel_size, kernel_size, in_channels, out_channels)
        )
        self.bias = self._parameter("bias", np.zeros(out_channels)) if use_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            y = conv2d(x, self.kernel, self.strides, self.padding, dilations=self.rate)
            return y if self.bias is None else y + self.bias


class BatchNorm(Layer):
    def __init__(
        self,
        name: str,
        channels: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(name, dtype)
        self.momentum, self.epsilon = momentum, epsilon
        self.gamma = self._parameter("gamma", np.ones(channels))
        self.beta = self._parameter("beta", np.zeros(channels))
        self.moving_mean = self._state("moving_mean", np.zeros(channels))
        self.moving_variance = self._state("moving_variance", np.ones(channels))

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            if not training:
                scale = self.gamma / ops.sqrt(self.moving_variance + self.epsilon)
                return x * scale + (self.beta - self.moving_mean * scale)
            axes = range(x.ndim - 1)
            mean = x.mean(axes, keepdims=True)
            centered = x - mean
            variance = ops.square(centered).mean(axes, keepdims=True)
            y = centered * (self.gamma / ops.sqrt(variance + self.epsilon)) + self.beta
            for average, value in [(self.moving_mean, mean), (self.moving_variance, variance)]:
                moved = average * self.momentum + value.reshape(-1) * (1 - self.momentum)
                y = ops.assign(average, moved, carrier=y)
            return y
