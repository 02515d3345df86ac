"""Ops that cut, join and pad."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import Dim, Symbolic, Tensor, ceil_divide
from gradir.ir.dims import Quotient, max_dim, min_dim, never_negative
from gradir.ir.types import normalize_axes, normalize_axis
from gradir.onnx.importer.counting import OpenLoops
from gradir.onnx.importer.matching import always_agree, assume_sizes, simplest
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.residues import by_residue
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.onnx.importer.tracking import is_below_zero
from gradir.ops.slicing import BEYOND_ANY_AXIS, Slice, pad_or_crop, split_by_sizes

_TF2ONNX_END, _INT32_END = 10**9, 2**31 - 1


@imports("Slice")
def _slice(
    node: OnnxNode,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = node["starts"] if starts is None else _bounds(node, starts, "starts")
    lasts = node["ends"] if ends is None else _bounds(node, ends, "ends")
    listed = normalize_axes(node.integers(axes, "axes") or range(len(firsts)), x.ndim)
    strides = node.integers(steps, "steps") or [1] * len(firsts)
    spans: list[tuple[Dim, Dim, int]] = [(0, dim, 1) for dim in x.shape]
    loops = node.frame.source.loops
    for index, (axis, start, end, step) in enumerate(
        zip(listed, firsts, lasts, strides, strict=True)
    ):
        if starts is not None and loops.changes(start, end):
            width = _window_width(loops, x.shape[axis], start, end, step)
            x = ops.take(x, starts[index].astype("int64") + ops.arange(width), axis)
            spans[axis] = (0, width, 1)
            continue
        select = _own_span if node.written_for and step > 0 else _short_span
        spans[axis] = (*select(x.shape[axis], start, end, step), abs(step))
    if any(span != (0, dim, 1) for span, dim in zip(spans, x.shape, strict=True)):
        x = Slice(*zip(*spans, strict=True))(x)
    return ops.flip(x, [axis for axis, step in zip(listed, strides, strict=True) if step < 0])


def _bounds(node: OnnxNode, bounds: Tensor, what: str) -> list[Dim]:
    """Inside a loop, they may be formulas in what changes from step to step."""
    moving = node.frame.source.loops.follow(bounds) if node.tracked(bounds) is None else None
    return node.dims(bounds, what) if moving is None else moving


def _window_width(loops: OpenLoops, length: Dim, start: Dim, end: Dim, step: int) -> Dim:
    """The size of a slice that moves with a loop, which must be the same in every step."""
    if step >= _TF2ONNX_END and never_negative(end - _TF2ONNX_END):  # tf2onnx writes x[:, i] so
        return 1
    is_inside = never_negative(start) and loops.is_within(end, length)
    if step == 1 and is_inside and never_negative(end - start) and not loops.changes(end - start):
        return end - start
    raise UntranslatableError("its bounds must follow from constants and shapes")


def _short_span(length: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    if isinstance(start, int) and isinstance(end, int):
        return _span(length, start, end, step)
    if step == 1 and start == 0 and _is_remainder(end, length):
        return 0, end
    is_to_the_end = end == length or (isinstance(end, int) and end > 0 and _is_open(end, length))
    if step == 1 and is_to_the_end and _is_remainder(start, length):
        return start, length - start
    lowest = by_residue(lambda n, a, b: _span(n, a, b, step)[0], length, start, end)
    return lowest, by_residue(lambda n, a, b: _span(n, a, b, step)[1], length, start, end)


def _is_open(bound: int, length: Dim) -> bool:
    """Whether the bound lies beyond the axis, or is one that exporters write for "to the end"."""
    if isinstance(length, int):
        return abs(bound) > length
    return abs(bound) == _TF2ONNX_END or abs(bound) >= _INT32_END


def _is_remainder(bound: Dim, length: Dim) -> bool:
    """Whether it is `k % length` or `length - k % length`, as in a roll. Neither needs clamping."""
    terms = bound.terms if isinstance(bound, Symbolic) else ()
    atoms = (atom for monomial, _ in terms for atom in monomial if isinstance(atom, Quotient))
    remainders = {atom.numerator % length for atom in atoms if atom.denominator == length}
    return bound in remainders or length - bound in remainders


def _span(length: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The lowest index and the count of what ONNX selects, with its clamping."""

    def position(bound: Dim) -> Dim:
        if isinstance(bound, int) and _is_open(bound, length):
            return length if bound > 0 else -1
        return bound + length * is_below_zero(bound)

    if step > 0:
        lowest = max_dim(position(start), 0)
        stop = length if position(end) == length else min_dim(max_dim(position(end), 0), length)
        count = ceil_divide(stop if lowest == 0 else max_dim(stop - lowest, 0), step)
    else:
        highest = min_dim(max_dim(position(start), 0), length - 1)
        count = max_dim(ceil_divide(highest - max_dim(position(end), -1), -step), 0)
        lowest = highest + (count - 1) * step
    return (0 if count == 0 else lowest), count


