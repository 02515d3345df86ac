"""The convolution trio, in ONNX's layout: data (N, C, *space), filters (O, C / groups, *kernel).

The three ops are the partial derivatives of one trilinear form in x, w and the output's gradient,
so each one's gradients are the other two.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gradir.ir import (
    Array,
    Emitter,
    Op,
    Shape,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    register_gradient,
)
from gradir.ir.types import common_dtype, require_kind
from gradir.ops.shape import swapaxes
from gradir.ops.slicing import Pad, Pads
from gradir.ops.window import PLANE_PADS, Window


@dataclass(frozen=True)
class Convolution(Op):
    """What the three ops share: the forward convolution's window and groups."""

    traits = Trait.CONTRACTS
    window: Window
    groups: int

    def _check(self, a: TensorType, b: TensorType) -> None:
        common_dtype("convolve", a, b)
        require_kind("convolve", a, "f")
        if not a.ndim == b.ndim == self.window.ndim + 2:
            raise ShapeError(f"cannot convolve {a} with {b} over {self.window.ndim} axes")

    def _check_gradient(self, g: TensorType, size: Shape) -> None:
        expected = self.window.output_size(size)
        pairs = zip(g.shape[2:], expected, strict=True)
        if any(isinstance(given - n, int) and given != n for given, n in pairs):
            raise ShapeError(f"an input of size {size} convolves to {expected}, not to that of {g}")

    def _by_group(self, array: Array, axis: int) -> Array:
        return array.reshape(*array.shape[:axis], self.groups, -1, *array.shape[axis + 1 :])

    def _padded_by_group(self, x: Array) -> Array:
        return self._by_group(Pad(PLANE_PADS + self.window.pads).evaluate(x), 1)


@dataclass(frozen=True)
class Conv(Convolution):
    """y from x and w."""

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        self._check(x, w)
        uneven = isinstance(w.shape[0], int) and w.shape[0] % self.groups
        if x.shape[1] != w.shape[1] * self.groups or w.shape[2:] != self.window.kernel or uneven:
            raise ShapeError(
                f"cannot convolve {x} with the filter {w} in {self.groups} group(s): "
                "their channels do not fit"
            )
        return x.with_shape((x.shape[0], w.shape[0], *self.window.output_size(x.shape[2:])))

    def evaluate(self, x: Array, w: Array) -> Array:
        size = [int(n) for n in self.window.output_size(x.shape[2:])]
        padded, filters = self._padded_by_group(x), self._by_group(w, 0)
        y = sum(_mix(filters[tap], padded[cells]) for tap, cells in self.window.taps(size))
        return np.reshape(y, (len(x), len(w), *size))

    def to_onnx(self, emit: Emitter, x: str, w: str) -> str:
        window = self.window
        return _emit_conv(emit, x, w, window.pads, window.strides, window.dilations, self.groups)


