"""Ops that read or write at computed indices."""

from __future__ import annotations

from onnx import parser

from gradir import ops
from gradir.ir import BOOL, INT64, Shape, Tensor, product
from gradir.ir.types import normalize_axis
from gradir.onnx.importer.converters.low_bit import restore_unpack
from gradir.onnx.importer.matching import assume_sizes
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.ops.elementwise import Where
from gradir.ops.gather import ScatterAdd, TakeAlongAxis, as_indices
from gradir.ops.indexing import flat_index
from gradir.ops.roundoff import TakeCleared
from gradir.ops.scatter import overwrite, scatter_max
from gradir.ops.slicing import pad_or_crop, replace_at, slice_axis

_NONZERO = parser.parse_graph("indices (mask) => (found) { found = NonZero(mask) }")


@imports("Gather")
def _gather(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    if node.written_for == "Unpack" and indices.inputs:
        return restore_unpack(x, indices)
    if node.written_for in ("RestoreTiles", "TakeCleared") and isinstance(indices.op, Where):
        return TakeCleared()(x, *indices.inputs)
    axis, fixed = normalize_axis(node["axis"], x.ndim), node.tracked(indices)
    if fixed is None or fixed.dtype == object or fixed.size > 1:
        return ops.take(x, indices, axis)
    if fixed.ndim:
        return ops.take(x, fixed, axis)
    return x[(*[slice(None)] * axis, int(fixed))]  # a slice's gradient is cheaper than a scatter


@imports("GatherElements")
def _gather_elements(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    axis = normalize_axis(node["axis"], x.ndim)
    for other, (size, used) in enumerate(zip(x.shape, indices.shape, strict=True)):
        x = x if other == axis or size == used else slice_axis(x, other, 0, used)
    return TakeAlongAxis(axis)(x, as_indices(indices))


@imports("GatherND")
def _gather_nd(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    shared = node.get("batch_dims", 0)
    end = shared + int(indices.shape[-1])
    batch, indexed = indices.shape[:shared], x.shape[shared:end]
    if shared:
        examples = ops.arange(product(batch)).reshape(batch + (1,) * (indices.ndim - 1 - shared))
        rows = flat_index([examples, *_columns(indices)], [product(batch), *indexed])
    else:
        rows = _flat_index(indices, indexed)
    return ops.take(x.reshape(product(x.shape[:end]), *x.shape[end:]), rows, 0)


@imports("Compress")
def _compress(node: OnnxNode, x: Tensor, condition: Tensor) -> Tensor:
    fixed = node.tracked(condition)
    if fixed is not None and fixed.dtype == BOOL:
        return ops.take(x, fixed.nonzero()[0], node.get("axis"))
    # Only finding the indices is opaque, so that the gradient still reaches x.
    (indices,) = node.call(_NONZERO, [condition])
    assert isinstance(indices, Tensor)
    return ops.take(x, indices[0], node.get("axis"))


@imports("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = normalize_axis(node["axis"], x.ndim)
    indices = assume_sizes(as_indices(indices), dict(enumerate(updates.shape)))
    spare = [size - used for size, used in zip(x.shape, updates.shape, strict=True)]
    pads = replace_at([(0, amount) for amount in spare], axis, (0, 0))
    covered = pad_or_crop(x, [(0, -amount) for _, amount in pads])
    result = _scatter(covered, indices, updates, axis, node.get("reduction", "none"))
    if covered is x:
        return result
    return ops.where(pad_or_crop(ops.ones(covered.shape), pads) > 0, pad_or_crop(result, pads), x)


@imports("ScatterND")
def _scatter_nd(node: OnnxNode, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    depth = int(indices.shape[-1])
    rows, width = _flat_index(indices, x.shape[:depth]), product(x.shape[depth:])
    table, updates = x.reshape(product(x.shape[:depth]), width), updates.reshape(rows.size, width)
    rows = ops.broadcast_to(rows.reshape(rows.size, 1), updates.shape)
    return _scatter(table, rows, updates, 0, node.get("reduction", "none")).reshape(x.shape)


@imports("TensorScatter")
def _tensor_scatter(
    node: OnnxNode, cache: Tensor, update: Tensor, starts: Tensor | None = None
) -> Tensor:
    axis, ones = normalize_axis(node["axis"], cache.ndim), [1] * cache.ndim
    update = assume_sizes(update, {a: dim for a, dim in enumerate(cache.shape) if a != axis})
    cells = ops.arange(update.shape[axis]).reshape(replace_at(ones, axis, update.shape[axis]))
    if starts is not None:
        cells = cells + starts.reshape(replace_at(ones, 0, cache.shape[0]))
    if node["mode"] == "circular":
        cells = cells % cache.shape[axis]
    return overwrite(cache, ops.broadcast_to(cells, update.shape), update, axis)


@imports("OneHot")
def _one_hot(node: OnnxNode, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (count,), axis = node.sizes(depth, "depth"), normalize_axis(node["axis"], indices.ndim + 1)
    classes = ops.arange(count).reshape(replace_at([1] * (indices.ndim + 1), axis, count))
    chosen = ops.expand_dims(indices.astype(INT64), axis)
    chosen = ops.where(chosen < 0, chosen + count, chosen)
    return ops.take(values, ops.equal(chosen, classes).astype(INT64), 0)


@imports("ReverseSequence")
def _reverse_sequence(node: OnnxNode, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch, ones = node["time_axis"], node["batch_axis"], [1] * x.ndim
    steps = ops.arange(x.shape[time]).reshape(replace_at(ones, time, x.shape[time]))
    lengths = lengths.reshape(replace_at(ones, batch, x.shape[batch]))
    return ops.take_along_axis(x, ops.where(steps < lengths, lengths - 1 - steps, steps), time)


def _flat_index(indices: Tensor, shape: Shape) -> Tensor:
    """The position in the flattened `shape` of each tuple along the last axis."""
    return ops.broadcast_to(flat_index(_columns(indices), shape), indices.shape[:-1])


def _columns(indices: Tensor) -> list[Tensor]:
    return [as_indices(indices[..., axis]) for axis in range(int(indices.shape[-1]))]


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> Tensor:
    add = ScatterAdd(axis, x.shape[axis])
    if reduction == "none":
        return overwrite(x, indices, updates, axis)
    if reduction == "add":
        return x + add(updates, indices)
    if reduction == "max":
        return scatter_max(x, indices, updates, axis)
    if reduction == "min" and x.type.is_float:
        return -scatter_max(-x, indices, -updates, axis)
    if reduction == "mean" and x.type.is_float:
        return (x + add(updates, indices)) / (add(ops.ones_like(updates), indices) + 1)
    raise UntranslatableError(f"gradir has no rule for its reduction {reduction!r} of {x.dtype}")
