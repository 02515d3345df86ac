"""Reductions, and the other ops that work along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradir import ops
from gradir.ir import BOOL, FLOAT64, Tensor, product
from gradir.ir.types import normalize_axes, normalize_axis
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import imports
from gradir.ops.activation import LogSoftmax, Softmax
from gradir.ops.slicing import replace_at

Axes = Sequence[int]


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return ops.sum(x, axes, keepdims=True)


def _extremum(x: Tensor, axes: Axes, greatest: bool) -> Tensor:
    if x.dtype == BOOL:
        return (ops.any if greatest else ops.all)(x, axes, keepdims=True)
    if x.size == 0:
        limits = (
            (-np.inf, np.inf) if x.type.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
        return ops.full(_sum(x, axes).shape, limits[not greatest], x.dtype)
    return (ops.max if greatest else ops.min)(x, axes, keepdims=True)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    return ops.log(_sum(x, axes)) if x.size == 0 else ops.logsumexp(x, axes, keepdims=True)


_EXACT: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceMax": lambda x, axes: _extremum(x, axes, greatest=True),
    "ReduceMin": lambda x, axes: _extremum(x, axes, greatest=False),
    "ReduceProd": lambda x, axes: ops.prod(x, axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(ops.square(x), axes),
}
_ROUNDED: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL2": lambda x, axes: ops.norm(x, 2, axes, keepdims=True),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": lambda x, axes: ops.mean(x, axes, keepdims=True),
}


@imports(*_EXACT, *_ROUNDED)
def _reduce(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = node.integers(axes, "axes") or ([] if node.get("noop_with_empty_axes") else None)
    reduced = normalize_axes(listed, x.ndim)
    if node.op_type in _EXACT:
        result = _EXACT[node.op_type](x, reduced)
    else:
        wide = x if x.type.is_float else x.astype(FLOAT64)
        result = _ROUNDED[node.op_type](wide, reduced).astype(x.dtype)
    return result if node["keepdims"] else ops.squeeze(result, reduced)


@imports("ArgMax", "ArgMin")
def _arg_extremum(node: OnnxNode, x: Tensor) -> Tensor:
    find = ops.argmax if node.op_type == "ArgMax" else ops.argmin
    axis, keepdims = node["axis"], bool(node["keepdims"])
    x = x.astype("int64") if x.dtype.kind == "u" else x
    if node.get("select_last_index"):
        return ops.subtract(x.shape[axis] - 1, find(ops.flip(x, axis), axis, keepdims=keepdims))
    return find(x, axis, keepdims=keepdims)


@imports("TopK")
def _top_k(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    (count,) = [node["k"]] if k is None else node.sizes(k, "k")
    return ops.top_k(x, count, node["axis"], largest=bool(node.get("largest", 1)))


@imports("CumSum")
def _cumsum(node: OnnxNode, x: Tensor, axis: Tensor) -> Tensor:
    exclusive, reverse = bool(node["exclusive"]), bool(node["reverse"])
    return ops.cumsum(x, node.integer(axis, "axis"), exclusive=exclusive, reverse=reverse)


@imports("CumProd")
def _cumprod(node: OnnxNode, x: Tensor, axis: Tensor) -> Tensor:
    def step(before: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        after = before * factor
        return after, before if node["exclusive"] else after

    along = node.integer(axis, "axis")
    rows = ops.moveaxis(x, along, 0)
    _, products = ops.scan(step, ops.ones(rows.shape[1:], x.dtype), rows, reverse=node["reverse"])
    return ops.moveaxis(products, 0, along)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    cells = ops.arange(x.shape[axis]).reshape(replace_at([1] * x.ndim, axis, x.shape[axis]))
    return ops.equal(cells, ops.argmax(x, axis, keepdims=True)).astype(x.dtype)


def _softmax_of_masked_rows(x: Tensor, axis: int) -> Tensor:
    """PyTorch blanks the NaN of a row that is masked throughout. Its gradient must be finite."""
    is_masked = ops.equal(x.max(axis, keepdims=True), -np.inf)
    return ops.where(is_masked, np.nan, Softmax(axis)(ops.where(is_masked, 0, x)))


_ALONG_AXIS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Hardmax": _hardmax,
    "LogSoftmax": lambda x, axis: LogSoftmax(axis)(x),
    "Softmax": lambda x, axis: Softmax(axis)(x),
}


@imports(*_ALONG_AXIS)
def _along_axis(node: OnnxNode, x: Tensor) -> Tensor:
    apply, axis = _ALONG_AXIS[node.op_type], normalize_axis(node["axis"], x.ndim)
    if node.op_type == "Softmax" and node.proto.output[0] in node.frame.source.tested_for_nan:
        apply = _softmax_of_masked_rows
    if node.version >= 13 or all(dim == 1 for dim in x.shape[axis + 1 :]):
        return apply(x, axis)
    # Before opset 13, the axes from `axis` on count as one.
    return apply(x.reshape(*x.shape[:axis], product(x.shape[axis:])), axis).reshape(x.shape)
