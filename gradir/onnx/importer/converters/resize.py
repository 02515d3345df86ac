"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradir import ops
from gradir.ir import FLOAT32, Dim, DType, Tensor
from gradir.ir.dims import scale_dim
from gradir.ir.types import normalize_axes
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.onnx.importer.tracking import Ratio
from gradir.ops.pooling import Upsample
from gradir.ops.resampling import cheapest_order, resample, take_nearest, triangle
from gradir.ops.slicing import replace_at
from gradir.ops.statistics import wide_type

_TIE = 1e-6  # onnxruntime takes a position this close to a half for one
_REPEATING = {
    ("asymmetric", "floor"),
    *[(f"{p}half_pixel", f"round_prefer_{r}") for p in ("", "pytorch_") for r in ("floor", "ceil")],
}
"""The settings under which nearest cells at a whole scale are plain repeats."""


@dataclass(frozen=True)
class _Axis:
    index: int
    old: Dim
    new: Dim
    scale: float | None
    """None if it is new / old, and that is not known yet."""

    def scale_tensor(self, dtype: DType) -> Tensor:
        if self.scale is None:
            return ops.constant(self.new, dtype) / self.old
        return ops.constant(self.scale, dtype)


@imports("Resize", "Upsample")
def _resize(node: OnnxNode, x: Tensor, *settings: Tensor | None) -> Tensor:
    given = [None if t is None or t.size == 0 else t for t in (*settings, None, None, None)]
    roi, scales, sizes = given[:3] if node.version >= 11 else (None, given[0], None)
    axes = _axes(node, x, scales, sizes)
    mapping = node.get("coordinate_transformation_mode", "asymmetric")
    is_crop = mapping == "tf_crop_and_resize"
    axes = [axis for axis in axes if is_crop or axis.old != axis.new or axis.scale != 1]
    if node["mode"] == "nearest" and (factors := _whole_factors(node, mapping, axes, x.ndim)):
        return Upsample(factors)(x)
    if node["mode"] != "nearest" and not x.type.is_float:
        raise UntranslatableError("it interpolates integers")
    # Which cell is nearest is settled in float32, as runtimes do.
    dtype = FLOAT32 if node["mode"] == "nearest" else wide_type(x.type).dtype
    regions = roi.astype(dtype).reshape(2, len(axes)) if is_crop and roi is not None else None
    outside = ops.constant(False)
    numbers = {axis.index: number for number, axis in enumerate(axes)}
    for index, _, _ in cheapest_order((axis.index, axis.old, axis.new) for axis in axes):
        axis = axes[numbers[index]]
        if is_crop:
            region = (0, 1) if regions is None else tuple(regions[:, numbers[index]])
            positions = _positions_in(axis, region, dtype)
            beyond = (positions < 0) | (positions > axis.old - 1)
            outside = outside | beyond.reshape(replace_at([1] * x.ndim, axis.index, axis.new))
        else:
            positions = _positions(axis, mapping, dtype)
        x = (_nearest if node["mode"] == "nearest" else _interpolate)(node, x, axis, positions)
    return ops.where(outside, node["extrapolation_value"], x) if is_crop else x


def _axes(node: OnnxNode, x: Tensor, scales: Tensor | None, sizes: Tensor | None) -> list[_Axis]:
    listed = normalize_axes(node.get("axes"), x.ndim)
    if sizes is None:
        factors = node["scales"] if scales is None else node.numbers(scales, "scales")
        return [_scaled(a, x.shape[a], f) for a, f in zip(listed, factors, strict=True)]
    pairs = zip(listed, node.sizes(sizes, "sizes"), strict=True)
    axes = [_Axis(a, x.shape[a], new, _quotient(new, x.shape[a])) for a, new in pairs]
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return axes
    if not all(isinstance(axis.old * axis.new, int) for axis in axes):
        raise UntranslatableError("it keeps the aspect ratio of sizes that are not fixed")
    scale = (min if policy == "not_larger" else max)(int(a.new) / int(a.old) for a in axes)
    return [_Axis(a.index, a.old, int(int(a.old) * scale + 0.5), scale) for a in axes]


