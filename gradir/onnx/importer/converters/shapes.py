"""Ops that make tensors, read their shapes, or rearrange their elements."""

from __future__ import annotations

import math

import numpy as np

from gradir import ops
from gradir.ir import FLOAT32, INT64, Constant, Dim, Symbolic, Tensor, as_dim, product
from gradir.ir.dims import max_dim
from gradir.ir.types import normalize_axes
from gradir.onnx.importer.converters.control import Positions
from gradir.onnx.importer.matching import assume_sizes, broadcast_shape, stretch
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.onnx.importer.tracking import Ratio, dims_tensor
from gradir.onnx.reading import element_type


@imports("Constant")
def _constant(node: OnnxNode) -> Tensor:
    (name,) = [attribute.name for attribute in node.proto.attribute]
    if name == "value":
        return Constant(node[name])()
    if not name.startswith(("value_float", "value_int")):
        raise UntranslatableError(f"it holds a {name}")
    return ops.constant(np.array(node[name], FLOAT32 if "float" in name else INT64))


@imports("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Tensor) -> Tensor:
    value = node.get("value", np.zeros(1, FLOAT32))
    return ops.broadcast_to(Constant(value.reshape(()))(), node.sizes(shape, "shape"))


@imports("Range")
def _range(node: OnnxNode, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    if node.written_for == "BindSize":
        return Positions(as_dim(f"loop_steps_{next(node.frame.source.fragment_numbers)}"))(limit)
    (first,), (last,), (step,) = (node.numbers(x, "bounds") for x in (start, limit, delta))
    if isinstance(step, Symbolic | Ratio):
        raise UntranslatableError("its step must be constant")
    count: Dim
    if isinstance(first, float) and isinstance(last, float):
        count = math.ceil((last - first) / step)
    else:
        ratio = Ratio.of(step)
        inverse = Ratio(ratio.denominator * (1 if step > 0 else -1), abs(int(ratio.numerator)))
        count = -((Ratio.of(first) + -Ratio.of(last)) * inverse).floor()
    values = ops.arange(max_dim(count, 0)).astype(start.dtype)
    values = values if step == 1 else values * delta.reshape(())
    return values if first == 0 else values + start.reshape(())


@imports("EyeLike")
def _eye_like(node: OnnxNode, x: Tensor) -> Tensor:
    rows, columns = map(ops.arange, x.shape)
    code = node.get("dtype")
    dtype = x.dtype if code is None else element_type(code, "its result")
    return ops.equal(rows[:, None] + node["k"], columns).astype(dtype)


@imports("Shape")
def _shape(node: OnnxNode, x: Tensor) -> Tensor:
    return dims_tensor(x.shape[node.get("start") : node.get("end")])


@imports("Size")
def _size(node: OnnxNode, x: Tensor) -> Tensor:
    return ops.constant(x.size, INT64)


@imports("Reshape")
def _reshape(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    dims = node.dims(shape, "shape")
    if not node.get("allowzero"):
        dims = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
    return ops.reshape(x, dims)


@imports("Flatten")
def _flatten(node: OnnxNode, x: Tensor) -> Tensor:
    return x.reshape(product(x.shape[: node["axis"]]), product(x.shape[node["axis"] :]))


@imports("Squeeze")
def _squeeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if not (listed := node.integers(axes, "axes")):
        return ops.squeeze(x)
    unique = normalize_axes(dict.fromkeys(listed), x.ndim)
    return ops.squeeze(assume_sizes(x, dict.fromkeys(unique, 1)), unique)


@imports("Unsqueeze")
def _unsqueeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return ops.expand_dims(x, node.integers(axes, "axes") or [])


@imports("Transpose")
def _transpose(node: OnnxNode, x: Tensor) -> Tensor:
    return ops.transpose(x, node.get("perm"))


@imports("Expand")
def _expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    return stretch(x, broadcast_shape(x.shape, node.sizes(shape, "shape")))


@imports("Tile")
def _tile(node: OnnxNode, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(node.sizes(repeats, "repeats"), x.shape, strict=True))
    spread = x.reshape([size for _, dim in pairs for size in (1, dim)])
    copies = ops.broadcast_to(spread, [size for pair in pairs for size in pair])
    return copies.reshape([count * dim for count, dim in pairs])


@imports("DepthToSpace")
def _depth_to_space(node: OnnxNode, x: Tensor) -> Tensor:
    (n, depth, h, w), block = x.shape, node["blocksize"]
    c = depth // block**2
    if node.get("mode") == "CRD":
        cells = x.reshape(n, c, block, block, h, w).transpose(0, 1, 4, 2, 5, 3)
    else:
        cells = x.reshape(n, block, block, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    return cells.reshape(n, c, h * block, w * block)


@imports("SpaceToDepth")
def _space_to_depth(node: OnnxNode, x: Tensor) -> Tensor:
    (n, c, h, w), block = x.shape, node["blocksize"]
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    cells = x.reshape(n, c, h // block, block, w // block, block).transpose(order)
    return cells.reshape(n, c * block**2, h // block, w // block)
