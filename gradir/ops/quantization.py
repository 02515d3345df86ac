"""Quantised tensors: integer *codes*, which stand for (code - zero point) * scale.

No pass folds `Unpack` or `Dequantize`, so weights stay as small in memory as they are in the file.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import ClassVar

import numpy as np

from gradir.ir import (
    Array,
    Composite,
    Constant,
    DType,
    DTypeError,
    Emitter,
    Graph,
    Indices,
    Op,
    Operand,
    Scalar,
    Tensor,
    TensorType,
    Trait,
    Variable,
    register_batching,
    register_gradient,
    transform,
)
from gradir.ir.scalars import Binary, Convert, index_value
from gradir.ir.types import broadcast_shapes, require_kind
from gradir.ops.arithmetic import Add, Div, Maximum, Minimum, Mul, Round, Sub, clip
from gradir.ops.elementwise import Cast
from gradir.ops.gather import Take
from gradir.ops.statistics import widened

INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)


class _Unpacked(Binary):
    """A code in a register of 32 bits. It is known to fit a byte."""


@dataclass(frozen=True)
class Unpack(Op):
    """The codes of `bits` bits in each byte, the lowest first, along the last axis."""

    traits = Trait.CHEAP
    foldable: ClassVar[bool] = False
    bits: int
    signed: bool = False

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    def infer(self, packed: TensorType) -> TensorType:
        if packed.dtype != UINT8 or not packed.ndim or self.bits not in (2, 4):
            raise DTypeError(f"cannot unpack codes of {self.bits} bits from {packed}")
        shape = (*packed.shape[:-1], packed.shape[-1] * self.per_byte)
        return TensorType(INT8 if self.signed else UINT8, shape)

    def table(self) -> Array:
        """For each byte, its codes."""
        codes = (np.arange(256)[:, None] >> np.arange(0, 8, self.bits)) % (1 << self.bits)
        sign = 1 << (self.bits - 1)
        return ((codes ^ sign) - sign).astype(INT8) if self.signed else codes.astype(UINT8)

    def evaluate(self, packed: Array) -> Array:
        return self.table()[packed].reshape(*packed.shape[:-1], packed.shape[-1] * self.per_byte)

    def is_fusible(self, *operands: TensorType) -> bool:
        return True

    def element(self, index: Indices, packed: Operand) -> Scalar:
        """Where the lanes of a vector lie in one word, it is loaded once and shifted for each."""
        *row, position = index
        shared = (
            size
            for size in (4, 8)
            if position.lanes > 1
            and packed.shape[-1] % size == 0
            and (position // (size * self.per_byte)).lanes == 1
        )
        size = next(shared, 1)
        dtype = np.dtype(np.uint64 if size == 8 else np.uint32)
        word, place = divmod(position, size * self.per_byte)
        parts = (packed[*row, word * size + byte].astype(dtype) << 8 * byte for byte in range(size))
        shifted = reduce(or_, parts) >> index_value(place * self.bits).astype(dtype)
        code = shifted.astype(INT32) & (1 << self.bits) - 1
        sign = code.like(self.signed << (self.bits - 1))
        return _Unpacked(INT32, (code ^ sign, sign), "-")

    def to_onnx(self, emit: Emitter, packed: str) -> str:
        codes = emit.node(
            "Gather", emit.constant(self.table()), emit.node("Cast", packed, to=INT32)
        )
        shape = self.infer(emit.type_of(packed)).shape
        return emit.node("Reshape", codes, emit.sizes(shape), allowzero=1)


@register_batching(Unpack)
def _batch_unpack(op: Unpack, packed: Tensor) -> Tensor:
    return op(packed)


@dataclass(frozen=True)
class Dequantize(Composite):
    """(codes - zero point) * scale, of the operands (codes, scale, zero point), which broadcast.

    It is written as arithmetic. onnxruntime would fuse a DequantizeLinear with the product after
    it, and round the other operand to 8 bits too.
    """

    traits = Trait.CHEAP
    foldable: ClassVar[bool] = False

    def infer(self, codes: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        require_kind("dequantise", codes, "iu")
        require_kind("dequantise with the scale", scale, "f")
        return scale.with_shape(broadcast_shapes("dequantise", codes, scale, zero_point))

    def expand(self, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (codes.astype(scale.dtype) - zero_point.astype(scale.dtype)) * scale

    def is_fusible(self, *operands: TensorType) -> bool:
        return True

    def element(self, index: Indices, codes: Operand, scale: Operand, zero: Operand) -> Scalar:
        code, offset = (_as_float(x.broadcast(index), scale.dtype) for x in (codes, zero))
        return (code - offset) * scale.broadcast(index)


class StraightThroughRound(Round):
    """Rounding whose gradient is that of the identity."""

    onnx_name = "Round"


@register_gradient(StraightThroughRound, linear=True)
def _straight_through_gradient(
    op: StraightThroughRound, g: Tensor, y: Tensor, x: Tensor
) -> tuple[Tensor]:
    warnings.warn(
        "the model quantises activations, and rounding has no gradient, so this is the "
        "straight-through estimate: the gradient passes as if nothing were rounded",
        stacklevel=1,  # one place, so that it is said once
    )
    return (g,)


class ToCodes(Cast):
    """Whole numbers as integers. Import takes the gradient of these codes to its operand."""


def dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The numbers that the codes stand for, in the scale's type."""
    return Dequantize()(codes, widened(scale), zero_point).astype(scale.dtype)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    """The nearest codes in [low, high], as floats. The gradient is 0 where they saturate."""
    x = widened(x)
    rounded = StraightThroughRound()(x / scale.astype(x.dtype))
    return clip(rounded + zero_point.astype(x.dtype), low, high)


