"""Legalization: what is written in place of a node that a provider has no kernel for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import numpy_helper

from gradir.ir import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT64,
    DType,
    Emitter,
    Node,
    Op,
    Target,
    Tensor,
    TensorType,
)
from gradir.ir.dims import max_dim
from gradir.ir.effects import Effect
from gradir.onnx.opaque import Opaque
from gradir.ops.activation import Relu, Softmax
from gradir.ops.arithmetic import Abs, Add, Div, Maximum, Minimum, Mod, Mul, Neg, Pow, Square, Sub
from gradir.ops.blocking import Reblock
from gradir.ops.elementwise import Cast, Identity, Predicate, StopGradient, Where
from gradir.ops.fence import Fence
from gradir.ops.gather import ScatterAdd, Take, TakeAlongAxis
from gradir.ops.nonlinear import Gelu
from gradir.ops.normalization import Normalization
from gradir.ops.products import MatMul
from gradir.ops.reduction import ArgMax, Reduction
from gradir.ops.shape import Broadcast, Reshape, Transpose, zeros
from gradir.ops.slicing import Concat, Flip, Pad, Slice, concatenate, replace_at, slice_axis
from gradir.ops.transcendental import Sigmoid, Tanh

_NO_KERNEL_BELOW_32_BITS = Maximum | Minimum | Mod | Pow | Predicate | Pad | MatMul
_NO_UNSIGNED_KERNEL = Reduction | ArgMax | Where
_ANY_TYPE = (Cast, Identity, StopGradient, Reshape, Effect, Opaque)
_BFLOAT16_ON_CUDA = (
    *(Transpose, Broadcast, Slice, Pad, Flip, Concat, Reblock, Take, TakeAlongAxis, Where, Fence),
    *(
        Add,
        Sub,
        Mul,
        Div,
        Neg,
        Abs,
        Square,
        Relu,
        Sigmoid,
        Tanh,
        Gelu,
        Softmax,
        MatMul,
        Normalization,
    ),
)


@dataclass(frozen=True, kw_only=True)
class KernelTable:
    """Where the kernels of onnxruntime's providers differ."""

    has_half_arithmetic: bool
    pads_integers: bool
    bfloat16_ops: tuple[type[Op], ...] = ()
    """The ops that take bfloat16, both in opset 21's schemas and in the provider's kernels."""


_TABLES = {
    "cpu": KernelTable(has_half_arithmetic=False, pads_integers=True),
    "cuda": KernelTable(
        has_half_arithmetic=True, pads_integers=False, bfloat16_ops=_BFLOAT16_ON_CUDA
    ),
}


def kernel_table(target: Target) -> KernelTable:
    return _TABLES[target.kind]


def legalize(emit: Emitter, node: Node, operands: list[str], table: KernelTable) -> tuple[str, ...]:
    """Append the ONNX nodes for `node`, and return the values of its results."""
    if node.op.foldable and not node.op.binds_sizes and all(0 in y.shape for y in node.outputs):
        return tuple(_empty(emit, y.type) for y in node.outputs)
    if not table.pads_integers and isinstance(node.op, Pad) and node.inputs[0].dtype.kind in "iu":
        return (emit.inline(partial(_pad_by_joining, node.op), *operands),)
    if _lacks_bfloat16(node, table):
        return emit.multi_inline(_computed_in(FLOAT32, BFLOAT16, node), *operands)
    if wide := _wider_type(node, table):
        narrow = node.inputs[0 if isinstance(node.op, ScatterAdd) else -1].dtype
        return emit.multi_inline(_computed_in(wide, narrow, node), *operands)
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


def _lacks_bfloat16(node: Node, table: KernelTable) -> bool:
    is_native = bool(node.op.bodies) or isinstance(node.op, _ANY_TYPE + table.bfloat16_ops)
    return not is_native and any(x.dtype == BFLOAT16 for x in node.inputs)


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


def _computed_in(wide: DType, narrow: DType, node: Node) -> Callable[..., list[Tensor]]:
    def build(*operands: Tensor) -> list[Tensor]:
        results = node.op.apply(*(x.astype(wide) if x.dtype == narrow else x for x in operands))
        return [new.astype(old.dtype) for new, old in zip(results, node.outputs, strict=True)]

    return build
