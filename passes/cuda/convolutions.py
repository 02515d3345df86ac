"""Hands convolutions to cuDNN, on channels-last operands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gradir import ops
from gradir.ir import DType, Node, Shape, Tensor, rewrites
from gradir.ops.convolution import Convolution
from gradir.ops.slicing import Pads, pad_or_crop
from gradir.ops.window import PLANE_PADS, Window
from gradir.passes.cuda.ops import CudnnConvolution, channels_first, channels_last
from gradir.passes.forms.geometry import Geometry, Part, parts_of
from gradir.passes.lowering.support import has_fixed_shapes
from gradir.passes.report import note_fallback

Known = Mapping[Part, Tensor]


@rewrites(Convolution)
def convolve_in_cudnn(tensor: Tensor) -> Tensor | None:
    geometry = Geometry.of(tensor.node)
    if obstacle := _obstacle(tensor.node, geometry):
        note_fallback(tensor.op.kind, obstacle)
        return None
    *given, result = parts_of(tensor.node)
    return _convolve(_evened(geometry), result, dict(zip(given, tensor.inputs, strict=True)))


def _obstacle(node: Node, geometry: Geometry) -> str | None:
    if not has_fixed_shapes(node):
        return "it is empty, or its size depends on data"
    if node.outputs[0].dtype.itemsize > 4:
        return f"it is in {node.outputs[0].dtype}"
    return "it has more than three spatial axes" if geometry.window.ndim > 3 else None


def _convolve(geometry: Geometry, result: Part, known: Known) -> Tensor:
    if geometry.window.ndim == 1:
        return _as_one_row(geometry, result, known)
    if (pads := _native_pads(geometry.window)) != geometry.window.pads:
        return _with_pads(pads, geometry, result, known)
    if (aligned := _aligned(geometry, next(iter(known.values())).dtype)) != geometry:
        padded = {part: _resized(x, aligned.shape(part)) for part, x in known.items()}
        return _resized(_convolve(aligned, result, padded), geometry.shape(result))
    plain = geometry.apply(result, known)
    assert isinstance(plain.op, Convolution)
    return channels_first(CudnnConvolution(plain.op)(*map(channels_last, plain.inputs)))


def _as_one_row(geometry: Geometry, result: Part, known: Known) -> Tensor:
    """cuDNN has no convolution along a single axis."""
    line = geometry.window
    window = Window(
        (1, *line.kernel), (1, *line.strides), (1, *line.dilations), ((0, 0), *line.pads)
    )
    planar = replace(geometry, window=window, size=(1, *geometry.size))
    rows = {part: ops.expand_dims(x, 2) for part, x in known.items()}
    return _convolve(planar, result, rows).reshape(geometry.shape(result))


def _aligned(geometry: Geometry, dtype: DType) -> Geometry:
    """With channels in whole 16-byte vectors, or the 4 of cuDNN's kernels for first layers."""
    if geometry.groups > 1:
        return geometry
    vector, channels, filters = 16 // dtype.itemsize, int(geometry.channels), int(geometry.filters)
    channels = 4 if channels <= 4 else channels + -channels % vector
    return replace(geometry, channels=channels, filters=filters + -filters % vector)


def _resized(x: Tensor, shape: Shape) -> Tensor:
    return pad_or_crop(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def _evened(geometry: Geometry) -> Geometry:
    """With as much padding after as before, along the axes where no window tells the difference."""
    window, pads = geometry.window, []
    axes = zip(geometry.size, window.pads, window.extents, window.strides, strict=True)
    for size, (before, after), extent, stride in axes:
        steps = {(size + before + end - extent) // stride for end in (before, after)}
        pads.append((before, before if len(steps) == 1 else after))
    return replace(geometry, window=replace(window, pads=tuple(pads)))


def _native_pads(window: Window) -> Pads:
    """The padding that all of cuDNN's engines take: even, not negative, and within the window."""
    axes = zip(window.pads, window.extents, strict=True)
    return tuple((max(min(int(a), int(b), extent - 1), 0),) * 2 for (a, b), extent in axes)


def _with_pads(pads: Pads, geometry: Geometry, result: Part, known: Known) -> Tensor:
    """The op with only `pads` as its own, and the rest of the padding applied to the input."""
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(geometry.window.pads, pads, strict=True)]
    size = tuple(n + a + b for n, (a, b) in zip(geometry.size, rest, strict=True))
    inner = replace(geometry, window=replace(geometry.window, pads=pads), size=size)
    if result is Part.INPUT:
        undone = [*PLANE_PADS, *((-a, -b) for a, b in rest)]
        return pad_or_crop(_convolve(inner, result, known), undone)
    padded = pad_or_crop(known[Part.INPUT], [*PLANE_PADS, *rest])
    return _convolve(inner, result, {**known, Part.INPUT: padded})
