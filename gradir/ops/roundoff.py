"""Ops that replace a rounding error by the exact zero that it stands for.

In exact arithmetic they change nothing, so their gradients ignore the mask: a value that is zero
still depends on its operands.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import Composite, Tensor, TensorType, register_batching, register_gradient
from gradir.ops.batch_axis import aligned, first_mapped, merge_examples, with_example_rank
from gradir.ops.creation import arange
from gradir.ops.elementwise import where
from gradir.ops.gather import ScatterAdd, Take
from gradir.ops.shape import broadcast_to


class ClearRoundoff(Composite):
    """The product of `x` and a mask of ones and zeros that broadcasts to it."""

    def infer(self, x: TensorType, mask: TensorType) -> TensorType:
        return x

    def expand(self, x: Tensor, mask: Tensor) -> Tensor:
        return x * mask


@register_gradient(ClearRoundoff, linear=True)
def _clear_gradient(
    op: ClearRoundoff, g: Tensor, y: Tensor, x: Tensor, mask: Tensor
) -> tuple[Tensor, None]:
    return g, None


@register_batching(ClearRoundoff)
def _batch_clear(op: ClearRoundoff, *operands: Tensor, mapped: Sequence[bool]) -> Tensor:
    return op(*first_mapped(operands, mapped))


class TakeCleared(Composite):
    """The `rows` of a matrix, with its `zero_rows` in their place where `keep` is false.

    Where rows must be gathered anyway, this clears them without another pass over memory.
    """

    def infer(
        self, x: TensorType, keep: TensorType, rows: TensorType, zero_rows: TensorType
    ) -> TensorType:
        return Take(0).infer(x, rows)

    def expand(self, x: Tensor, keep: Tensor, rows: Tensor, zero_rows: Tensor) -> Tensor:
        return Take(0)(x, where(keep, rows, zero_rows))


@register_gradient(TakeCleared, linear=True)
def _take_cleared_gradient(
    op: TakeCleared, g: Tensor, y: Tensor, x: Tensor, keep: Tensor, rows: Tensor, zero_rows: Tensor
) -> tuple[Tensor, None, None, None]:
    updates = g.reshape(rows.size, x.shape[1])
    indices = broadcast_to(rows.reshape(rows.size, 1), updates.shape)
    return ScatterAdd(0, x.shape[0])(updates, indices), None, None, None


@register_batching(TakeCleared)
def _batch_take_cleared(op: TakeCleared, x: Tensor, *tables: Tensor) -> Tensor:
    keep, rows, zero_rows = aligned(tables, [True] * 3)
    starts = with_example_rank(arange(x.shape[0]) * x.shape[1], rows.ndim - 1)
    return op(merge_examples(x), keep, rows + starts, zero_rows + starts)
