"""Legalization: what is written in place of a node that a provider has no kernel for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import numpy_helper

from gradir.ir import FLOAT16, FLOAT32, INT64, DType, Emitter, Node, Target, Tensor, TensorType
from gradir.ir.dims import max_dim
from gradir.ops.arithmetic import Maximum, Minimum, Mod, Pow
from gradir.ops.elementwise import Predicate, Where
from gradir.ops.gather import ScatterAdd
from gradir.ops.products import MatMul
from gradir.ops.reduction import ArgMax, Reduction
from gradir.ops.shape import zeros
from gradir.ops.slicing import Pad, concatenate, replace_at, slice_axis

_NO_KERNEL_BELOW_32_BITS = Maximum | Minimum | Mod | Pow | Predicate | Pad | MatMul
_NO_UNSIGNED_KERNEL = Reduction | ArgMax | Where


@dataclass(frozen=True, kw_only=True)
class KernelTable:
    """Where the kernels of onnxruntime's providers differ."""

    has_half_arithmetic: bool
    pads_integers: bool


_TABLES = {
    "cpu": KernelTable(has_half_arithmetic=False, pads_integers=True),
    "cuda": KernelTable(has_half_arithmetic=True, pads_integers=False),
}


def kernel_table(target: Target) -> KernelTable:
    return _TABLES[target.kind]


def legalize(emit: Emitter, node: Node, operands: list[str], table: KernelTable) -> tuple[str, ...]:
    """Append the ONNX nodes for `node`, and return the values of its results."""
    if node.op.foldable and not node.op.binds_sizes and all(0 in y.shape for y in node.outputs):
        return tuple(_empty(emit, y.type) for y in node.outputs)
    if not table.pads_integers and isinstance(node.op, Pad) and node.inputs[0].dtype.kind in "iu":
        return (emit.inline(partial(_pad_by_joining, node.op), *operands),)
    if wide := _wider_type(node, table):
        return (emit.inline(_computed_in(wide, node), *operands),)
    result = node.op.to_onnx(emit, *operands)
    return (result,) if isinstance(result, str) else tuple(result)


def _empty(emit: Emitter, type: TensorType) -> str:
    """onnxruntime's optimiser mishandles a Reshape or an Expand whose result is empty."""
    if type.is_static:
        return emit.constant(np.zeros(type.shape, type.dtype))
    zero = numpy_helper.from_array(np.zeros(1, type.dtype))
    return emit.node("ConstantOfShape", emit.sizes(type.shape), value=zero)


def _pad_by_joining(op: Pad, x: Tensor) -> Tensor:
    """CUDA has no Pad of integers."""
    for axis, pair in enumerate(op.pads):
        if pair != (0, 0):
            before, after = (zeros(replace_at(x.shape, axis, max_dim(n, 0)), x.dtype) for n in pair)
            joined = concatenate([before, x, after], axis)
            x = slice_axis(joined, axis, max_dim(-pair[0], 0), x.shape[axis] + sum(pair))
    return x


def _wider_type(node: Node, table: KernelTable) -> DType | None:
    """The element type to compute in, if there is no kernel for the operands' own."""
    if isinstance(node.op, ScatterAdd):
        return (
            FLOAT32 if node.outputs[0].dtype == FLOAT16 and not table.has_half_arithmetic else None
        )
    if not node.inputs or (dtype := node.inputs[-1].dtype).kind not in "iu":
        return None
    if dtype.itemsize < 4 and isinstance(node.op, _NO_KERNEL_BELOW_32_BITS | _NO_UNSIGNED_KERNEL):
        return np.dtype(np.int32)
    fits = dtype == np.uint32 or (dtype == np.uint64 and isinstance(node.op, Where))
    return INT64 if fits and isinstance(node.op, _NO_UNSIGNED_KERNEL) else None


def _computed_in(wide: DType, node: Node) -> Callable[..., Tensor]:
    narrow = node.inputs[0 if isinstance(node.op, ScatterAdd) else -1].dtype

    def build(*operands: Tensor) -> Tensor:
        widened = [x.astype(wide) if x.dtype == narrow else x for x in operands]
        return node.op(*widened).astype(node.outputs[0].dtype)

    return build