def _scaled(index: int, old: Dim, scale: float | Ratio) -> _Axis:
    if isinstance(scale, Ratio):
        new = (Ratio(old) * scale).floor()
        return _Axis(index, old, new, _quotient(scale.numerator, scale.denominator))
    if not scale > 0:
        raise ValueError(f"its scale {scale} is not positive")
    return _Axis(index, old, scale_dim(old, np.float32(scale)), scale)


def _quotient(new: Dim, old: Dim) -> float | None:
    if isinstance(new, int) and isinstance(old, int):
        return new / old
    whole = new // old
    return whole if isinstance(whole, int) and whole * old == new else None


def _whole_factors(node: OnnxNode, mapping: str, axes: list[_Axis], ndim: int) -> tuple[int, ...]:
    """The number of copies along each spatial axis, if that is all that happens."""
    repeats = (mapping, node.get("nearest_mode", "floor")) in _REPEATING
    if not (repeats and axes and all(a.index > 1 and a.scale and a.scale % 1 == 0 for a in axes)):
        return ()
    factors = {axis.index: int(axis.scale or 1) for axis in axes}
    return tuple(factors.get(index, 1) for index in range(2, ndim))


def _positions(axis: _Axis, mapping: str, dtype: DType) -> Tensor:
    """Where each new cell lies among the old ones."""
    cells, scale = ops.arange(axis.new).astype(dtype), axis.scale_tensor(dtype)
    old, new = ops.constant(axis.old, dtype), ops.constant(axis.new, dtype)
    match mapping:
        case "asymmetric":
            return cells / scale
        case "align_corners":
            return cells * (old - 1) / ops.maximum(new - 1, 1)
        case "tf_half_pixel_for_nn":
            return (cells + 0.5) / scale
        case "half_pixel":
            return (cells + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return ops.where(new > 1, _positions(axis, "half_pixel", dtype), 0)
        case "half_pixel_symmetric":
            return old * 0.5 * (1 - new / (scale * old)) + _positions(axis, "half_pixel", dtype)
    raise ValueError(f"there is no coordinate_transformation_mode {mapping!r}")


def _positions_in(axis: _Axis, region: tuple[Tensor | int, ...], dtype: DType) -> Tensor:
    start, end = (bound * ops.constant(axis.old - 1, dtype) for bound in region)
    cells, steps = ops.arange(axis.new).astype(dtype), ops.constant(axis.new - 1, dtype)
    return ops.where(steps > 0, start + cells * (end - start) / steps, (start + end) * 0.5)


def _nearest(node: OnnxNode, x: Tensor, axis: _Axis, positions: Tensor) -> Tensor:
    match node.get("nearest_mode"):
        case "round_prefer_floor":
            positions = _rounded_up_beyond(positions, 0.5 + _TIE)
        case "round_prefer_ceil":
            positions = _rounded_up_beyond(positions, 0.5 - _TIE)
        case "ceil":
            positions = ops.ceil(positions)
        case None:  # before opset 11, onnxruntime rounds up where the axis shrinks
            positions = ops.where(axis.scale_tensor(FLOAT32) < 1, ops.ceil(positions), positions)
    return take_nearest(x, axis.index, positions)


def _rounded_up_beyond(positions: Tensor, fraction: float) -> Tensor:
    below = ops.floor(positions)
    return ops.where(positions - below > fraction, below + 1, below)


def _interpolate(node: OnnxNode, x: Tensor, axis: _Axis, positions: Tensor) -> Tensor:
    """Each new cell is a weighted sum of the old ones around it. Beyond the ends they repeat."""
    is_cubic, narrowing = node["mode"] == "cubic", 1.0
    if node.get("antialias"):
        if axis.scale is None:
            raise UntranslatableError("it antialiases at a scale that is not fixed")
        narrowing = min(axis.scale, 1)
    kernel = partial(cubic, a=node["cubic_coeff_a"]) if is_cubic else triangle
    return resample(
        x,
        axis.index,
        positions,
        lambda distance: kernel(distance * narrowing),
        math.ceil((2 if is_cubic else 1) / narrowing),
        is_even=node.get("coordinate_transformation_mode") != "tf_crop_and_resize",
        repeat_ends=not node.get("exclude_outside"),
    )


def cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))
