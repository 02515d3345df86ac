"""Rearrangements that undo or extend each other."""

from __future__ import annotations

from gradir import ops
from gradir.ir import Tensor, rewrites
from gradir.ir.dims import never_negative
from gradir.ops.products import MatMul
from gradir.ops.reduction import Reduction
from gradir.ops.shape import Broadcast, Reshape, Transpose
from gradir.ops.slicing import Concat, Flip, Pad, Slice, pad_or_crop


@rewrites(Reshape, Broadcast, Slice, Concat, Reduction)
def drop_idle_op(tensor: Tensor) -> Tensor | None:
    """These ops do nothing if they keep the shape."""
    return next((x for x in tensor.inputs if x.shape == tensor.shape), None)


@rewrites(Reshape)
def merge_reshapes(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Reshape() as outer, [Tensor(Reshape(), [x])]):
            return outer(x)
    return None


@rewrites(Transpose)
def merge_transposes(tensor: Tensor) -> Tensor | None:
    """Two permutations in a row are one, and one that moves only axes of size 1 is a reshape."""
    match tensor:
        case Tensor(Transpose(outer), [Tensor(Transpose(inner), [x])]):
            return ops.transpose(x, [inner[axis] for axis in outer])
        case Tensor(Transpose(order), [x]):
            moved = [axis for axis in order if x.shape[axis] != 1]
            return Reshape(tensor.shape)(x) if moved == sorted(moved) else None
    return None


@rewrites(Flip)
def merge_flips(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Flip(outer), [Tensor(Flip(inner), [x])]):
            return ops.flip(x, set(outer) ^ set(inner))
    return None


@rewrites(Pad)
def merge_pads(tensor: Tensor) -> Tensor | None:
    """Amounts add up, unless the first op crops what the second would put back as zeros."""
    match tensor:
        case Tensor(Pad(outer), [Tensor(Pad(inner), [x])]) if all(
            never_negative(amount) for pair in inner for amount in pair
        ):
            return pad_or_crop(
                x, [(a + c, b + d) for (a, b), (c, d) in zip(inner, outer, strict=True)]
            )
        case Tensor(Pad(pads), [x]):
            return x if all(pair == (0, 0) for pair in pads) else None
    return None


@rewrites(Slice)
def merge_slices(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Slice() as outer, [Tensor(Slice() as inner, [x])]):
            axes = list(zip(inner.starts, inner.steps, outer.starts, outer.steps, strict=True))
            starts = tuple(first + second * step for first, step, second, _ in axes)
            return Slice(starts, outer.sizes, tuple(a * b for _, a, _, b in axes))(x)
    return None


@rewrites(Slice)
def slice_concatenated_part(tensor: Tensor) -> Tensor | None:
    match tensor:
        case Tensor(Slice() as cut, [Tensor(Concat(axis), parts)]):
            start = cut.starts[axis]
            for part in parts:
                if start == 0 and part.shape == tensor.shape and cut.steps[axis] == 1:
                    return part
                start -= part.shape[axis]
    return None


@rewrites(MatMul)
def absorb_transposes(tensor: Tensor) -> Tensor | None:
    """A product reads a transposed operand for free."""
    match tensor:
        case Tensor(MatMul(flip_a, flip_b), [a, b]):
            if _swaps_last_axes(a):
                return MatMul(not flip_a, flip_b)(a.inputs[0], b)
            if _swaps_last_axes(b):
                return MatMul(flip_a, not flip_b)(a, b.inputs[0])
    return None


def _swaps_last_axes(x: Tensor) -> bool:
    return x.op == Transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


RULES = (
    drop_idle_op,
    merge_reshapes,
    merge_transposes,
    merge_flips,
    merge_pads,
    merge_slices,
    slice_concatenated_part,
    absorb_transposes,
)
