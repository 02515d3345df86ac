"""Matrix products."""

from __future__ import annotations

from gradir import ops
from gradir.ir import Shape, Tensor
from gradir.onnx.importer.matching import (
    assume_sizes,
    broadcast_shape,
    broadcastable,
    equate_axes,
    simplest,
    stretch_like,
)
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import imports
from gradir.ops.contraction import axis_labels
from gradir.ops.determinant import Det
from gradir.ops.products import MatMul


@imports("MatMul")
def _matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    a, b = equate_axes(a, -1, b, -min(b.ndim, 2))
    if min(a.ndim, b.ndim) > 2:
        a, b = broadcastable(a, b, ignore_last=2)
    return ops.matmul(a, b)


@imports("Gemm")
def _gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if a.ndim == 1:
        row = a[:, None] if node["transA"] else a[None]
        return _gemm(node, row, b, c)[0]
    flip_a, flip_b = bool(node["transA"]), bool(node["transB"])
    y = MatMul(flip_a, flip_b)(*equate_axes(a, -2 if flip_a else -1, b, -1 if flip_b else -2))
    y = y if node["alpha"] == 1 else y * node["alpha"]
    if c is None or node["beta"] == 0:
        return y
    return y + stretch_like(c if node["beta"] == 1 else c * node["beta"], y.shape)


@imports("Einsum")
def _einsum(node: OnnxNode, *operands: Tensor) -> Tensor:
    terms = node["equation"].replace(" ", "").partition("->")[0].split(",")
    labels = [
        axis_labels(term, x.ndim - len(term.replace("...", "")))
        for term, x in zip(terms, operands, strict=True)
    ]
    sizes: dict[str, Shape] = {}
    for names, x in zip(labels, operands, strict=True):
        for name, size in zip(names, x.shape, strict=True):
            sizes[name] = broadcast_shape(sizes.get(name, ()), (size,))
    shapes = [tuple(sizes[name][0] for name in names) for names in labels]
    return ops.einsum(node["equation"], *map(stretch_like, operands, shapes))


@imports("Det")
def _det(node: OnnxNode, x: Tensor) -> Tensor:
    return Det()(assume_sizes(x, dict.fromkeys([-2, -1], simplest(x.shape[-2:]))))
