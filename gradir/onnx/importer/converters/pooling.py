"""Pools, over a window or over all of space."""

from __future__ import annotations

from dataclasses import replace

from gradir import ops
from gradir.ir import Dim, Tensor, product
from gradir.onnx.importer.codes import as_float, is_quantized
from gradir.onnx.importer.converters.convolution import sliding_window, stated_window
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.ops.pooling import AveragePool, argmax_pool, average_pool, max_pool
from gradir.ops.quantization import ToCodes
from gradir.ops.scatter import overwrite
from gradir.ops.window import Window


@imports("MaxPool")
def _max_pool(node: OnnxNode, x: Tensor) -> tuple[Tensor, Tensor]:
    if node.wants(1) and node["storage_order"]:
        raise UntranslatableError("its indices are in column-major order")
    window, values = _windows(node, x)[1], x if x.type.is_float else as_float(x)
    y = max_pool(values, window)
    return ToCodes(x.dtype)(y) if is_quantized(x) else y.astype(x.dtype), argmax_pool(
        values, window
    )


@imports("AveragePool")
def _average_pool(node: OnnxNode, x: Tensor) -> Tensor:
    stated, window = _windows(node, x)
    return average_pool(x, window, stated.pads if node["count_include_pad"] else None)


@imports("LpPool")
def _lp_pool(node: OnnxNode, x: Tensor) -> Tensor:
    window, order = _windows(node, x)[1], node["p"]
    total = AveragePool(window)(abs(x) ** order) * product(window.kernel)
    return ops.where(total > 0, total ** (1 / order), 0)


@imports("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: OnnxNode, x: Tensor) -> Tensor:
    reduce = ops.max if node.op_type == "GlobalMaxPool" else ops.mean
    return reduce(x, range(2, x.ndim), keepdims=True)


@imports("GlobalLpPool")
def _global_lp_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return ops.norm(x, node["p"], range(2, x.ndim), keepdims=True)


@imports("MaxUnpool")
def _max_unpool(node: OnnxNode, x: Tensor, indices: Tensor, shape: Tensor | None = None) -> Tensor:
    window = stated_window(node, node["kernel_shape"])
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    size = [(n - 1) * stride + kernel - a - b for n, stride, kernel, (a, b) in axes]
    dims = (*x.shape[:2], *size) if shape is None else node.sizes(shape, "output_shape")
    cells = ops.zeros((product(dims),), x.dtype)
    return overwrite(cells, indices.reshape(x.size), x.reshape(x.size), 0).reshape(dims)


def _windows(node: OnnxNode, x: Tensor) -> tuple[Window, Window]:
    """The window as stated, and with the further padding that `ceil_mode` amounts to."""
    window = sliding_window(node, node["kernel_shape"], x.shape[2:])
    if not node.get("ceil_mode") or node["auto_pad"].startswith("SAME"):
        return window, window
    pads: list[tuple[Dim, Dim]] = []
    axes = zip(x.shape[2:], window.pads, window.strides, window.extents, strict=True)
    for n, (before, after), stride, extent in axes:
        # A last window must start on a real cell, so it cannot reach further than extent - 1.
        most = min(int(after) + stride - 1, extent - 1)
        unread = (n + before + most - extent) % stride
        pads.append(
            (before, max(most - unread, min(int(after), most)) if isinstance(unread, int) else most)
        )
    return window, replace(window, pads=tuple(pads))
