"""Helpers for batching rules. A *mapped* tensor has the examples along an added first axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradir.ir import Dim, Op, Tensor
from gradir.ops.shape import broadcast_to, with_rank


def count_examples(operands: Sequence[Tensor], mapped: Sequence[bool]) -> Dim:
    return operands[list(mapped).index(True)].shape[0]


def repeat_for_each(x: Tensor, count: Dim) -> Tensor:
    """A shared tensor as a mapped one."""
    return broadcast_to(x, (count, *x.shape))


def all_mapped(operands: Sequence[Tensor], mapped: Sequence[bool]) -> list[Tensor]:
    """The operands, with the shared ones repeated for each example."""
    count = count_examples(operands, mapped)
    return [x if m else repeat_for_each(x, count) for x, m in zip(operands, mapped, strict=True)]


def with_example_rank(x: Tensor, ndim: int) -> Tensor:
    """A mapped tensor whose examples have leading axes of size 1, as broadcasting sees them."""
    return x.reshape(x.shape[0], *[1] * (ndim + 1 - x.ndim), *x.shape[1:])


def aligned(operands: Sequence[Tensor], mapped: Sequence[bool]) -> list[Tensor]:
    """The operands, such that they broadcast as one example's do. Shared ones are not touched."""
    pairs = list(zip(operands, mapped, strict=True))
    ndim = max(x.ndim - m for x, m in pairs)
    return [with_example_rank(x, ndim) if m else x for x, m in pairs]


def first_mapped(operands: Sequence[Tensor], mapped: Sequence[bool]) -> list[Tensor]:
    """The operands at one rank, for an op whose others broadcast to the first."""
    first, *others = aligned(operands, mapped)
    ndim = max(x.ndim for x in (first, *others))
    if not mapped[0]:
        first = repeat_for_each(with_rank(first, ndim - 1), count_examples(operands, mapped))
    return [first, *(with_rank(x, ndim) for x in others)]


def merge_examples(x: Tensor) -> Tensor:
    """A mapped tensor with its examples joined along their own first axis."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def on_merged_examples(op: Op, x: Tensor, *shared: Tensor) -> Tensor:
    """For an op that treats the first axis of its first operand as a batch already."""
    y = op(merge_examples(x), *shared)
    return y.reshape(*x.shape[:2], *y.shape[1:])


def next_axes(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def along_next_axes(op: Any) -> Op:
    """`op` with its attribute `axis`, or else `axes`, counted from behind the examples' axis."""
    changes = {"axis": op.axis + 1} if hasattr(op, "axis") else {"axes": next_axes(op.axes)}
    moved: Op = replace(op, **changes)
    return moved
