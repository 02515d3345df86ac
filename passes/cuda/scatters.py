"""Replaces onnxruntime's scatter-add, whose float atomics round differently in every run."""

from __future__ import annotations

from gradir.ir import Tensor, rewrites
from gradir.ops.gather import ScatterAdd
from gradir.ops.shape import Broadcast, with_rank
from gradir.passes.cuda.ops import FixedPointScatterAdd
from gradir.passes.lowering.support import has_fixed_shapes


@rewrites(ScatterAdd)
def scatter_in_fixed_point(tensor: Tensor) -> Tensor | None:
    """Integers need no such care, and 64 bits of fixed point are too few for float64."""
    op, (updates, indices) = tensor.op, tensor.inputs
    assert isinstance(op, ScatterAdd)
    if not (has_fixed_shapes(tensor.node) and tensor.type.is_float and tensor.dtype.itemsize <= 4):
        return None
    if isinstance(indices.op, Broadcast):
        source = with_rank(indices.inputs[0], indices.ndim)
        if source.size == source.shape[op.axis] == indices.shape[op.axis]:
            indices = source.reshape(-1)
    return FixedPointScatterAdd(op.axis, int(op.size))(updates, indices)
