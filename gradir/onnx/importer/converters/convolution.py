"""Convolutions, and the window attributes that pools share with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradir import ops
from gradir.ir import Dim, Shape, Symbolic, Tensor, product
from gradir.ir.dims import max_dim
from gradir.onnx.importer.matching import assume_sizes, fixed_value
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.ops.convolution import Conv, ConvFilterGradient, ConvInputGradient
from gradir.ops.window import Window, same_pads


def stated_window(node: OnnxNode, kernel: Sequence[Dim]) -> Window:
    """The window with the pads that the node lists, whatever its `auto_pad`."""
    ndim = len(kernel)
    strides, dilations = (tuple(node.get(key) or [1] * ndim) for key in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * ndim
    if (len(strides), len(dilations), len(pads)) != (ndim, ndim, 2 * ndim):
        raise ValueError(f"its strides, dilations or pads do not fit {ndim} spatial axes")
    if min(*strides, *dilations, *map(int, kernel)) < 1:
        raise ValueError("its kernel, strides and dilations must be positive")
    pairs = tuple(zip(pads[:ndim], pads[ndim:], strict=True))
    return Window(tuple(map(int, kernel)), strides, dilations, pairs)


def sliding_window(node: OnnxNode, kernel: Sequence[Dim], size: Shape) -> Window:
    """The window over an input of spatial `size`, with `auto_pad` worked out."""
    window, mode = stated_window(node, kernel), node.get("auto_pad") or "NOTSET"
    if mode == "NOTSET":
        return window
    if mode == "VALID":
        return replace(window, pads=((0, 0),) * window.ndim)
    pads = same_pads(size, window.kernel, window.strides, window.dilations)
    if mode == "SAME_LOWER":
        befores = [(max_dim(a + b, 0) + 1) // 2 for a, b in pads]
        pads = tuple((new, a + b - new) for new, (a, b) in zip(befores, pads, strict=True))
    elif mode != "SAME_UPPER":
        raise ValueError(f"there is no auto_pad {mode!r}")
    return replace(window, pads=pads)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A vector, shaped to broadcast along the channels of `x`."""
    return values.reshape(x.shape[1], *[1] * (x.ndim - 2))


@imports("Conv")
def _conv(node: OnnxNode, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    groups = node["group"]
    x = assume_sizes(x, {1: w.shape[1] * groups})
    if any(isinstance(dim, Symbolic) for dim in w.shape[2:]):
        y = _conv_with_dynamic_kernel(node, x, w, groups)
    else:
        y = Conv(sliding_window(node, w.shape[2:], x.shape[2:]), groups)(x, w)
    return y if bias is None else y + per_channel(bias, y)


def _conv_with_dynamic_kernel(node: OnnxNode, x: Tensor, w: Tensor, groups: int) -> Tensor:
    """This is how a filter's gradient is written, with batch and channels swapped."""
    any_kernel = [2] * (x.ndim - 2)  # a window of size 1 would forget its dilations
    stated, (batch, _, *size) = stated_window(node, any_kernel), x.shape
    axes = zip(size, stated.pads, w.shape[2:], stated.strides, stated.dilations, strict=True)
    outputs = [(n + a + b - (k - 1) * d - 1) // s + 1 for n, (a, b), k, s, d in axes]
    kernel = tuple(n for n in map(fixed_value, outputs) if n is not None)
    if len(kernel) < len(outputs) or node["auto_pad"] != "NOTSET":
        raise UntranslatableError("its kernel or its result must have a fixed size")
    window = Window(kernel, stated.dilations, stated.strides, stated.pads)
    images = ops.swapaxes(x.reshape(batch, groups, w.shape[1], *size), 0, 2)
    images = images.reshape(w.shape[1], groups * batch, *size)
    return ops.swapaxes(ConvFilterGradient(window, groups)(images, ops.swapaxes(w, 0, 1)), 0, 1)


@imports("ConvTranspose")
def _conv_transpose(node: OnnxNode, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    window, mode = stated_window(node, w.shape[2:]), node["auto_pad"]
    extras = node.get("output_padding") or [0] * window.ndim
    wanted = node.get("output_shape", [])[-window.ndim :]
    size: list[Dim] = []
    pads: list[tuple[Dim, Dim]] = []
    for axis, (n, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        reach = (n - 1) * stride + window.extents[axis]
        before, after = (0, 0) if mode == "VALID" else window.pads[axis]
        if wanted or mode.startswith("SAME"):
            size.append(wanted[axis] if wanted else n * stride)
            total = max_dim(reach + extras[axis] - size[-1], 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        else:
            size.append(reach + extras[axis] - before - after)
        pads.append((before, reach - before - size[-1]))
    transposed = ConvInputGradient(replace(window, pads=tuple(pads)), node["group"], tuple(size))
    y = transposed(assume_sizes(x, {1: w.shape[0]}), w)
    return y if bias is None else y + per_channel(bias, y)


@imports("Col2Im")
def _col2im(node: OnnxNode, columns: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    """A transposed convolution, whose filter puts each row of the columns at its tap."""
    size = node.sizes(image_shape, "image_shape")
    window = stated_window(node, node.integers(block_shape, "block_shape") or [])
    taps = int(product(window.kernel))
    batch, channels = columns.shape[0], columns.shape[1] // taps
    rows = ops.arange(taps)
    placing = ops.equal(rows[:, None], rows).astype(columns.dtype).reshape(taps, 1, *window.kernel)
    blocks = columns.reshape(batch * channels, taps, *window.output_size(size))
    return ConvInputGradient(window, 1, size)(blocks, placing).reshape(batch, channels, *size)
