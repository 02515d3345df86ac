"""ONNX's sequences, where their length and the positions in them are known at import."""

from __future__ import annotations

from gradir import ops
from gradir.ir import Symbolic, Tensor
from gradir.ir.types import normalize_axis
from gradir.onnx import limits
from gradir.onnx.importer.converters.slicing import join
from gradir.onnx.importer.node import OnnxNode, Value
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.ops.slicing import split_by_sizes

Tensors = list[Tensor]


@imports("SequenceConstruct", "SequenceEmpty")
def _construct(node: OnnxNode, *items: Tensor) -> Tensors:
    return list(items)


@imports("SequenceLength")
def _length(node: OnnxNode, items: Tensors) -> Tensor:
    return ops.constant(len(items))


@imports("SequenceAt")
def _at(node: OnnxNode, items: Tensors, position: Tensor) -> Tensor:
    return items[node.integer(position, "position")]


@imports("SequenceInsert")
def _insert(
    node: OnnxNode, items: Tensors, item: Tensor, position: Tensor | None = None
) -> Tensors:
    index = len(items) if position is None else node.integer(position, "position")
    return [*items[:index], item, *items[index:]]


@imports("SequenceErase")
def _erase(node: OnnxNode, items: Tensors, position: Tensor | None = None) -> Tensors:
    kept = list(items)
    del kept[-1 if position is None else node.integer(position, "position")]
    return kept


@imports("SequenceMap")
def _map(node: OnnxNode, first: Tensors, *others: Tensors | Tensor) -> tuple[list[Value], ...]:
    columns = [x if isinstance(x, list) else [x] * len(first) for x in (first, *others)]
    rows = [node.call(node["body"], row) for row in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(node.proto.output)))


@imports("SplitToSequence")
def _split(node: OnnxNode, x: Tensor, split: Tensor | None = None) -> Tensors:
    axis = normalize_axis(node["axis"], x.ndim)
    if split is not None and split.ndim:
        return split_by_sizes(x, node.sizes(split, "split"), axis)
    length, size = x.shape[axis], 1 if split is None else node.integer(split, "split")
    if isinstance(length, Symbolic) or length // size > limits.MAX_TRACKED_ELEMENTS:
        raise UntranslatableError("the number of its parts must be fixed and small")
    parts = split_by_sizes(x, [min(size, length - at) for at in range(0, length, size)], axis)
    return parts if split is not None or node["keepdims"] else [ops.squeeze(p, axis) for p in parts]


@imports("ConcatFromSequence")
def _concat(node: OnnxNode, items: Tensors) -> Tensor:
    axis = node["axis"]
    return join([ops.expand_dims(x, axis) for x in items] if node["new_axis"] else items, axis)
