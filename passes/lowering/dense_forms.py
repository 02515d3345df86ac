"""The CPU's ways to compute an op of a dense or grouped convolution, and their costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeAlias

from gradir import ops
from gradir.ir import Dim, Tensor, product
from gradir.ir.dims import names_in, static_shape
from gradir.ir.spans import estimate
from gradir.ops.kernel import Materialize
from gradir.ops.products import MatMul
from gradir.ops.slicing import pad_or_crop
from gradir.passes.forms.algorithms import is_winograd
from gradir.passes.forms.geometry import Geometry, Part
from gradir.passes.lowering.blocking import LANES, Product, best_blocking
from gradir.passes.lowering.channels_last import ChannelsLast, Patches, Tiled

Known: TypeAlias = Mapping[Part, Tensor]
"""The op's two operands, channels-last."""

MOST_POSITIONS = 1024
_MOST_SEPARATE_TAPS = 9


class DenseForm(NamedTuple):
    name: str
    cycles: float
    build: Callable[[Known], Tensor]


def dense_forms(geometry: Geometry, result: Part, tiles: Sequence[int]) -> Iterator[DenseForm]:
    """`tiles` are the sizes to try besides 1."""
    window = geometry.window
    taps = max(-(-k // s) for k, s in zip(window.kernel, window.strides, strict=True))
    # Fourier's method saves nothing on the kernels that Winograd's can take in tiles of 4.
    useful = [tile for tile in (1, *tiles) if is_winograd(tile, taps) or not is_winograd(4, taps)]
    for op in {op.axes: op for op in (Tiled(geometry, result, tile) for tile in useful)}.values():
        if op.product.positions <= MOST_POSITIONS and _has_short_windows(op):
            yield DenseForm(op.kind, best_blocking(op.product).cycles, partial(_apply, op))
    if geometry.groups > 1:
        return
    if result is not Part.INPUT:
        pixels = product(geometry.output_size)
        cells = int(geometry.channels) * math.prod(window.kernel)
        cycles = _product_cycles(geometry, result, pixels, cells)
        yield DenseForm("unrolled patches", cycles, partial(_unrolled, geometry, result))
    is_fixed = not names_in(geometry.size + geometry.output_size)
    meetings = _meetings(geometry) if is_fixed and not window.is_strided else []
    if window.is_dilated and 0 < len(meetings) == math.prod(window.kernel) <= _MOST_SEPARATE_TAPS:
        each = (
            _product_cycles(geometry, result, m.pixels, int(geometry.channels)) for m in meetings
        )
        cycles = sum(each) + _summing_cycles(geometry, result, len(meetings))
        yield DenseForm("a product for each tap", cycles, partial(_by_taps, geometry, result))


def as_product(geometry: Geometry, result: Part, known: Known) -> Tensor:
    """With a row for each output pixel. The input may be patches."""
    op = ChannelsLast(geometry, result)
    return _multiply(op, known, product(op.shape(Part.OUTPUT)[:-1])).reshape(op.shape(result))


def _multiply(op: ChannelsLast, known: Known, rows: Dim) -> Tensor:
    filters = op.geometry.filters
    shapes = {Part.INPUT: (rows, -1), Part.OUTPUT: (rows, filters), Part.FILTER: (-1, filters)}
    multiply = MatMul(transpose_a=op.result is Part.FILTER, transpose_b=op.result is Part.INPUT)
    return multiply(*(known[part].reshape(shapes[part]) for part in op.operands))


def _product_cycles(geometry: Geometry, result: Part, pixels: Dim, cells: int) -> float:
    """For `_multiply`, on this many pixels of each image with this many input cells each."""
    rows, filters = geometry.batch * pixels, int(geometry.filters)
    sizes: dict[Part, tuple[Dim, Dim, Dim]] = {
        Part.OUTPUT: (rows, cells, filters),
        Part.INPUT: (rows, filters, cells),
        Part.FILTER: (cells, rows, filters),
    }
    return best_blocking(Product(1, 1, *sizes[result], 8, 2, 2)).cycles


def _apply(op: Tiled, known: Known) -> Tensor:
    return op(*(known[part] for part in op.operands))


def _has_short_windows(op: Tiled) -> bool:
    """Which cells of a window's row are zero is kept in the bits of one integer."""
    return all(axis.keeps_zeros for axis in op.axes) or op.axes[-1].windows.shape[1] <= 64


def _unrolled(geometry: Geometry, result: Part, known: Known) -> Tensor:
    """One product with all the input's patches side by side."""
    window = geometry.window
    padded = pad_or_crop(known[Part.INPUT], [(0, 0), *window.pads, (0, 0)])
    unroll = Patches(replace(window, pads=((0, 0),) * window.ndim))
    if int(geometry.channels) % LANES:  # stored, the cells of a window's row are one run
        patches = Materialize()(unroll(Materialize()(padded)))
    else:
        patches = unroll(padded)
    return as_product(geometry, result, {**known, Part.INPUT: patches})


class _Meeting(NamedTuple):
    """The pixels that one tap joins, as the margins around them in each image."""

    tap: tuple[int, ...]
    size: tuple[int, ...]
    margins: Mapping[Part, Sequence[tuple[int, int]]]

    @property
    def pixels(self) -> int:
        return math.prod(self.size)


def _meetings(geometry: Geometry) -> list[_Meeting]:
    """For the taps of an unstrided window that meet anything but padding."""
    window, meetings = geometry.window, []
    sizes = static_shape(geometry.size), static_shape(geometry.output_size)
    for tap in itertools.product(*map(range, window.kernel)):
        lengths, read, written = [], [], []
        for t, rate, pads, cells, outputs in zip(
            tap, window.dilations, window.pads, *sizes, strict=True
        ):
            shift = t * rate - int(pads[0])
            start, stop = max(-shift, 0), min(outputs, cells - shift)
            lengths.append(stop - start)
            read.append((start + shift, cells - stop - shift))
            written.append((start, outputs - stop))
        if min(lengths) > 0:
            meetings.append(_Meeting(tap, tuple(lengths), {Part.INPUT: read, Part.OUTPUT: written}))
    return meetings


def _by_taps(geometry: Geometry, result: Part, known: Known) -> Tensor:
    """At a rate near the image's size, most of what the taps meet is padding. This skips it."""
    op, batch, terms = ChannelsLast(geometry, result), geometry.batch, []
    for meeting in _meetings(geometry):
        parts = {
            part: x[meeting.tap] if part is Part.FILTER else _with_margins(x, meeting, part, -1)
            for part, x in known.items()
        }
        term = _multiply(op, parts, batch * meeting.pixels)
        if result is not Part.FILTER:
            term = _with_margins(term.reshape(batch, *meeting.size, -1), meeting, result, 1)
        terms.append(term)
    if result is not Part.FILTER:
        total: Tensor = reduce(add, terms)
        return total
    for length in reversed(geometry.window.kernel):
        terms = [ops.stack(terms[start : start + length]) for start in range(0, len(terms), length)]
    return terms[0]


def _with_margins(x: Tensor, meeting: _Meeting, part: Part, sign: int) -> Tensor:
    margins = [(sign * before, sign * after) for before, after in meeting.margins[part]]
    return pad_or_crop(x, [(0, 0), *margins, (0, 0)])


def _summing_cycles(geometry: Geometry, result: Part, terms: int) -> float:
    """To bring the taps' products together, in a pass that reads each of them for each vector."""
    return estimate(product(geometry.shape(result))) * (1 + 2 * terms / LANES)
