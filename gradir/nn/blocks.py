"""Moves between the spatial axes and the batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradir import ops
from gradir.ir import Dim, ShapeError, Tensor, TensorLike, as_shape
from gradir.ir.dims import is_negative
from gradir.nn.formats import PerAxis
from gradir.ops.blocking import Blocking, Reblock
from gradir.ops.slicing import Pads, pad_or_crop


def space_to_batch(
    input: TensorLike, block_shape: PerAxis, paddings: Sequence[Sequence[Dim]]
) -> Tensor:
    """Pad the axes after the batch with zeros, and make each phase of the block its own image."""
    x = ops.as_tensor(input)
    blocking, axes = _blocking(x, block_shape)
    padded = pad_or_crop(x, _amounts(x, axes, paddings, "paddings"))
    size = padded.shape[1 : len(axes) + 1]
    spare = [n % block for n, block in zip(size, blocking.block, strict=True)]
    uneven = f"the padded size {size} is not a multiple of the block {blocking.block}"
    if any(is_negative(-n) for n in spare):
        raise ShapeError(uneven)
    if sum(spare) != 0:  # only a run will tell
        padded = ops.check(ops.equal(ops.constant(sum(spare)), 0), uneven, carrier=padded)
    return Reblock(Blocking.plain(len(axes)), blocking, size, axes)(padded)


def batch_to_space(
    input: TensorLike, block_shape: PerAxis, crops: Sequence[Sequence[Dim]]
) -> Tensor:
    """The inverse of `space_to_batch`: interleave the phases, and crop."""
    x = ops.as_tensor(input)
    blocking, axes = _blocking(x, block_shape)
    size = tuple(x.shape[axis] * block for axis, block in zip(axes, blocking.block, strict=True))
    whole = Reblock(blocking, Blocking.plain(len(axes)), size, axes)(x)
    return pad_or_crop(whole, [(-a, -b) for a, b in _amounts(x, axes, crops, "crops")])


def _blocking(x: Tensor, block_shape: PerAxis) -> tuple[Blocking, tuple[int, ...]]:
    """A single number stands for a square block."""
    block = tuple(map(int, block_shape if isinstance(block_shape, Iterable) else [block_shape] * 2))
    if not 0 < len(block) < x.ndim or min(block) < 1:
        raise ShapeError(f"the block {block} does not fit {x.type}")
    return Blocking.aligned(block), tuple(range(1, len(block) + 1))


def _amounts(x: Tensor, axes: Sequence[int], pairs: Sequence[Sequence[Dim]], what: str) -> Pads:
    given = [as_shape(pair) for pair in pairs]
    if len(given) != len(axes) or any(len(p) != 2 or any(map(is_negative, p)) for p in given):
        raise ShapeError(f"{what} must be {len(axes)} pairs of non-negative sizes, not {pairs}")
    return ((0, 0), *((a, b) for a, b in given), *[(0, 0)] * (x.ndim - len(axes) - 1))
