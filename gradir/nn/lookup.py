"""Functions of indices: embeddings, one-hot vectors and the top k."""

from __future__ import annotations

import math
from typing import NamedTuple

from numpy.typing import DTypeLike

from gradir import ops
from gradir.ir import Dim, DimLike, ShapeError, Tensor, TensorLike, as_dim, upstream
from gradir.ops.creation import scalar_value
from gradir.ops.elementwise import And, Less, LessOrEqual
from gradir.ops.gather import as_indices


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def top_k(input: TensorLike, k: DimLike = 1, sorted: bool = True) -> TopK:
    """The `k` greatest along the last axis, always descending; among equals, lower index first."""
    return TopK(*ops.top_k(input, k))


def embedding_lookup(params: TensorLike, ids: TensorLike, max_norm: float | None = None) -> Tensor:
    """The rows of `params` at `ids`, shortened to `max_norm` where they are longer.

    An id out of range is an error in a session, and gives NaN in a saved file.
    """
    table, indices = ops.as_tensor(params), as_indices(ids)
    if not table.ndim:
        raise ShapeError(f"cannot look up rows of the scalar {table.type}")
    count = table.shape[0]
    safe, valid = checked_range(indices, count, f"an id is outside the range of the {count} rows")
    rows = ops.take(table, safe, 0)
    if not table.type.is_float:
        return rows
    own_axes = range(indices.ndim, rows.ndim)
    factor = ops.expand_dims(nan_unless(valid, table.dtype), own_axes)
    if max_norm is not None:
        length = ops.norm(rows, 2, own_axes, keepdims=True)
        factor = factor * max_norm / ops.maximum(length, max_norm)
    return rows * factor


def one_hot(
    indices: TensorLike,
    depth: DimLike,
    on_value: float | None = None,
    off_value: float | None = None,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A new axis of size `depth`, with 1 at each index. An index out of range gives only zeros."""
    hits = ops.equal(as_indices(indices)[..., None], ops.arange(as_dim(depth)))
    hits = ops.moveaxis(hits, -1, -1 if axis is None else axis)
    if on_value is None and off_value is None:
        return hits.astype("float32" if dtype is None else dtype)
    on, off = 1 if on_value is None else on_value, 0 if off_value is None else off_value
    pair = ops.constant([on, off], dtype)
    return ops.where(hits, pair[0], pair[1])


def checked_range(indices: Tensor, count: Dim, message: str) -> tuple[Tensor, Tensor]:
    """`indices` with 0 for those outside [0, count), and which are inside. A session checks it."""
    valid = (indices >= 0) & (indices < count)
    return ops.check(ops.all(valid), message, carrier=ops.where(valid, indices, 0)), valid


def range_checked_by(condition: Tensor) -> tuple[Tensor, int] | None:
    """The indices and their count, if this is the condition of a `checked_range` of fixed size."""
    for node in reversed(upstream([condition])):
        match node.outputs[0]:
            case Tensor(And(), [Tensor(LessOrEqual(), [low, a]), Tensor(Less(), [b, end])]):
                count = scalar_value(end)
                return (a, int(count)) if a is b and count and scalar_value(low) == 0 else None
    return None


def nan_unless(valid: Tensor, dtype: DTypeLike) -> Tensor:
    """A factor of 1 or NaN. Saved files have no checks, and this keeps a fault visible in them."""
    return ops.where(valid, ops.constant(1, dtype), math.nan)
