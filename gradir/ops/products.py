"""The matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradir.ir import (
    Array,
    Dim,
    Emitter,
    Op,
    ShapeError,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    product,
    register_batching,
    register_gradient,
)
from gradir.ir.types import broadcast_shapes, common_dtype, require_kind
from gradir.ops.batch_axis import aligned
from gradir.ops.creation import as_operands
from gradir.ops.shape import squeeze, swapaxes


@dataclass(frozen=True)
class MatMul(Op):
    """Multiplies the last two axes, either operand transposed; the other axes broadcast."""

    traits = Trait.CONTRACTS
    transpose_a: bool = False
    transpose_b: bool = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        dtype = common_dtype("multiply", a, b)
        require_kind("multiply", a, "fiu")
        rows, inner_a = _matrix_shape(a, self.transpose_a)
        inner_b, columns = _matrix_shape(b, self.transpose_b)
        if inner_a != inner_b:
            swapped_fits = inner_a == columns
            raise ShapeError(
                f"cannot multiply {a} by {b}: inner sizes {inner_a} and {inner_b} differ",
                hint="the right operand fits if you swap its last two axes" if swapped_fits else "",
            )
        batch = broadcast_shapes("multiply", a, b, ignore_last=2)
        return TensorType(dtype, (*batch, rows, columns))

    def evaluate(self, a: Array, b: Array) -> Array:
        a = a.swapaxes(-1, -2) if self.transpose_a else a
        return a @ (b.swapaxes(-1, -2) if self.transpose_b else b)

    def to_onnx(self, emit: Emitter, a: str, b: str) -> str:
        a_type, b_type = emit.type_of(a), emit.type_of(b)
        is_transposed = self.transpose_a or self.transpose_b
        if is_transposed and a_type.is_float and a_type.ndim == b_type.ndim == 2:
            return emit.node("Gemm", a, b, transA=self.transpose_a, transB=self.transpose_b)

        def swapped(operand: str, ndim: int) -> str:
            # onnxruntime folds this Transpose into the product, so nothing is copied.
            return emit.node("Transpose", operand, perm=[*range(ndim - 2), ndim - 1, ndim - 2])

        a = swapped(a, a_type.ndim) if self.transpose_a else a
        return emit.node("MatMul", a, swapped(b, b_type.ndim) if self.transpose_b else b)


@register_gradient(MatMul, linear=True)
def _matmul_gradient(
    op: MatMul, g: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> tuple[Tensor, Tensor]:
    flip_a, flip_b = op.transpose_a, op.transpose_b
    da = MatMul(flip_b, True)(b, g) if flip_a else MatMul(False, not flip_b)(g, b)
    if b.ndim == 2 and not flip_a:  # one product over all rows, not one per batch and a sum
        a, g = _as_matrix(a), _as_matrix(g)
    return da, MatMul(True, flip_a)(g, a) if flip_b else MatMul(not flip_a, False)(a, g)


@register_batching(MatMul)
def _batch_matmul(op: MatMul, a: Tensor, b: Tensor, *, mapped: Sequence[bool]) -> Tensor:
    # A shared matrix multiplies the rows of all examples at once, and so does its gradient.
    if not mapped[1] and b.ndim == 2:
        return _rows_times(_flipped(a) if op.transpose_a else a, b, op.transpose_b)
    if not mapped[0] and a.ndim == 2:
        return _flipped(_rows_times(b if op.transpose_b else _flipped(b), a, not op.transpose_a))
    a, b = aligned([a, b], mapped)
    if _matrix_shape(a.type, op.transpose_a)[1] == 1:  # an outer product, which can be fused
        return (_flipped(a) if op.transpose_a else a) * (_flipped(b) if op.transpose_b else b)
    return op(a, b)


def _rows_times(rows: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
    result = MatMul(transpose_b=transposed)(_as_matrix(rows), matrix)
    return result.reshape(*rows.shape[:-1], result.shape[-1])


def _flipped(x: Tensor) -> Tensor:
    """Each matrix transposed. That moves nothing in a single row or column."""
    *batch, rows, columns = x.shape
    return x.reshape(*batch, columns, rows) if 1 in (rows, columns) else swapaxes(x, -1, -2)


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """NumPy's matrix product, `a @ b`."""
    a, b = as_operands(a, b)
    if not (a.ndim and b.ndim):
        raise ShapeError(f"cannot multiply {a.type} by {b.type} as matrices", hint="use *")
    result = MatMul()(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return squeeze(result, [axis for axis, x in [(-2, a), (-1, b)] if x.ndim == 1])


def _matrix_shape(operand: TensorType, transposed: bool) -> tuple[Dim, Dim]:
    rows, columns = operand.shape[-2:]
    return (columns, rows) if transposed else (rows, columns)


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(product(x.shape[:-1]), x.shape[-1])
