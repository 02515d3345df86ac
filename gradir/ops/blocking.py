"""Space-to-batch as a layout: one op enters it, leaves it, or changes the block."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import reduce
from operator import and_

from gradir.ir import (
    BOOL,
    FLOAT32,
    Composite,
    Dim,
    Masked,
    Shape,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    ceil_divide,
    product,
    register_batching,
    register_gradient,
)
from gradir.ops.batch_axis import next_axes
from gradir.ops.creation import arange
from gradir.ops.elementwise import where
from gradir.ops.gather import transpose_by_rows
from gradir.ops.shape import broadcast_to, transpose
from gradir.ops.slicing import pad_or_crop, replace_at


@dataclass(frozen=True)
class Blocking:
    """Cell p of an axis lies at (p + offset) // block, in the image of phase (p + offset) % block.

    Phases are the leading part of the batch axis. Cells that hold no p are the alignment padding.
    """

    block: tuple[int, ...]
    offsets: tuple[int, ...]

    @classmethod
    def aligned(cls, block: tuple[int, ...]) -> Blocking:
        return cls(block, (0,) * len(block))

    @classmethod
    def plain(cls, ndim: int) -> Blocking:
        return cls.aligned((1,) * ndim)

    @property
    def phases(self) -> int:
        return int(product(self.block))

    @property
    def is_plain(self) -> bool:
        return self.phases == 1

    def blocked_size(self, size: Shape) -> Shape:
        axes = zip(size, self.offsets, self.block, strict=True)
        return tuple(ceil_divide(n + offset, block) for n, offset, block in axes)

    def padding(self, size: Shape) -> tuple[tuple[Dim, Dim], ...]:
        axes = zip(size, self.blocked_size(size), self.offsets, self.block, strict=True)
        return tuple((offset, cells * block - n - offset) for n, cells, offset, block in axes)

    def is_exact(self, size: Shape) -> bool:
        """Whether there is no alignment padding."""
        return all(pair == (0, 0) for pair in self.padding(size))


@dataclass(frozen=True)
class Reblock(Composite):
    """From one blocking of `axes`, whose true extent is `size`, to another.

    The operand's alignment padding is ignored, and the result's is zero. So with equal blockings
    this op only clears the padding, and it is its own gradient with the blockings swapped.
    """

    traits = Trait.EXACT
    source: Blocking
    target: Blocking
    size: Shape
    axes: tuple[int, ...]
    batch_axis: int = 0
    settled: bool = field(default=False, compare=False)
    """Whether the optimiser chose this blocking, so that optimising again need not undo it."""

    @property
    def kind(self) -> str:
        if self.source.is_plain != self.target.is_plain:
            return "SpaceToBatch" if self.source.is_plain else "BatchToSpace"
        return "ClearPadding" if self.source == self.target else "Reblock"

    def infer(self, x: TensorType) -> TensorType:
        batch = x.shape[self.batch_axis]
        if isinstance(batch, int) and batch % self.source.phases:
            raise ShapeError(f"cannot move the batch of {x} into blocks of {self.source.block}")
        sizes = dict(zip(self.axes, self.target.blocked_size(self.size), strict=True))
        sizes[self.batch_axis] = batch // self.source.phases * self.target.phases
        return x.with_shape(sizes.get(axis, dim) for axis, dim in enumerate(x.shape))

    def expand(self, x: Tensor) -> Tensor:
        source, target = self.source, self.target
        plain = Blocking.plain(len(self.axes))
        if x.dtype == BOOL:  # onnxruntime neither pads nor selects booleans everywhere
            return self.expand(x.astype(FLOAT32)).astype(BOOL)
        if source == target:
            return x if source.is_exact(self.size) else where(self.true_cells(x), x, 0)
        if source.is_plain:
            padded = self._pad(x, target.padding(self.size))
            return self._regroup(padded, source, target, target.blocked_size(self.size))
        if target.is_plain:
            whole = self._regroup(x, source, target, source.blocked_size(self.size))
            return self._pad(whole, tuple((-a, -b) for a, b in source.padding(self.size)))
        coarser = max(source, target, key=lambda blocking: blocking.phases)
        nested = all(
            c % a == c % b == 0
            for a, b, c in zip(source.block, target.block, coarser.block, strict=True)
        )
        if not nested or any(source.offsets + target.offsets):
            return replace(self, source=plain).expand(replace(self, target=plain).expand(x))
        return self._step(x, coarser)

    def true_cells(self, x: Tensor) -> Tensor:
        """Where `x`, which is in the source blocking, is not alignment padding."""
        block = self.source.block
        batch = x.shape[self.batch_axis] // self.source.phases
        masks = []
        for index, axis in enumerate(self.axes):
            if self.source.padding(self.size)[index] != (0, 0):
                phase = arange(block[index]).reshape(replace_at([1] * (len(block) + 1), index, -1))
                phase = broadcast_to(phase, (*block, batch))
                phase = phase.reshape(replace_at([1] * x.ndim, self.batch_axis, phase.size))
                cell = arange(x.shape[axis]).reshape(replace_at([1] * x.ndim, axis, x.shape[axis]))
                position = cell * block[index] + phase - self.source.offsets[index]
                masks.append((position >= 0) & (position < self.size[index]))
        return reduce(and_, masks)

    def _step(self, x: Tensor, coarser: Blocking) -> Tensor:
        """Between blocks of which one is a multiple of the other: a single transposition."""
        source, target = self.source, self.target
        finer = source if coarser is target else target
        cells = coarser.blocked_size(self.size)
        axes = zip(cells, coarser.block, finer.block, finer.blocked_size(self.size), strict=True)
        spare = [n * (coarse // fine) - needed for n, coarse, fine, needed in axes]
        x = replace(self, target=source).expand(x)
        if finer is source:
            return self._regroup(self._pad(x, tuple((0, n) for n in spare)), source, target, cells)
        return self._pad(self._regroup(x, source, target, cells), tuple((0, -n) for n in spare))

    def _pad(self, x: Tensor, pads: tuple[tuple[Dim, Dim], ...]) -> Tensor:
        by_axis = dict(zip(self.axes, pads, strict=True))
        return pad_or_crop(x, [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)])

    def _regroup(self, x: Tensor, source: Blocking, target: Blocking, cells: Shape) -> Tensor:
        """Write each position with the digits (cell, step, phase), and move the step digits.

        The phase is that of the finer blocking, and the cell that of the coarser. The step between
        them is part of the spatial axis in the former, and of the batch in the latter.
        """
        radix: dict[tuple[str, int], Dim] = {("own", axis): n for axis, n in enumerate(x.shape)}
        radix["own", self.batch_axis] //= source.phases
        for axis, n, a, b in zip(self.axes, cells, source.block, target.block, strict=True):
            radix |= {
                ("own", axis): n,
                ("step", axis): max(a, b) // min(a, b),
                ("phase", axis): min(a, b),
            }

        def digits(steps_in_batch: bool) -> list[list[tuple[str, int]]]:
            result = [[("own", axis)] for axis in range(x.ndim)]
            for axis in reversed(self.axes):
                result[self.batch_axis].insert(0, ("phase", axis))
                if steps_in_batch:
                    result[self.batch_axis].insert(0, ("step", axis))
                else:
                    result[axis].append(("step", axis))
            return [[digit for digit in group if radix[digit] != 1] for group in result]

        before, after = digits(source.phases > target.phases), digits(source.phases < target.phases)
        flat = [digit for group in before for digit in group]
        split = x.reshape([radix[digit] for digit in flat])
        order = [flat.index(digit) for group in after for digit in group]
        is_pixel_major = self.batch_axis > max(self.axes)
        moved = transpose_by_rows(split, order) if is_pixel_major else transpose(split, order)
        return moved.reshape([product(radix[digit] for digit in group) for group in after])


@register_gradient(Reblock, linear=True)
def _reblock_gradient(op: Reblock, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor | Masked]:
    dx = replace(op, source=op.target, target=op.source)(g).reshape(x.shape)
    # The padding may hold anything, log(0) included; the mask keeps that out of the gradient.
    return (dx if op.source.is_exact(op.size) else Masked(dx, op.true_cells(x)),)


@register_batching(Reblock)
def _batch_reblock(op: Reblock, x: Tensor) -> Tensor:
    return replace(op, axes=next_axes(op.axes), batch_axis=op.batch_axis + 1)(x)
