"""ONNX's sequences, where their length is known at import or their items have one shape."""

from __future__ import annotations

from gradir import ops
from gradir.ir import Symbolic, Tensor
from gradir.ir.types import normalize_axis
from gradir.onnx import limits
from gradir.onnx.importer.converters.slicing import join
from gradir.onnx.importer.node import OnnxNode, Value
from gradir.onnx.importer.stacked import StackedSequence, stacked
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.ops.slicing import split_by_sizes

Tensors = list[Tensor]
Items = Tensors | StackedSequence


@imports("SequenceConstruct", "SequenceEmpty")
def _construct(node: OnnxNode, *items: Tensor) -> Tensors:
    return list(items)


@imports("SequenceLength")
def _length(node: OnnxNode, items: Items) -> Tensor:
    return ops.constant(len(items) if isinstance(items, list) else items.items.shape[0])


@imports("SequenceAt")
def _at(node: OnnxNode, items: Items, position: Tensor) -> Tensor:
    known = node.tracked(position)
    if isinstance(items, list) and known is not None and known.dtype != object:
        return items[node.integer(position, "position")]
    return ops.take(stacked(items), position.reshape(()), 0)


@imports("SequenceInsert")
def _insert(node: OnnxNode, items: Items, item: Tensor, position: Tensor | None = None) -> Items:
    if isinstance(items, StackedSequence) and position is None:
        return StackedSequence(stacked([item])).after(items)
    items = list(items)
    index = len(items) if position is None else node.integer(position, "position")
    return [*items[:index], item, *items[index:]]


@imports("SequenceErase")
def _erase(node: OnnxNode, items: Items, position: Tensor | None = None) -> Tensors:
    kept = list(items)
    del kept[-1 if position is None else node.integer(position, "position")]
    return kept


@imports("SequenceMap")
def _map(node: OnnxNode, first: Items, *others: Value) -> tuple[list[Value], ...]:
    first = list(first)
    columns = [[x] * len(first) if isinstance(x, Tensor) else list(x) for x in (first, *others)]
    rows = [node.call(node["body"], row) for row in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(node.proto.output)))


@imports("SplitToSequence")
def _split(node: OnnxNode, x: Tensor, split: Tensor | None = None) -> Items:
    axis = normalize_axis(node["axis"], x.ndim)
    if split is not None and split.ndim:
        return split_by_sizes(x, node.sizes(split, "split"), axis)
    length, size = x.shape[axis], 1 if split is None else node.integer(split, "split")
    # The standard ignores keepdims beside a split. onnxruntime does not, and PyTorch relies on it.
    keeps_axis = node["keepdims"] or size != 1
    if isinstance(length, Symbolic) or length // size > limits.MAX_TRACKED_ELEMENTS:
        if size == 1:
            items = ops.moveaxis(x, axis, 0)
            return StackedSequence(ops.expand_dims(items, axis + 1) if keeps_axis else items)
        raise UntranslatableError("the number of its parts must be fixed and small")
    parts = split_by_sizes(x, [min(size, length - at) for at in range(0, length, size)], axis)
    return parts if keeps_axis else [ops.squeeze(p, axis) for p in parts]


@imports("ConcatFromSequence")
def _concat(node: OnnxNode, items: Items) -> Tensor:
    axis = node["axis"]
    if isinstance(items, StackedSequence):
        axis = normalize_axis(axis, items.items.ndim - 1 + node["new_axis"])
        x = ops.moveaxis(items.items, 0, axis)
        if node["new_axis"]:
            return x
        return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])
    return join([ops.expand_dims(x, axis) for x in items] if node["new_axis"] else items, axis)