def _own_span(length: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """gradir's slices are never out of range. Undoing their encoding keeps the sizes simple."""
    terms = end.terms if isinstance(end, Symbolic) else (((), end),)
    marker = sum(
        (Symbolic(((monomial, 1),)) if monomial else 1) * round(factor / BEYOND_ANY_AXIS)
        for monomial, factor in terms
    )
    if marker != 0 or always_agree(max_dim(end + 1, 0), 0):  # it counts from the end
        end = length + end - marker * BEYOND_ANY_AXIS
    return start, ceil_divide(end - start, step)


@imports("Split")
def _split(node: OnnxNode, x: Tensor, split: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, count = normalize_axis(node["axis"], x.ndim), len(node.proto.output)
    sizes = node.get("split") if split is None else node.sizes(split, "split")
    if not sizes:
        length = x.shape[axis]
        size = ceil_divide(length, count) if node.get("num_outputs") else length // count
        sizes = [size] * (count - 1) + [length - size * (count - 1)]
    return tuple(split_by_sizes(x, sizes, axis))


@imports("Concat")
def _concat(node: OnnxNode, *parts: Tensor) -> Tensor:
    return join(parts, node["axis"])


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = normalize_axis(axis, parts[0].ndim)
    parts = [part for part in parts if part.shape[axis] != 0] or parts
    columns = enumerate(zip(*(part.shape for part in parts), strict=True))
    others = {other: simplest(dims) for other, dims in columns if other != axis}
    return ops.concatenate([assume_sizes(part, others) for part in parts], axis)


@imports("Pad")
def _pad(
    node: OnnxNode,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts = node["pads"] if pads is None else node.dims(pads, "pads")
    listed = normalize_axes(node.integers(axes, "axes"), x.ndim)
    halves = amounts[: len(listed)], amounts[len(listed) :]
    by_axis = dict(zip(listed, zip(*halves, strict=True), strict=True))
    pairs = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if node["mode"] != "constant":
        for axis, pair in by_axis.items():
            x = x if pair == (0, 0) else _repeat_cells(x, axis, *pair, node["mode"])
        return x
    fill = ops.constant(node.get("value", 0), x.dtype) if value is None else value.reshape(())
    if node.tracked(fill) == 0:
        return pad_or_crop(x, pairs)
    shape = [1 if pair == (0, 0) else dim for dim, pair in zip(x.shape, pairs, strict=True)]
    return ops.where(pad_or_crop(ops.ones(shape), pairs) > 0, pad_or_crop(x, pairs), fill)


def _repeat_cells(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """Negative amounts crop first, so the padding repeats only cells that are kept."""
    skipped = max_dim(-before, 0)
    kept = x.shape[axis] - skipped - max_dim(-after, 0)
    cells = ops.arange(x.shape[axis] + before + after) - max_dim(before, 0)
    if mode == "edge":
        cells = ops.clip(cells, 0, kept - 1)
    elif mode == "wrap":
        cells = cells % kept
    elif mode == "reflect":
        cells = (kept - 1) - abs(cells % max_dim(2 * (kept - 1), 1) - (kept - 1))
    else:
        raise ValueError(f"there is no mode {mode!r}")
    return ops.take(x, cells + skipped, axis)


@imports("Trilu")
def _trilu(node: OnnxNode, x: Tensor, k: Tensor | None = None) -> Tensor:
    rows, columns = map(ops.arange, x.shape[-2:])
    above, diagonal = columns - rows[:, None], 0 if k is None else k.reshape(())
    return ops.where(above >= diagonal if node["upper"] else above <= diagonal, x, 0)
