"""Pooling over the spatial axes of channels-first data, (N, C, *space)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gradir.ir import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    Composite,
    Emitter,
    Op,
    Shape,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    product,
    register_batching,
    register_gradient,
)
from gradir.ir.dims import max_dim
from gradir.ir.types import require_kind
from gradir.ops.arithmetic import clip
from gradir.ops.batch_axis import on_merged_examples
from gradir.ops.convolution import ConvInputGradient
from gradir.ops.creation import arange
from gradir.ops.gather import IndexInExample, ScatterAdd, take
from gradir.ops.shape import broadcast_to, full, ones, zeros
from gradir.ops.slicing import Pads, Slice, pad, pad_or_crop
from gradir.ops.window import PLANE_PADS, Window


@dataclass(frozen=True)
class Pool(Op):
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        require_kind("pool", x, "f")
        if x.ndim != self.window.ndim + 2:
            raise ShapeError(f"cannot pool {x} over {self.window.ndim} axes")
        return x.with_shape(x.shape[:2] + self.window.output_size(x.shape[2:]))

    @property
    def _unpadded(self) -> Window:
        return replace(self.window, pads=((0, 0),) * self.window.ndim)

    @property
    def _kernel_pads(self) -> bool:
        """Whether onnxruntime's pools accept the padding as an attribute."""
        axes = zip(self.window.pads, self.window.kernel, strict=True)
        return all(isinstance(amount, int) and 0 <= amount < k for p, k in axes for amount in p)

    def _geometry(self) -> dict[str, Any]:
        window = self.window
        pads = [pair[side] for side in (0, 1) for pair in window.pads]
        geometry = {"kernel_shape": window.kernel, "strides": window.strides, "pads": pads}
        return geometry | ({"dilations": window.dilations} if window.is_dilated else {})

    def _windows(self, x: Array, fill: float) -> Array:
        """The cells of each window, in row-major order along a new first axis."""
        size = [int(n) for n in self.window.output_size(x.shape[2:])]
        pads = np.array(PLANE_PADS + self.window.pads)
        padded = np.pad(x, np.maximum(pads, 0), constant_values=fill)
        padded = padded[tuple(slice(start, None) for start in np.maximum(-pads[:, 0], 0))]
        return np.stack([padded[cells] for _, cells in self.window.taps(size)])

    def _pad_with_lowest(self, x: Tensor) -> Tensor:
        grow = [(max_dim(a, 0), max_dim(b, 0)) for a, b in self.window.pads]
        border = pad(zeros(x.shape[2:], x.dtype), grow, constant_values=-math.inf)
        crop = [(a - c, b - d) for (a, b), (c, d) in zip(self.window.pads, grow, strict=True)]
        return pad_or_crop(x, PLANE_PADS + self.window.pads) + pad_or_crop(border, crop)


class MaxPool(Pool):
    """Padding never wins."""

    traits = Trait.EXACT

    def evaluate(self, x: Array) -> Any:
        return self._windows(x, -math.inf).max(0)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        if self._kernel_pads:
            return emit.node("MaxPool", x, **self._geometry())
        return emit.inline(lambda x: MaxPool(self._unpadded)(self._pad_with_lowest(x)), x)