@register_gradient(Conv, linear=True)
def _conv_gradient(op: Conv, g: Tensor, y: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    dx = ConvInputGradient(op.window, op.groups, x.shape[2:])(g, w)
    return dx, ConvFilterGradient(op.window, op.groups)(x, g)


@dataclass(frozen=True)
class ConvInputGradient(Convolution):
    """dx, of spatial `size`, from dy and w. This is the transposed convolution."""

    size: Shape

    def infer(self, g: TensorType, w: TensorType) -> TensorType:
        self._check(g, w)
        self._check_gradient(g, self.size)
        if g.shape[1] != w.shape[0]:
            raise ShapeError(f"cannot convolve {g} transposed with {w}: their channels do not fit")
        return g.with_shape((g.shape[0], w.shape[1] * self.groups, *self.size))

    def evaluate(self, g: Array, w: Array) -> Array:
        pads = self.window.pads
        size = [int(n + sum(pair)) for n, pair in zip(self.size, pads, strict=True)]
        dx = np.zeros((len(g), w.shape[1] * self.groups, *size), g.dtype)
        grouped, filters = self._by_group(g, 1), self._by_group(w, 0)
        for tap, cells in self.window.taps(g.shape[2:]):
            self._by_group(dx, 1)[cells] += _mix(filters[tap].mT, grouped)
        return Pad(PLANE_PADS + tuple((-before, -after) for before, after in pads)).evaluate(dx)

    def to_onnx(self, emit: Emitter, g: str, w: str) -> str:
        # CUDA takes only symmetric pads here, so the rest is cut off or added afterwards.
        window, g_type = self.window, emit.type_of(g)
        symmetric, rest = [], []
        for axis, (before, _) in enumerate(window.pads):
            reach = (g_type.shape[2 + axis] - 1) * window.strides[axis] + window.extents[axis]
            after = reach - before - self.size[axis]
            both = min(before, after) if isinstance(before, int) and isinstance(after, int) else 0
            symmetric.append(max(both, 0))
            rest.append((symmetric[-1] - before, symmetric[-1] - after))
        full = emit.node(
            "ConvTranspose",
            g,
            w,
            pads=symmetric * 2,
            strides=window.strides,
            dilations=window.dilations,
            group=self.groups,
        )
        return Pad(PLANE_PADS + tuple(rest)).to_onnx(emit, full)


@register_gradient(ConvInputGradient, linear=True)
def _input_gradient_gradient(
    op: ConvInputGradient, g: Tensor, dx: Tensor, dy: Tensor, w: Tensor
) -> tuple[Tensor, Tensor]:
    by_dy = Conv(op.window, op.groups)(g, w).reshape(dy.shape)
    return by_dy, ConvFilterGradient(op.window, op.groups)(g, dy)


@dataclass(frozen=True)
class ConvFilterGradient(Convolution):
    """dw from x and dy."""

    def infer(self, x: TensorType, g: TensorType) -> TensorType:
        self._check(x, g)
        self._check_gradient(g, x.shape[2:])
        return x.with_shape((g.shape[1], x.shape[1] // self.groups, *self.window.kernel))

    def evaluate(self, x: Array, g: Array) -> Array:
        padded = self._padded_by_group(x)
        rows = g.reshape(len(g), self.groups, g.shape[1] // self.groups, -1)
        dw = np.zeros((g.shape[1], padded.shape[2], *self.window.kernel), x.dtype)
        for tap, cells in self.window.taps(g.shape[2:]):
            met = padded[cells].reshape(*padded.shape[:3], -1)
            self._by_group(dw, 0)[tap] = (rows @ met.mT).sum(0)
        return dw

    def to_onnx(self, emit: Emitter, x: str, g: str) -> str:
        # dy slides over x, with batch and channels, and strides and dilations, swapped.
        window, size, output_size = (
            self.window,
            emit.type_of(x).shape[2:],
            emit.type_of(g).shape[2:],
        )
        axes = zip(size, output_size, window.strides, window.extents, window.pads, strict=True)
        pads = tuple(
            (a, (m - 1) * stride + extent - n - a) for n, m, stride, extent, (a, _) in axes
        )
        swap = [1, 0, *range(2, window.ndim + 2)]
        images, kernel = (
            emit.inline(self._channels_as_batch, x),
            emit.node("Transpose", g, perm=swap),
        )
        dw = _emit_conv(emit, images, kernel, pads, window.dilations, window.strides, self.groups)
        return emit.node("Transpose", dw, perm=swap)

    def _channels_as_batch(self, x: Tensor) -> Tensor:
        if self.groups == 1:
            return swapaxes(x, 0, 1)
        batch, channels, *size = x.shape
        by_group = x.reshape(batch, self.groups, channels // self.groups, *size)
        return swapaxes(by_group, 0, 2).reshape(channels // self.groups, self.groups * batch, *size)


@register_gradient(ConvFilterGradient, linear=True)
def _filter_gradient_gradient(
    op: ConvFilterGradient, g: Tensor, dw: Tensor, x: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor]:
    by_x = ConvInputGradient(op.window, op.groups, x.shape[2:])(dy, g)
    return by_x, Conv(op.window, op.groups)(x, g).reshape(dy.shape)


def _mix(matrices: Array, x: Array) -> Array:
    """Each group's matrix times the channels of (N, groups, C, *space), in a form for BLAS."""
    columns = np.ascontiguousarray(x).reshape(*x.shape[:3], math.prod(x.shape[3:]))
    mixed: Array = np.ascontiguousarray(matrices) @ columns
    return mixed.reshape(*mixed.shape[:3], *x.shape[3:])


def _emit_conv(
    emit: Emitter, x: str, w: str, pads: Pads, strides: Shape, dilations: Shape, groups: int
) -> str:
    amounts = [pair[side] for side in (0, 1) for pair in pads]
    if not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        x, amounts = Pad(PLANE_PADS + pads).to_onnx(emit, x), [0] * len(amounts)
    return emit.node("Conv", x, w, pads=amounts, strides=strides, dilations=dilations, group=groups)