def without_rounding(graph: Graph) -> Graph:
    """The smooth function whose true gradient is the graph's straight-through one."""
    if not any(isinstance(node.op, StraightThroughRound) for node in graph.nodes):
        return graph
    return transform(
        graph, lambda node, x: x if isinstance(node.op, StraightThroughRound) else None
    )


def stored_codes(weight: Tensor) -> Tensor | None:
    """The state that `weight` is dequantised from, if it is."""
    decoded = _rearranged_from(weight)
    if isinstance(decoded.op, Mul):  # uneven levels are looked up, and then scaled
        match _rearranged_from(decoded.inputs[0]):
            case Tensor(Take(), [Tensor(Constant()), codes]):
                decoded = _rearranged_from(codes)
    if not isinstance(decoded.op, Dequantize | Unpack):
        return None
    while isinstance(decoded.op, Dequantize | Unpack):
        decoded = _rearranged_from(decoded.inputs[0])
    return decoded if isinstance(decoded.op, Variable) else None


def unpacked_by(codes: Tensor) -> Unpack | None:
    """The op that widened these codes to bytes, if they are stored in fewer bits."""
    op = _rearranged_from(codes).op
    return op if isinstance(op, Unpack) else None


def before_quantization(x: Tensor) -> Tensor:
    """The tensor that was quantised and dequantised again to give `x`, or else `x` itself."""
    source = x
    for kind in (Mul, Sub, Minimum, Maximum, Add, StraightThroughRound, Div):
        if not isinstance(source.op, kind):
            return x
        source = source.inputs[0]
    return source if source.type == x.type else x


def _rearranged_from(x: Tensor) -> Tensor:
    while len(x.inputs) == 1 and (
        isinstance(x.op, Cast) or x.op.traits & (Trait.MOVES_DATA | Trait.VIEW)
    ):
        (x,) = x.inputs
    return x


def _as_float(code: Scalar, dtype: DType) -> Scalar:
    """By way of int32, the only integers that processors convert a vector of."""
    if isinstance(code, Convert) and isinstance(code.operands[0], _Unpacked):
        return code.operands[0].astype(dtype)  # narrowing it would cost more than all the rest
    is_narrow = code.dtype.kind in "iu" and code.dtype.itemsize < 4
    return (code.astype(INT32) if is_narrow else code).astype(dtype)
