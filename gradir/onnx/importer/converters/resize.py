"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gradir import ops
from gradir.ir import FLOAT32, INT64, Dim, Tensor
from gradir.ir.types import normalize_axes
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.onnx.importer.tracking import Ratio
from gradir.ops.gather import ScatterAdd
from gradir.ops.pooling import Upsample
from gradir.ops.resampling import mix_along, take_nearest
from gradir.ops.slicing import replace_at

_DENSE_UP_TO = 2048  # a longer axis is gathered, since a matrix would grow with its square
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

    @property
    def scale_tensor(self) -> Tensor:
        if self.scale is None:
            return ops.constant(self.new, FLOAT32) / self.old
        return ops.constant(self.scale)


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
    regions = roi.astype(FLOAT32).reshape(2, len(axes)) if is_crop and roi is not None else None
    outside = ops.constant(False)
    for number, axis in enumerate(axes):
        if is_crop:
            positions = _positions_in(
                axis, (0, 1) if regions is None else tuple(regions[:, number])
            )
            beyond = (positions < 0) | (positions > axis.old - 1)
            outside = outside | beyond.reshape(replace_at([1] * x.ndim, axis.index, axis.new))
        else:
            positions = _positions(axis, mapping)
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
    if isinstance(old, int):
        return _Axis(index, old, int(np.float32(old) * np.float32(scale)), scale)
    meant = Fraction(scale).limit_denominator(1 << 12)  # 0.7, not the float32 just below it
    return _Axis(index, old, old * meant.numerator // meant.denominator, scale)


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


def _positions(axis: _Axis, mapping: str) -> Tensor:
    """Where each new cell lies among the old ones."""
    cells, scale = ops.arange(axis.new).astype(FLOAT32), axis.scale_tensor
    old, new = ops.constant(axis.old, FLOAT32), ops.constant(axis.new, FLOAT32)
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
            return ops.where(new > 1, _positions(axis, "half_pixel"), 0)
        case "half_pixel_symmetric":
            return old * 0.5 * (1 - new / (scale * old)) + _positions(axis, "half_pixel")
    raise ValueError(f"there is no coordinate_transformation_mode {mapping!r}")


def _positions_in(axis: _Axis, region: tuple[Tensor | int, ...]) -> Tensor:
    start, end = (bound * ops.constant(axis.old - 1, FLOAT32) for bound in region)
    cells, steps = ops.arange(axis.new).astype(FLOAT32), ops.constant(axis.new - 1, FLOAT32)
    return ops.where(steps > 0, start + cells * (end - start) / steps, (start + end) * 0.5)


def _nearest(node: OnnxNode, x: Tensor, axis: _Axis, positions: Tensor) -> Tensor:
    match node.get("nearest_mode"):
        case "round_prefer_floor":
            positions = ops.ceil(positions - 0.5)
        case "round_prefer_ceil":
            positions = positions + 0.5
        case "ceil":
            positions = ops.ceil(positions)
        case None:  # before opset 11, onnxruntime rounds up where the axis shrinks
            positions = ops.where(axis.scale_tensor < 1, ops.ceil(positions), positions)
    return take_nearest(x, axis.index, positions)


def _interpolate(node: OnnxNode, x: Tensor, axis: _Axis, positions: Tensor) -> Tensor:
    """Each new cell is a weighted sum of the old ones around it. Beyond the ends they repeat."""
    is_cubic, narrowing = node["mode"] == "cubic", 1.0
    if node.get("antialias"):
        if axis.scale is None:
            raise UntranslatableError("it antialiases at a scale that is not fixed")
        narrowing = min(axis.scale, 1)
    reach = math.ceil((2 if is_cubic else 1) / narrowing)
    taps = ops.floor(positions)[:, None] + (ops.arange(2 * reach) + (1 - reach)).astype(FLOAT32)
    distance = abs(taps - positions[:, None]) * narrowing
    weights = cubic(distance, node["cubic_coeff_a"]) if is_cubic else ops.maximum(1 - distance, 0)
    cells = ops.clip(taps, 0, axis.old - 1)
    if node.get("exclude_outside"):
        weights = ops.where(ops.equal(cells, taps), weights, 0)
    weights, cells = weights / weights.sum(1, keepdims=True), cells.astype(INT64)
    sizes = (axis.old, axis.new)
    if all(n <= _DENSE_UP_TO if isinstance(n, int) else x.ndim > 3 for n in sizes):
        return mix_along(x, axis.index, ScatterAdd(1, axis.old)(weights, cells).astype(x.dtype))
    weights = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis.index))
    return (ops.take(x, cells, axis.index) * weights).sum(axis.index + 1)


def cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ops.where(distance <= 1, near, ops.where(distance < 2, far, 0))
