"""Matrix products in the shapes that cuBLAS runs fastest."""

from __future__ import annotations

from gradir.ir import Tensor, product, rewrites
from gradir.ops.products import MatMul
from gradir.ops.slicing import pad_or_crop
from gradir.passes.cuda.ops import TransposedMatMul
from gradir.passes.lowering.support import has_fixed_shapes

_ALIGNMENT = 16  # bytes
_WORTH_ALIGNING = 2**28  # multiplications


@rewrites(MatMul)
def stack_rows(tensor: Tensor) -> Tensor | None:
    """A batch times one matrix is one product, for which Gemm reads the matrix transposed."""
    match tensor:
        case Tensor(MatMul(False, True) as op, [a, b]) if a.ndim > 2 and b.ndim == 2:
            return op(a.reshape(product(a.shape[:-1]), a.shape[-1]), b).reshape(tensor.shape)
    return None


@rewrites(MatMul)
def align_rows(tensor: Tensor) -> Tensor | None:
    """Pads large products, since the fastest kernels need rows of whole 16-byte vectors."""
    assert isinstance(tensor.op, MatMul)
    if not (tensor.type.is_float and has_fixed_shapes(tensor.node)):
        return None
    (a, b), op = tensor.inputs, tensor.op
    a_axes, b_axes = "km" if op.transpose_a else "mk", "nk" if op.transpose_b else "kn"
    sizes = dict(zip(a_axes + b_axes, map(int, a.shape[-2:] + b.shape[-2:]), strict=True))
    vector = _ALIGNMENT // tensor.dtype.itemsize
    extra = {axis: -sizes[axis] % vector for axis in (a_axes[1], b_axes[1], "n")}
    if not any(extra.values()) or int(tensor.size) * sizes["k"] < _WORTH_ALIGNING:
        return None

    def resized(x: Tensor, axes: str, sign: int) -> Tensor:
        pads = [(0, sign * extra.get(axis, 0)) for axis in axes]
        return pad_or_crop(x, [(0, 0)] * (x.ndim - 2) + pads)

    return resized(op(resized(a, a_axes, 1), resized(b, b_axes, 1)), "mn", -1)


@rewrites(MatMul)
def keep_transposed(tensor: Tensor) -> Tensor | None:
    """With its optimiser off, onnxruntime would copy a batched product's transposed operand."""
    op, (a, b) = tensor.op, tensor.inputs
    assert isinstance(op, MatMul)
    is_batched = max(a.ndim, b.ndim) > 2 and tensor.type.is_float and has_fixed_shapes(tensor.node)
    return TransposedMatMul(op)(a, b) if is_batched and (op.transpose_a or op.transpose_b) else None
