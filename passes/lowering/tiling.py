"""Tilings: how a convolution's axes are cut into tiles, each computed by a bilinear algorithm."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from gradir.ir import Array, Dim, Symbolic
from gradir.ir.dims import ceil_divide
from gradir.ir.spans import estimate
from gradir.passes.forms.algorithms import Algorithm, algorithm
from gradir.passes.forms.geometry import Geometry, Part


class Sweep(NamedTuple):
    """One axis of a convolution, or of its input gradient, as a gather.

    Each step moves `read_step` cells along the operand, and gives one output for each phase.
    """

    read_step: int
    phases: tuple[tuple[tuple[int, int], ...], ...]
    """For each output of a step: the offset of every cell that it reads, and the tap it meets."""

    @classmethod
    def of(cls, geometry: Geometry, axis: int, result: Part) -> Sweep:
        """The filter gradient visits the cells that the forward op does."""
        window = geometry.window
        stride, before = window.strides[axis], int(window.pads[axis][0])
        offsets = [tap * window.dilations[axis] - before for tap in range(window.kernel[axis])]
        taps = [(offset, tap) for tap, offset in enumerate(offsets)]
        if result is not Part.INPUT:
            return cls(stride, (tuple(taps),))
        phases = (
            sorted(((phase - at) // stride, tap) for at, tap in taps if (phase - at) % stride == 0)
            for phase in range(stride)
        )
        return cls(1, tuple(map(tuple, phases)))

    @property
    def first(self) -> int:
        """The offset of the first cell that a step reads."""
        return min(offset for phase in self.phases for offset, _ in phase)

    @property
    def span(self) -> int:
        """From the first cell that a step reads to the last."""
        return max(offset for phase in self.phases for offset, _ in phase) - self.first + 1


@dataclass(frozen=True)
class AxisTiling:
    """Tiles of `steps` steps of a sweep.

    The cells of a tile lie `rate` apart, and `rate` tiles interleave. That is space-to-batch, done
    in the addresses.
    """

    sweep: Sweep
    kernel: int
    rate: int
    steps: int
    written_size: Dim

    @property
    def algorithm(self) -> Algorithm:
        return _tile_algorithm(self.sweep, self.kernel, self.rate, self.steps)

    @property
    def tiles(self) -> Dim:
        length = ceil_divide(self.written_size, len(self.sweep.phases))
        if self.rate == 1:
            return ceil_divide(length, self.steps)
        if isinstance(length, Symbolic):  # the last tiles may lie outside altogether
            return ceil_divide(length, self.steps * self.rate) * self.rate
        whole, rest = divmod(length, self.steps * self.rate)
        return whole * self.rate + min(rest, self.rate)

    @cached_property
    def windows(self) -> Array:
        """Outputs x cells: whether the output's window holds the cell."""
        reads, filters, writes = self.algorithm
        found: Array = np.abs(np.einsum("op,pt,pc->oct", writes, filters, reads)).max(2) > 1e-9
        return found

    @property
    def keeps_zeros(self) -> bool:
        """Whether no output is computed from cells outside its window, which would only cancel."""
        reads, _, writes = self.algorithm
        return not ((np.abs(writes) @ np.abs(reads) > 0) & ~self.windows).any()


def axis_tilings(geometry: Geometry, result: Part, tile: int) -> tuple[AxisTiling, ...]:
    """The input gradient of an axis that is both strided and dilated has none."""
    window = geometry.window
    sizes = geometry.size if result is Part.INPUT else geometry.output_size
    tilings = []
    for axis, (kernel, rate) in enumerate(zip(window.kernel, window.dilations, strict=True)):
        sweep, size = Sweep.of(geometry, axis, result), sizes[axis]
        longest = -(-estimate(size) // (len(sweep.phases) * rate))
        steps = min(tile, longest) if kernel > window.strides[axis] else 1
        tilings.append(AxisTiling(sweep, kernel, rate, steps, size))
    return tuple(tilings)


@cache
def _tile_algorithm(sweep: Sweep, kernel: int, rate: int, steps: int) -> Algorithm:
    """Each phase is a short convolution of its own. Their products stand side by side."""
    cells, count = (steps - 1) * sweep.read_step + (sweep.span - 1) // rate + 1, len(sweep.phases)
    parts = []
    for number, phase in enumerate(sweep.phases):
        if not phase:
            continue
        own = algorithm(steps, len(phase), sweep.read_step)
        products, start = len(own.reads), (phase[0][0] - sweep.first) // rate
        reads, filters = np.zeros((products, cells)), np.zeros((products, kernel))
        writes = np.zeros((products, steps * count))
        reads[:, start : start + own.reads.shape[1]] = own.reads
        filters[:, [tap for _, tap in phase]] = own.filters
        writes[:, number::count] = own.writes.T
        parts.append((reads, filters, writes))
    reads, filters, writes = map(np.vstack, zip(*parts, strict=True))
    # A weight of 1 saves a multiplication. The filter, transformed least often, makes up for it.
    read_scales, write_scales = _last_nonzero(reads), _last_nonzero(writes[:, ::-1])
    filters = filters * read_scales * write_scales
    return Algorithm(reads / read_scales, filters, (writes / write_scales).T)


def _last_nonzero(matrix: Array) -> Array:
    """Of each row, as a column."""
    return np.array([[row[np.flatnonzero(row)[-1]]] for row in matrix])