@register_gradient(MaxPool, linear=True)
def _max_pool_gradient(op: MaxPool, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (scatter_flat(g, ArgMaxPool(op.window)(x), x.shape),)


class ArgMaxPool(Pool):
    """Where in the flattened operand the first maximum of each window lies.

    It stands apart from `MaxPool` because onnxruntime pools 15 times faster without indices.
    """

    def infer(self, x: TensorType) -> TensorType:
        return super().infer(x).with_dtype(INT64)

    def evaluate(self, x: Array) -> Array:
        values = self._windows(x, -math.inf)
        positions = self._windows(np.arange(x.size).reshape(x.shape), -1)
        is_best = (values == values.max(0)) | np.isnan(values)
        first = np.argmax(is_best & (positions >= 0), 0, keepdims=True)
        result: Array = np.take_along_axis(positions, first, 0)[0]
        return result

    def to_onnx(self, emit: Emitter, x: str) -> str:
        if self._kernel_pads:
            return emit.multi_node("MaxPool", 2, x, **self._geometry())[1]
        return emit.inline(self._after_padding, x)

    def _after_padding(self, x: Tensor) -> Tensor:
        # In a window of nothing but -inf the padding ties, and then stands for the nearest cell.
        positions = arange(x.size).reshape(x.shape)
        for axis, (before, after) in enumerate(self.window.pads, 2):
            cells = arange(x.shape[axis] + before + after) - before
            positions = take(positions, clip(cells, 0, x.shape[axis] - 1), axis)
        return take(positions, ArgMaxPool(self._unpadded)(self._pad_with_lowest(x)))


@register_batching(ArgMaxPool)
def _batch_argmax_pool(op: ArgMaxPool, x: Tensor) -> Tensor:
    return IndexInExample(product(x.shape[1:]))(on_merged_examples(op, x))


@dataclass(frozen=True)
class ChannelsLastIndex(Composite):
    """From `ArgMaxPool`'s index to TensorFlow's, for an operand of spatial `size`.

    That one counts through an image with the channels last, or through the whole batch of them.
    """

    size: Shape
    includes_batch: bool

    def infer(self, indices: TensorType) -> TensorType:
        return indices

    def expand(self, indices: Tensor) -> Tensor:
        batch, channels = indices.shape[:2]
        image = product(self.size) * channels
        n = arange(batch).reshape(batch, 1, *[1] * len(self.size))
        c = arange(channels).reshape(channels, *[1] * len(self.size))
        # Each index lies in its own plane, so converting it needs no division.
        shift = c - (n * channels + c) * image
        return indices * channels + (shift + n * image if self.includes_batch else shift)


class AveragePool(Pool, Composite):
    """The padding counts, as zeros."""

    traits = Trait.BOUNDED

    def expand(self, x: Tensor) -> Tensor:
        window, shape = self.window, self.infer(x.type).shape
        padded = pad_or_crop(x, PLANE_PADS + window.pads)
        starts = [np.multiply(tap, window.dilations).tolist() for tap in np.ndindex(*window.kernel)]
        taps = [Slice((0, 0, *start), shape, (1, 1, *window.strides))(padded) for start in starts]
        total: Tensor = reduce(add, taps)
        return total / len(taps)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        # cuDNN pools neither with dilation nor with uneven padding.
        if emit.type_of(x).dtype == FLOAT64 or self.window.is_dilated:
            return emit.inline(self.expand, x)
        if self._kernel_pads and all(before == after for before, after in self.window.pads):
            return emit.node("AveragePool", x, count_include_pad=1, **self._geometry())
        pads = PLANE_PADS + self.window.pads
        return emit.inline(lambda x: AveragePool(self._unpadded)(pad_or_crop(x, pads)), x)


@register_gradient(AveragePool, linear=True)
def _average_pool_gradient(op: AveragePool, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    window, size = op.window, x.shape[2:]
    share = 1 / math.prod(window.kernel)
    if not window.is_strided:
        axes = zip(window.extents, window.pads, strict=True)
        mirrored = tuple((extent - 1 - a, extent - 1 - b) for extent, (a, b) in axes)
        return (AveragePool(replace(window, pads=mirrored))(g),)
    if window.strides == window.kernel == window.extents:
        tiles = Upsample(window.kernel)(g * share)
        ends = zip(window.pads, size, tiles.shape[2:], strict=True)
        return (pad_or_crop(tiles, [*PLANE_PADS, *((-a, n + a - m) for (a, _), n, m in ends)]),)
    planes = g.reshape(product(g.shape[:2]), 1, *g.shape[2:])
    box = full((1, 1, *window.kernel), share, g.dtype)
    return (ConvInputGradient(window, 1, size)(planes, box).reshape(x.shape),)


@dataclass(frozen=True)
class Upsample(Composite):
    """Each cell becomes a block of `factors` copies."""

    traits = Trait.EXACT
    factors: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(n * k for n, k in zip(x.shape, (1, 1, *self.factors), strict=True))

    def expand(self, x: Tensor) -> Tensor:
        axes = list(zip(x.shape, (1, 1, *self.factors), strict=True))
        cells = x.reshape([size for n, _ in axes for size in (n, 1)])
        blocks = broadcast_to(cells, [size for pair in axes for size in pair])
        return blocks.reshape(self.infer(x.type).shape)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        if emit.type_of(x).dtype not in (FLOAT16, FLOAT32):
            return emit.inline(self.expand, x)
        scales = emit.constant((1, 1, *self.factors), FLOAT32)
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return emit.node("Resize", x, "", scales, mode="nearest", **rounding)


@register_gradient(Upsample, linear=True)
def _upsample_gradient(op: Upsample, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    ndim = len(op.factors)
    blocks = Window(op.factors, op.factors, (1,) * ndim, ((0, 0),) * ndim)
    return (AveragePool(blocks)(g) * math.prod(op.factors),)


register_batching(MaxPool, AveragePool, Upsample)(on_merged_examples)


def max_pool(x: Tensor, window: Window) -> Tensor:
    """The greatest cell of each window. The gradient goes to the first in row-major order."""
    return MaxPool(window)(x)


def argmax_pool(x: Tensor, window: Window) -> Tensor:
    """The index in `x.reshape(-1)` of the cell that `max_pool` picks."""
    return ArgMaxPool(window)(x)


def average_pool(x: Tensor, window: Window, counted: Pads | None = None) -> Tensor:
    """The mean of each window, over its real cells and the `counted` part of the padding."""
    y = AveragePool(window)(x)
    counted = counted or ((0, 0),) * window.ndim
    if counted == window.pads:
        return y
    axes = list(zip(x.shape[2:], window.pads, counted, strict=True))
    cells = ones((1, 1, *(n + c + d for n, _, (c, d) in axes)), x.dtype)
    ignored = tuple((a - c, b - d) for _, (a, b), (c, d) in axes)
    return y / AveragePool(replace(window, pads=ignored))(cells)


def scatter_flat(updates: Tensor, indices: Tensor, shape: Shape) -> Tensor:
    """Zeros of `shape`, to which each update is added at its index in the flattened result."""
    return ScatterAdd(0, product(shape))(updates.reshape(-1), indices.reshape(-1)).reshape(shape)
