"""The schedules of a depthwise convolution and of its two gradients.

A task copies a band of an image into a padded array of its own, computing whatever was fused into
it once. The sums over the taps then need no test of the borders.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from gradir.ir import FLOAT32, Index, Scalar, Tensor, product
from gradir.ir.dims import static_shape
from gradir.ir.indices import IndexLike, ravel, unravel
from gradir.ir.scalars import all_of, literal, within
from gradir.ir.spans import estimate
from gradir.passes.forms.geometry import Part
from gradir.passes.lowering.channels_last import Depthwise
from gradir.passes.lowering.tiling import Sweep
from gradir.runtime.codegen.evaluation import Evaluator, Routine
from gradir.runtime.codegen.loops import Buffer, Builder
from gradir.runtime.cpu.epilogue import Epilogue, SplitEpilogue
from gradir.runtime.cpu.prefetching import loads_in, prefetch
from gradir.runtime.cpu.vectors import Block, Vectors, ceiling, even_block, multiply_add, odd_lines

_BAND_FLOATS = 48 << 10
_WIDEST = 192
_MOST_PARTS = 16


def schedule_depthwise(routine: Routine, vectors: Vectors) -> None:
    y = next(iter(routine.nest.members))
    assert isinstance(y.op, Depthwise)
    schedule = _Schedule(routine, vectors, y.op, y)
    schedule.filter_gradient() if y.op.result is Part.FILTER else schedule.image()


class _Schedule:
    def __init__(self, routine: Routine, vectors: Vectors, op: Depthwise, y: Tensor) -> None:
        self._routine, self._vectors, self._y = routine, vectors, y
        self._down, self._along = (Sweep.of(op.geometry, axis, op.result) for axis in (0, 1))
        written = op.shape(Part.INPUT if op.result is Part.INPUT else Part.OUTPUT)
        self._images, self._height, self._width = written[:3]
        self._channels = int(written[3])
        self._steps = tuple(
            ceiling(size, len(sweep.phases))
            for size, sweep in zip(written[1:3], (self._down, self._along), strict=True)
        )
        self._chunk = even_block(self._channels, _WIDEST, 16)
        self._pixel = odd_lines(self._chunk)
        self._line = (self._steps[1] - 1) * self._along.read_step + self._along.span
        fitting = (
            _BAND_FLOATS // (estimate(self._line) * self._pixel) - self._down.span
        ) // self._down.read_step + 1
        self._band = even_block(self._steps[0], max(fitting, 4))
        self._bands = ceiling(self._steps[0], self._band)

    def image(self) -> None:
        """The forward op, or the input's gradient."""
        routine, vectors, (x, w) = self._routine, self._vectors, self._y.inputs
        grid = self._images, self._bands, ceiling(self._channels, self._chunk)
        code = routine.stage(product(grid))
        image, number, chunk = unravel(code.task, grid)
        band, channels = (
            Block(number, self._band, self._steps[0]),
            Block(chunk, self._chunk, self._channels),
        )
        kernel = static_shape(w.shape[:2])
        weights = code.local(FLOAT32, math.prod(kernel) * self._pixel)
        for place in code.loops(kernel):
            self._copy(code, w, (*place, Index()), channels, weights, ravel(place, kernel))
        cells = self._stage(code, x, image, band, channels)
        phases = len(self._down.phases), len(self._along.phases)
        row_length = self._steps[1] * phases[1]
        sums = code.local(FLOAT32, phases[0] * row_length * self._pixel)
        epilogue = Epilogue(
            routine, vectors, code, grid[0] * grid[1], channels, self._width * self._channels
        )
        for row in code.loop(band.length):
            for channel in vectors.covering(code, channels.length):
                factors = [
                    code.load(weights, channel + n * self._pixel) for n in range(math.prod(kernel))
                ]
                for step in code.loop(self._steps[1]):
                    for a, b in itertools.product(*map(range, phases)):
                        total = None
                        for tap, value in self._taps(code, cells, (a, b), row, step, channel):
                            total = multiply_add(value, factors[tap], total)
                        slot = (step * phases[1] + b + a * row_length) * self._pixel + channel
                        code.store(sums, slot, 0 if total is None else total)
            for phase in code.loop(phases[0]):
                line = (band.start + row) * phases[0] + phase
                for _ in code.when(within(line, self._height)):
                    for column in code.loop(self._width):
                        pixel = image, line.assumed(self._height), column
                        for channel in vectors.across(code, channels):
                            value = code.load(
                                sums, (phase * row_length + column) * self._pixel + channel
                            )
                            offset = ravel((*pixel, channels.start + channel), self._y.shape)
                            epilogue.take(offset, channel, value)
        epilogue.finish(image * grid[1] + number)

    def filter_gradient(self) -> None:
        routine, vectors, (x, dy) = self._routine, self._vectors, self._y.inputs
        bands, taps = self._images * self._bands, math.prod(static_shape(self._y.shape[:2]))
        parts = ceiling(estimate(bands), ceiling(estimate(bands), _MOST_PARTS))
        each = ceiling(bands, parts)
        grid = parts, ceiling(self._channels, self._chunk)
        code = routine.stage(math.prod(grid))
        part, chunk = unravel(code.task, grid)
        own, channels = Block(part, each, bands), Block(chunk, self._chunk, self._channels)
        sums = code.local(FLOAT32, taps * self._pixel)
        gradients = code.local(FLOAT32, self._width * self._pixel)
        for place in vectors.covering(code, sums.size):
            code.store(sums, place, 0)
        for turn in code.loop(own.length):
            image, number = divmod(own.at(turn), self._bands)
            band = Block(number, self._band, self._steps[0])
            cells = self._stage(code, x, image, band, channels)
            for row in code.loop(band.length):
                for column in code.loop(self._width):
                    self._copy(code, dy, (image, band.at(row), column), channels, gradients, column)
                for channel in vectors.covering(code, channels.length):
                    totals = [
                        code.variable(literal(0, FLOAT32), vectors.lanes) for _ in range(taps)
                    ]
                    for column in code.loop(self._width):
                        g = code.load(gradients, column * self._pixel + channel)
                        for tap, value in self._taps(code, cells, (0, 0), row, column, channel):
                            code.assign(totals[tap], multiply_add(value, g, code.read(totals[tap])))
                    for tap, total in enumerate(totals):
                        place = channel + tap * self._pixel
                        code.store(sums, place, code.load(sums, place) + code.read(total))
        epilogue = SplitEpilogue(routine, vectors, code, grid[0], part)
        for number in code.loop(taps):
            for channel in vectors.across(code, channels):
                value = code.load(sums, number * self._pixel + channel)
                epilogue.take(number * self._channels + channels.start + channel, channel, value)
        epilogue.finish(part)

    def _stage(
        self, code: Builder, x: Tensor, image: Index, band: Block, channels: Block
    ) -> Buffer:
        """The cells that a band of steps reads, with their padding."""
        down, size = self._down, x.shape[1:3]
        lines = (band.length - 1) * down.read_step + down.span
        cells = code.local(FLOAT32, lines.high * self._line * self._pixel)
        for line, column in code.loops([lines, self._line]):
            pixel = band.start * down.read_step + down.first + line, column + self._along.first
            is_inside, place = all_of(map(within, pixel, size)), line * self._line + column
            for _ in code.when(is_inside):
                self._copy(
                    code, x, (image, *map(Index.assumed, pixel, size)), channels, cells, place
                )
            for _ in code.when(~is_inside):
                for channel in self._vectors.covering(code, channels.length):
                    code.store(cells, place * self._pixel + channel, 0)
        return cells

    def _copy(
        self,
        code: Builder,
        x: Tensor,
        pixel: tuple[Index, ...],
        channels: Block,
        to: Buffer,
        place: IndexLike,
    ) -> None:
        vectors = self._vectors
        for channel in vectors.across(code, channels):
            value = Evaluator(self._routine).read(x, (*pixel, channels.start + channel))
            prefetch(code, loads_in([value]), x.size, x.shape[2] * self._channels)
            whole = channel.uniform_part + vectors.lane + place * self._pixel
            code.store(to, whole, vectors.masked(value, channel, value.like(0)))

    def _taps(
        self,
        code: Builder,
        cells: Buffer,
        phase: tuple[int, int],
        row: Index,
        step: Index,
        channel: Index,
    ) -> Iterator[tuple[int, Scalar]]:
        """Each tap that meets an output of this phase, and the staged cell that it meets."""
        down, along = self._down, self._along
        columns = sum(map(len, along.phases))
        for (dy, i), (dx, j) in itertools.product(down.phases[phase[0]], along.phases[phase[1]]):
            line, column = (
                row * down.read_step + (dy - down.first),
                step * along.read_step + (dx - along.first),
            )
            yield (
                i * columns + j,
                code.load(cells, (line * self._line + column) * self._pixel + channel),
            )
