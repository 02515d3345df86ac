"""Layers that multiply by a kernel: dense, convolutions and embeddings."""

from __future__ import annotations

from numpy.typing import DTypeLike

from gradir.ir import OptionError, ShapeError, Tensor, scope
from gradir.ir.options import require_count
from gradir.nn import initializers
from gradir.nn.convolution import bias_add, conv2d, conv2d_transpose
from gradir.nn.formats import Format, Padding, PerAxis
from gradir.nn.layers.base import Initial, Layer
from gradir.nn.lookup import embedding_lookup


class Dense(Layer):
    """x @ kernel + bias, along the last axis."""

    def __init__(
        self,
        name: str,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        kernel_initializer: Initial = initializers.he_normal,
        bias_initializer: Initial = 0,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        self.kernel = self.parameter("kernel", (in_features, out_features), kernel_initializer)
        self.bias = self.parameter("bias", (out_features,), bias_initializer) if use_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            y = x @ self.kernel
            return y if self.bias is None else y + self.bias


class Conv2d(Layer):
    """`conv2d` and a bias. `rate` dilates the kernel; a group for each channel is depthwise."""

    def __init__(
        self,
        name: str,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        strides: PerAxis = 1,
        rate: PerAxis = 1,
        padding: Padding = "SAME",
        groups: int = 1,
        use_bias: bool = True,
        data_format: str = "NHWC",
        kernel_initializer: Initial = initializers.he_normal,
        bias_initializer: Initial = 0,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        self.in_channels = require_count("in_channels", in_channels)
        self.out_channels = require_count("out_channels", out_channels)
        self.groups = require_count("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise OptionError(
                f"{groups} groups must divide {in_channels} and {out_channels} channels"
            )
        self.data_format, self.padding = data_format, padding
        self._format = Format.named(data_format, 4)
        self.strides = self._format.per_axis("strides", strides)
        self.rate = self._format.per_axis("rate", rate)
        self.kernel_size = self._format.per_axis("kernel_size", kernel_size)
        shape = (*self.kernel_size, *self._kernel_channels())
        self.kernel = self.parameter("kernel", shape, kernel_initializer)
        self.bias = self.parameter("bias", (out_channels,), bias_initializer) if use_bias else None

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            # `conv2d` would take a multiple of the channels for more groups.
            if x.shape[Format.of(x, self.data_format, [4]).channel_axis] != self.in_channels:
                raise ShapeError(
                    f"the layer takes {self.in_channels} channels in {self.data_format}, "
                    f"not {x.type}"
                )
            y = self._convolve(x)
            return y if self.bias is None else bias_add(y, self.bias, self.data_format)

    def _kernel_channels(self) -> tuple[int, int]:
        return self.in_channels // self.groups, self.out_channels

    def _convolve(self, x: Tensor) -> Tensor:
        return conv2d(x, self.kernel, self.strides, self.padding, self.data_format, self.rate)


class Conv2dTranspose(Conv2d):
    """`conv2d_transpose` and a bias. With "SAME" padding, the size is multiplied by `strides`."""

    def _kernel_channels(self) -> tuple[int, int]:
        return self.out_channels // self.groups, self.in_channels

    def _convolve(self, x: Tensor) -> Tensor:
        form, shape = self._format, list(x.shape)
        size = [n * stride for n, stride in zip(x.shape[form.space], self.strides, strict=True)]
        if str(self.padding).upper() != "SAME":
            window = form.window(tuple(size), self.kernel_size, 1, self.padding, self.rate)
            axes = zip(size, window.extents, self.strides, window.pads, strict=True)
            size = [n + max(extent - stride, 0) - sum(pads) for n, extent, stride, pads in axes]
        shape[form.space], shape[form.channel_axis] = size, self.out_channels
        return conv2d_transpose(
            x, self.kernel, shape, self.strides, self.padding, self.data_format, self.rate
        )


class Embedding(Layer):
    """A vector of `features` for each id below `count`."""

    def __init__(
        self,
        name: str,
        count: int,
        features: int,
        *,
        initializer: Initial = initializers.normal(1.0),  # noqa: B008 - a function has no state
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        self.table = self.parameter("table", (count, features), initializer)

    def __call__(self, ids: Tensor) -> Tensor:
        with scope(self.name):
            return embedding_lookup(self.table, ids)
