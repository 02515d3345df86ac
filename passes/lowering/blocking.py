"""The cost model of the CPU's products: how to cut one into blocks, and what it then takes.

Costs are cycles of one core with 8 lanes. Nothing here depends on the machine or on the number of
threads, so neither does the order of any sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from gradir.ir import Dim
from gradir.ir.spans import estimate

LANES = 8
_NEAR_BYTES, _SHARED_BYTES = 400 << 10, 6 << 20
"""What a core's own cache holds, and what it may expect of the shared one."""
_NEAR, _SHARED, _FAR = 0.005, 0.025, 0.15
"""Cycles to move a byte of a packed block to or from each of them, and to or from memory."""
_TENSOR = 0.1
"""The same for a byte of a tensor that is too large for a core's own cache."""
_RUN_START = 48
"""Beginning a run of a tensor's adjacent elements takes as long as this many more."""
_ENDLESS = 1 << 20
_STAGE, _TASK = 4000, 400
_START_DEPTH = 4
"""Starting and storing a tile of sums takes as long as this many steps of it."""
_CORES = {2: 0.95, 4: 0.04, 16: 0.01}
"""Core counts, with the weight that each has in judging how evenly tasks divide."""


@dataclass(frozen=True)
class Product:
    """`batch` independent products of (rows x depth) by (depth x columns), at each of `positions`.

    The operands are transformed into the positions, and the result is restored from them.
    """

    batch: Dim
    positions: int
    rows: Dim
    depth: Dim
    columns: Dim
    left_cycles: float
    right_cycles: float
    result_cycles: float
    """Each is for one vector at all positions."""
    left_bytes: int = 4
    right_bytes: int = 4
    result_bytes: int = 4
    """Each is for one element at all positions, before the transform."""
    may_split_depth: bool = True
    left_is_transposed: bool = False
    """Whether it is read in vectors along the rows."""
    packs_left: bool = True
    """If not, it is read where it lies."""


class Blocking(NamedTuple):
    """A task takes a block of rows and columns, through one part of the depth, block by block."""

    cycles: float
    rows: int
    depth: int
    columns: int
    parts: int
    shares_left: bool
    shares_right: bool
    """A shared operand is transformed once, by an earlier stage, and not by each task."""


class _Totals(NamedTuple):
    """The sizes by which a product's costs are judged."""

    batch: int
    rows: int
    depth: int
    columns: int


@lru_cache(maxsize=4096)
def best_blocking(problem: Product) -> Blocking:
    row_step = 16 if problem.left_is_transposed else 6
    totals = _Totals(
        estimate(problem.batch),
        _typical(problem.rows, row_step),
        _typical(problem.depth, 16),
        _typical(problem.columns, 16),
    )
    rows = _block_sizes(totals.rows, (12, 24, 48, 96, 128, 256), row_step)
    depths = _block_sizes(totals.depth, (32, 64, 128, 256), 16)
    columns = _block_sizes(totals.columns, (16, 32, 64, 128, 256, 512), 16)
    return min(
        blocking
        for sizes in product(rows, depths, columns)
        for blocking in _blockings(problem, totals, *sizes)
    )


def _typical(total: Dim, step: int) -> int:
    """A size that varies is rounded up, so that its blocks are whole steps whatever it is."""
    return total if isinstance(total, int) else _blocks(estimate(total), step) * step


def _block_sizes(total: int, limits: tuple[int, ...], step: int) -> set[int]:
    """For each limit, blocks that are about equal, and multiples of `step` unless there is one."""
    counts = {_blocks(total, limit) for limit in limits}
    return {min(_blocks(_blocks(total, count), step) * step, total) for count in counts}


def _blockings(p: Product, n: _Totals, rows: int, depth: int, columns: int) -> Iterator[Blocking]:
    row_blocks, column_blocks = _blocks(n.rows, rows), _blocks(n.columns, columns)
    depth_blocks, blocks = _blocks(n.depth, depth), n.batch * row_blocks * column_blocks
    left, right = n.batch * n.rows * n.depth, n.batch * n.depth * n.columns
    result = n.batch * n.rows * _blocks(n.columns, LANES) * LANES
    width = 4 * p.positions
    nearby = _byte_cycles(width * (rows * depth + depth * columns + rows * columns))

    def operand(size: int, cycles: float, source: int, run: int, uses: int) -> tuple[float, bool]:
        making = size * (cycles / LANES + source * _tensor_cycles(size * source, run))
        private = uses * (making + 2 * size * width * nearby)
        shared = _STAGE + making + (3 + uses) * size * width * _byte_cycles(size * width)
        return min(private, shared), shared < private

    left_run = _run(rows, n.rows) if p.left_is_transposed else _run(depth, n.depth)
    run = _run(columns, n.columns)
    left_cost, shares_left = operand(left, p.left_cycles, p.left_bytes, left_run, column_blocks)
    if not p.packs_left:
        left_cost, shares_left = (
            column_blocks * left * 2 * _tensor_cycles(left * 4, left_run),
            False,
        )
    right_cost, shares_right = operand(right, p.right_cycles, p.right_bytes, run, row_blocks)
    narrowness = (1.5 if columns <= LANES else 1) * max(4 / rows, 1)
    steps = n.depth + depth_blocks * _START_DEPTH
    multiplying = result * p.positions * steps / (2 * LANES) * narrowness
    common = left_cost + right_cost + multiplying + 2 * depth_blocks * result * width * nearby
    common += 2 * result * p.result_bytes * _tensor_cycles(result * p.result_bytes, run)
    restoring = result * p.result_cycles / LANES
    for wanted in (1, 2, 4, 8, 16) if p.may_split_depth and blocks < 16 else (1,):
        parts = _blocks(depth_blocks, _blocks(depth_blocks, wanted))
        partial = parts * result * p.result_bytes
        summing = _STAGE + 3 * partial * _tensor_cycles(partial, _ENDLESS) if parts > 1 else 0
        tasks = blocks * parts
        total = common + parts * restoring + summing + tasks * _TASK
        idling = sum(weight * _blocks(tasks, k) * k / tasks for k, weight in _CORES.items())
        cycles = total * idling + _STAGE * (tasks > 1)
        yield Blocking(cycles, rows, depth, columns, parts, shares_left, shares_right)


def _byte_cycles(size: int) -> float:
    return _NEAR if size <= _NEAR_BYTES else _SHARED if size <= _SHARED_BYTES else _FAR


def _tensor_cycles(size: int, run: int) -> float:
    return (_SHARED if size <= _NEAR_BYTES else _TENSOR) * (1 + _RUN_START / run)


def _run(block: int, total: int) -> int:
    """Whole rows follow one another."""
    return block if block < total else _ENDLESS


def _blocks(total: int, size: int) -> int:
    return -(-total // size)
