"""The batching rules of the convolution trio.

The examples of one operand join an axis that only that operand and the result have. If both
operands are mapped, each example needs its own product of matrices, over the image's patches.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import Dim, Shape, Tensor, product, register_batching
from gradir.ops.batch_axis import on_merged_examples
from gradir.ops.convolution import Conv, ConvFilterGradient, ConvInputGradient, Convolution
from gradir.ops.creation import arange
from gradir.ops.gather import ScatterAdd, Take
from gradir.ops.products import MatMul
from gradir.ops.shape import broadcast_to, moveaxis, swapaxes
from gradir.ops.slicing import Slice, pad_or_crop, replace_at
from gradir.ops.window import Window

_LEADING_PADS = ((0, 0),) * 3
"""Of the examples, the images of each, and the channels."""


@register_batching(Conv)
def _batch_conv(op: Conv, x: Tensor, w: Tensor, *, mapped: Sequence[bool]) -> Tensor:
    if not mapped[1]:
        return on_merged_examples(op, x, w)
    if not mapped[0]:
        y = op(x, _into_channels(w, 0, op.groups))
        return _out_of_channels(y, 1, op.groups, *w.shape[:2])
    y = MatMul()(_patch_matrices(op, x), _filter_matrices(op, w))
    return _as_images(y, x.shape[1], op.window.output_size(x.shape[3:]))


@register_batching(ConvInputGradient)
def _batch_input_gradient(
    op: ConvInputGradient, g: Tensor, w: Tensor, *, mapped: Sequence[bool]
) -> Tensor:
    if not mapped[1]:
        return on_merged_examples(op, g, w)
    count, channels = w.shape[0], w.shape[2] * op.groups
    if not mapped[0]:
        return _out_of_channels(op(g, _into_channels(w, 1, 1)), 1, op.groups, count, channels)
    patches = MatMul(transpose_b=True)(_pixel_matrices(op, g), _filter_matrices(op, w))
    padded = tuple(n + sum(pair) for n, pair in zip(op.size, op.window.pads, strict=True))
    cells = _cells(op.window, g.shape[1], padded, g.shape[3:])
    updates = patches.reshape(count, op.groups, cells.size, w.shape[2])
    indices = broadcast_to(cells.reshape(cells.size, 1), updates.shape)
    dx = ScatterAdd(2, g.shape[1] * product(padded))(updates, indices)
    crops = [(-before, -after) for before, after in op.window.pads]
    return pad_or_crop(_as_images(dx, g.shape[1], padded), [*_LEADING_PADS, *crops])


@register_batching(ConvFilterGradient)
def _batch_filter_gradient(
    op: ConvFilterGradient, x: Tensor, g: Tensor, *, mapped: Sequence[bool]
) -> Tensor:
    if not mapped[0]:
        dw = op(x, _into_channels(g, 1, op.groups))
        return _out_of_channels(dw, 0, op.groups, g.shape[0], g.shape[2])
    count, channels = x.shape[0], x.shape[2] // op.groups
    if not mapped[1]:
        return _out_of_channels(op(_into_channels(x, 1, op.groups), g), 1, 1, count, channels)
    dw = MatMul(transpose_a=True)(_patch_matrices(op, x), _pixel_matrices(op, g))
    return _as_filters(dw, channels, op.window.kernel)


def _into_channels(x: Tensor, axis: int, groups: int) -> Tensor:
    """A mapped tensor as one whose `axis` runs through the groups, examples and channels."""
    count, *shape = x.shape
    split = x.reshape(count, *shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
    return moveaxis(split, 0, axis + 1).reshape(replace_at(shape, axis, count * shape[axis]))


def _out_of_channels(y: Tensor, axis: int, groups: int, count: Dim, channels: Dim) -> Tensor:
    """The inverse of `_into_channels`, for `count` examples that have `channels` each."""
    split = y.reshape(*y.shape[:axis], groups, count, channels // groups, *y.shape[axis + 1 :])
    return moveaxis(split, axis + 1, 0).reshape(count, *replace_at(y.shape, axis, channels))


# Channels come last in these matrices, so that a patch is gathered in whole rows.


def _filter_matrices(op: Convolution, w: Tensor) -> Tensor:
    """(examples, groups, taps * channels, filters), with the filters of one group."""
    return _by_group(w.transpose(0, *range(3, w.ndim), 2, 1), op.groups)


def _as_filters(matrices: Tensor, channels: Dim, kernel: Shape) -> Tensor:
    """The inverse of `_filter_matrices`."""
    w = _groups_joined(matrices, (*kernel, channels))
    return w.transpose(0, -1, -2, *range(1, w.ndim - 2))


def _pixel_matrices(op: Convolution, x: Tensor) -> Tensor:
    """(examples, groups, images * pixels, channels), with the channels of one group."""
    return _by_group(moveaxis(x, 2, -1), op.groups)


def _as_images(matrices: Tensor, images: Dim, size: Shape) -> Tensor:
    """The inverse of `_pixel_matrices`."""
    return moveaxis(_groups_joined(matrices, (images, *size)), -1, 2)


def _by_group(x: Tensor, groups: int) -> Tensor:
    """From (examples, *rows, groups * columns) to (examples, groups, rows, columns)."""
    count, *rows, columns = x.shape
    return swapaxes(x.reshape(count, product(rows), groups, columns // groups), 1, 2)


def _groups_joined(matrices: Tensor, rows: Shape) -> Tensor:
    """The inverse of `_by_group`."""
    count, groups, _, columns = matrices.shape
    return swapaxes(matrices, 1, 2).reshape(count, *rows, groups * columns)


def _patch_matrices(op: Convolution, x: Tensor) -> Tensor:
    """(examples, groups, images * output pixels, taps * channels): what each window meets."""
    padded = pad_or_crop(x, [*_LEADING_PADS, *op.window.pads])
    cells = _cells(op.window, x.shape[1], padded.shape[3:], op.window.output_size(x.shape[3:]))
    patches = Take(2)(_pixel_matrices(op, padded), cells)
    count, groups, pixels, taps, channels = patches.shape
    return patches.reshape(count, groups, pixels, taps * channels)


def _cells(window: Window, images: Dim, padded: Shape, output_size: Shape) -> Tensor:
    """(images * output pixels, taps): flat positions among the pixels of the padded images."""
    positions = arange(images * product(padded)).reshape(images, *padded)
    origin = (0,) * positions.ndim
    corners = Slice(origin, (images, *output_size), (1, *window.strides))(positions)
    taps = Slice(origin, (1, *window.kernel), (1, *window.dilations))(positions)
    return corners.reshape(corners.size, 1) + taps.reshape(taps.size)
