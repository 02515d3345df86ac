"""Ops that read an image at computed, fractional positions."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import INT64, Dim, Tensor, product
from gradir.onnx.importer.converters.convolution import per_channel, stated_window
from gradir.onnx.importer.converters.resize import cubic
from gradir.onnx.importer.matching import assume_sizes
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports

Taps = tuple[Tensor, Tensor]
"""Along one axis, the cells that each position reads and their weights, in a new last axis."""


@imports("GridSample")
def _grid_sample(node: OnnxNode, x: Tensor, grid: Tensor) -> Tensor:
    mode, padding = node["mode"].removeprefix("bi"), node["padding_mode"]
    grid = assume_sizes(grid, {0: x.shape[0]}).astype(x.dtype)
    margin = 0 if node["align_corners"] else 0.5
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        span = ops.constant(size - 1, x.dtype) + 2 * margin
        positions = (grid[..., -1 - axis] + 1) * 0.5 * span - margin
        if padding == "reflection":
            positions = _reflected(positions, -margin, span)
        cells, weights = _taps(positions, mode)
        if padding == "reflection":
            cells = _reflected(cells, -margin, span)
        taps.append(
            _zero_outside((cells, weights), size) if padding == "zeros" else (cells, weights)
        )
    images = ops.arange(x.shape[0]).reshape(x.shape[0], *[1] * (grid.ndim - 2))
    return ops.moveaxis(_sample(x, images, taps), -1, 1)


@imports("RoiAlign")
def _roi_align(node: OnnxNode, x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    samples, bins = node["sampling_ratio"], (node["output_height"], node["output_width"])
    if samples < 1 or node["mode"] != "avg":
        raise UntranslatableError("only averages over a fixed sampling_ratio have a rule")
    is_centered = node.get("coordinate_transformation_mode") == "half_pixel"
    boxes = boxes * node["spatial_scale"] - (0.5 if is_centered else 0)
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        start, end = boxes[:, 1 - axis, None], boxes[:, 3 - axis, None]
        extent, count = (
            end - start if is_centered else ops.maximum(end - start, 1),
            bins[axis] * samples,
        )
        positions = start + (ops.arange(count).astype(x.dtype) + 0.5) * (extent / count)
        positions = ops.expand_dims(positions, 2 - axis)
        cells, weights = _taps(positions, "linear")
        is_near = (positions >= -1) & (positions <= size)
        taps.append((cells, ops.where(is_near[..., None], weights, 0)))
    values = _sample(x, images.reshape(boxes.shape[0], 1, 1), taps)
    by_bin = values.reshape(boxes.shape[0], bins[0], samples, bins[1], samples, x.shape[1])
    return ops.moveaxis(by_bin.mean((2, 4)), -1, 1)


@imports("DeformConv")
def _deform_conv(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    window, groups, splits = stated_window(node, w.shape[2:]), node["group"], node["offset_group"]
    (batch, channels, *size), kernel = x.shape, window.kernel
    outputs, count = window.output_size(tuple(size)), batch * splits
    offsets = offsets.reshape(count, *kernel, window.ndim, *outputs)
    offsets = ops.moveaxis(offsets, 1 + window.ndim, 0)
    taps = []
    for axis, n in enumerate(size):
        tap = _along(ops.arange(kernel[axis]) * window.dilations[axis], axis, 2 * window.ndim)
        cell = _along(ops.arange(outputs[axis]), window.ndim + axis, 2 * window.ndim)
        regular = tap + cell * window.strides[axis] - window.pads[axis][0]
        taps.append(_zero_outside(_taps(offsets[axis] + regular.astype(x.dtype), "linear"), n))
    images = _along(ops.arange(count), 0, 1 + 2 * window.ndim)
    values = _sample(x.reshape(count, channels // splits, *size), images, taps)
    if mask is not None:
        values = values * mask.reshape(count, *kernel, *outputs, 1)
    columns = ops.moveaxis(values, -1, 1).reshape(
        batch, groups, product(w.shape[1:]), product(outputs)
    )
    y = (w.reshape(groups, -1, columns.shape[2]) @ columns).reshape(batch, w.shape[0], *outputs)
    return y if bias is None else y + per_channel(bias, y)


def _along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    return ops.expand_dims(vector, [other for other in range(ndim) if other != axis])


def _taps(positions: Tensor, mode: str) -> Taps:
    positions = positions[..., None]
    if mode == "nearest":
        return ops.round(positions), ops.ones_like(positions)
    below = ops.floor(positions)
    if mode == "linear":
        return below + [0, 1], (positions - below) * [-1, 1] + [1, 0]  # noqa: RUF005
    cells = below + [-1, 0, 1, 2]  # noqa: RUF005
    return cells, cubic(abs(cells - positions), -0.75)


def _zero_outside(taps: Taps, size: Dim) -> Taps:
    cells, weights = taps
    return cells, ops.where((cells >= 0) & (cells < size), weights, 0)


def _reflected(positions: Tensor, low: float, span: Tensor) -> Tensor:
    return ops.where(span > 0, span - abs((positions - low) % (span * 2) - span) + low, 0)


def _sample(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    """For each position, the weighted channels of the cells of its image, in the last axis."""
    ndim = len(taps)
    rows, weights = images.reshape(images.shape + (1,) * ndim), ops.constant(1, x.dtype)
    for axis, ((cells, factors), size) in enumerate(zip(taps, x.shape[2:], strict=True)):
        others = [other - ndim for other in range(ndim) if other != axis]
        rows = rows * size + ops.expand_dims(ops.clip(cells, 0, size - 1).astype(INT64), others)
        weights = weights * ops.expand_dims(factors, others)
    table = ops.moveaxis(x, 1, -1).reshape(x.shape[0] * product(x.shape[2:]), x.shape[1])
    return (ops.take(table, rows, 0) * weights[..., None]).sum(range(-1 - ndim, -1))
