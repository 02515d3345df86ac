"""Fourier transforms, as products with matrices of sines and cosines."""

from __future__ import annotations

import math

from gradir import ops
from gradir.ir import Dim, Tensor
from gradir.ir.types import normalize_axis
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.ops.slicing import pad_or_crop

_LONGEST = 1 << 13  # the matrices grow with the square of the length


@imports("DFT")
def _dft(
    node: OnnxNode, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None
) -> Tensor:
    along = normalize_axis((node.integers(axis, "axis") or [-2])[0], x.ndim)
    inverse, onesided = bool(node["inverse"]), bool(node["onesided"])
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    (size,) = [usual] if length is None else node.sizes(length, "dft_length")
    return ops.moveaxis(_transform(ops.moveaxis(x, along, -2), size, inverse, onesided), -2, along)


@imports("STFT")
def _stft(
    node: OnnxNode,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
) -> Tensor:
    stride = node.integer(step, "frame_step")
    if length is not None:
        (size,) = node.sizes(length, "frame_length")
    else:
        size = x.shape[1] if window is None else window.shape[0]
    starts = ops.arange((x.shape[1] - size) // stride + 1) * stride
    frames = ops.take(x if x.ndim == 3 else x[..., None], starts[:, None] + ops.arange(size), 1)
    frames = frames if window is None else frames * window.reshape(size, 1)
    return _transform(frames, size, inverse=False, onesided=bool(node["onesided"]))


def _transform(x: Tensor, size: Dim, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one. The last holds the real part, and the imaginary one if any."""
    if isinstance(size, int) and size > _LONGEST:
        raise UntranslatableError(f"its length is above {_LONGEST}")
    half = size // 2 + 1 if onesided else size
    given, wanted = (half, size) if inverse else (size, half)
    x = pad_or_crop(x, [*[(0, 0)] * (x.ndim - 2), (0, given - x.shape[-2]), (0, 0)])
    cells = ops.arange(given)[:, None]
    turns = (cells * ops.arange(wanted) % size).astype("float64") / size
    angles = (turns * (2 * math.pi if inverse else -2 * math.pi)).astype(x.dtype)
    cos, sin = ops.cos(angles), ops.sin(angles)
    if inverse:
        # In a one-sided spectrum, all but the first bin and the middle one stand for two.
        is_pair = (cells * 2 % size > 0) & ops.constant(onesided)
        share = (is_pair.astype(x.dtype) + 1) / size
        cos, sin = cos * share, sin * share
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    if x.shape[-1] == 2:
        real, imaginary = real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos
    return ops.stack([real] if inverse and onesided else [real, imaginary], -1)
