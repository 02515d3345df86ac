"""Lowers the convolution trio to the channels-last forms that the CPU's kernels compute."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gradir import ops
from gradir.ir import (
    FLOAT64,
    Array,
    Composite,
    Graph,
    Indices,
    Node,
    Operand,
    Scalar,
    Tensor,
    TensorType,
    Trait,
    transform,
)
from gradir.ir.dims import static_shape
from gradir.ops.convolution import Convolution
from gradir.ops.kernel import Materialize
from gradir.ops.products import MatMul
from gradir.ops.shape import Transpose, inverse_order, pick
from gradir.ops.slicing import Slice, pad_or_crop
from gradir.ops.window import Window
from gradir.passes.bodies import in_bodies
from gradir.passes.forms.algorithms import is_winograd
from gradir.passes.forms.geometry import Geometry, Part, format_dims, parts_of
from gradir.passes.lowering.blocking import Product, best_blocking
from gradir.passes.lowering.linear_maps import factorized
from gradir.passes.lowering.support import has_fixed_shapes
from gradir.passes.lowering.tiling import AxisTiling, axis_tilings
from gradir.passes.pipeline import Options
from gradir.passes.report import note

_TILES = (2, 3, 4, 8, 16)
_MOST_POSITIONS = 1024
_MOST_DEPTHWISE_TAPS = 121
_VECTOR = 8
"""Channels in multiples of this fill whole vectors on most processors."""


@dataclass(frozen=True)
class ChannelsLast(Composite):
    """An op of the trio, on images (N, *space, C) and filters (*kernel, C / groups, O)."""

    traits = Trait.CONTRACTS
    geometry: Geometry
    result: Part

    @property
    def operands(self) -> tuple[Part, Part]:
        first, second = (part for part in _OPERAND_ORDER if part is not self.result)
        return first, second

    def shape(self, part: Part) -> tuple[int, ...]:
        return static_shape(pick(self.geometry.shape(part), _order(part, self.geometry)))

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return a.with_shape(self.shape(self.result))

    def expand(self, *operands: Tensor) -> Tensor:
        known = {
            part: ops.transpose(x, inverse_order(_order(part, self.geometry)))
            for part, x in zip(self.operands, operands, strict=True)
        }
        result = self.geometry.apply(self.result, known)
        return ops.transpose(result, _order(self.result, self.geometry))

    @property
    def remark(self) -> str:
        return "" if self.result is Part.OUTPUT else f" {self.result.value} gradient"


_OPERAND_ORDER = (Part.INPUT, Part.OUTPUT, Part.FILTER)


class Depthwise(ChannelsLast):
    """A direct two-dimensional convolution with one filter for each channel."""

    @property
    def kind(self) -> str:
        return f"depthwise convolution{self.remark}"


@dataclass(frozen=True)
class Tiled(ChannelsLast):
    """A product for each position of a bilinear algorithm. With tiles of 1 it is the direct sum."""

    tile: int

    @property
    def kind(self) -> str:
        window, tiles = self.geometry.window, tuple(axis.steps for axis in self.axes)
        if max(tiles) == 1:
            return f"direct convolution{self.remark}"
        taps = max(-(-k // s) for k, s in zip(window.kernel, window.strides, strict=True))
        method = "Winograd" if is_winograd(max(tiles), taps) else "Fourier"
        return f"{method} F({format_dims(tiles)}, {format_dims(window.kernel)}){self.remark}"

    @cached_property
    def axes(self) -> tuple[AxisTiling, ...]:
        return axis_tilings(self.geometry, self.result, self.tile)

    @cached_property
    def product(self) -> Product:
        geometry, groups = self.geometry, self.geometry.groups
        tiles = int(geometry.batch) * math.prod(axis.tiles for axis in self.axes)
        channels, filters = int(geometry.channels) // groups, int(geometry.filters) // groups
        reads, taps, writes = zip(*(axis.algorithm for axis in self.axes), strict=True)
        windows, outputs = _transform_cycles(reads), _transform_cycles([m.T for m in writes])
        weights = _transform_cycles(taps) * (1.3 if self.result is Part.INPUT else 1)
        windows += _CELL * math.prod(m.shape[1] for m in reads) * _VECTOR / min(channels, 64)
        pixels = 4 * math.prod(axis.steps for axis in self.axes)
        filter_bytes = 4 * math.prod(geometry.window.kernel)
        sizes = {
            Part.OUTPUT: (tiles, channels, filters),
            Part.INPUT: (tiles, filters, channels),
            Part.FILTER: (channels, tiles, filters),
        }[self.result]
        head = groups, math.prod(map(len, reads)), *sizes
        if self.result is Part.FILTER:
            return Product(
                *head, windows, outputs, weights, pixels, pixels, filter_bytes, True, True
            )
        return Product(*head, windows, weights, outputs, pixels, filter_bytes, pixels, False)


_CELL = 8
"""Cycles to locate a cell of a window."""


def _transform_cycles(matrices: Sequence[Array]) -> float:
    """To read one vector of cells, and to apply the matrix of each axis in turn."""
    sizes = [matrix.shape[1] for matrix in matrices]
    cycles = 2.0 * math.prod(sizes)
    for axis, matrix in enumerate(matrices):
        lines = math.prod(sizes) // sizes[axis]
        cycles += lines * (0.5 * factorized(matrix).operations + len(matrix))
        sizes[axis] = len(matrix)
    return cycles


@dataclass(frozen=True)
class Patches(Composite):
    """From padded (N, *space, C) to (N, *outputs, *kernel), the last axis merged with C."""

    traits = Trait.CHEAP | Trait.EXACT
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        *leading, last = self.window.kernel
        outputs = self.window.output_size(x.shape[1:-1])
        return x.with_shape((x.shape[0], *outputs, *leading, last * x.shape[-1]))

    def is_fusible(self, *operands: TensorType) -> bool:
        return True

    def expand(self, x: Tensor) -> Tensor:
        window = self.window
        size = (x.shape[0], *window.output_size(x.shape[1:-1]), x.shape[-1])
        starts = (np.multiply(tap, window.dilations).tolist() for tap in np.ndindex(*window.kernel))
        taps = [Slice((0, *start, 0), size, (1, *window.strides, 1))(x) for start in starts]
        return ops.concatenate(taps, -1).reshape(self.infer(x.type).shape)

    def element(self, index: Indices, x: Operand) -> Scalar:
        window = self.window
        last_tap, channel = divmod(index[-1], x.shape[-1])
        outputs, taps = index[1 : 1 + window.ndim], (*index[1 + window.ndim : -1], last_tap)
        axes = zip(outputs, window.strides, taps, window.dilations, strict=True)
        return x[(index[0], *(o * s + t * d for o, s, t, d in axes), channel)]


def lower_convolutions(graph: Graph, options: Options) -> Graph:
    """Give each op of each convolution the form that the cost model expects to be fastest."""
    graph = in_bodies(graph, lambda body: lower_convolutions(body, options))

    def lower(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.op, Convolution) or convolution_obstacle(node):
            return None
        geometry, (*given, result) = Geometry.of(node), parts_of(node)
        known = {
            part: ops.transpose(x, _order(part, geometry))
            for part, x in zip(given, operands, strict=True)
        }
        is_kept_dilated = options.atrous == "dilated" and geometry.window.is_dilated
        tiles = () if options.forms == "direct" or is_kept_dilated else _TILES
        y = _fastest_form(geometry, result, known, tiles)
        return [ops.transpose(y, inverse_order(_order(result, geometry)))]

    return transform(graph, lower)


def convolution_obstacle(node: Node) -> str | None:
    """Why onnxruntime's own kernel runs this op of the trio, or None."""
    geometry, result = Geometry.of(node), list(parts_of(node))[-1]
    window = geometry.window
    if not has_fixed_shapes(node):
        return "it is empty, or its size depends on data"
    if node.outputs[0].dtype == FLOAT64:
        return "it is in float64"
    if (
        geometry.channels == 1
        and (window.ndim > 2 or result is Part.INPUT)
        and geometry.filters != 1
    ):
        return "with one channel, onnxruntime's layout is the faster"
    if _is_depthwise(geometry):
        return None
    if math.prod(window.kernel) > _MOST_POSITIONS:
        return f"it has more than {_MOST_POSITIONS} taps"
    if result is Part.INPUT and any(
        map(lambda s, d: min(s, d) > 1, window.strides, window.dilations)
    ):
        return "it is both strided and dilated"
    return None


def store_transposed_operands(graph: Graph) -> Graph:
    """A convolution reads each cell several times, and so should find its channels adjacent."""

    def store(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.op, ChannelsLast):
            return None
        return [node.op(*(Materialize()(x) if _moves_last_axis(x) else x for x in operands))]

    return transform(graph, store)


def _moves_last_axis(x: Tensor) -> bool:
    return isinstance(x.op, Transpose) and x.op.order[-1] != x.ndim - 1


def _order(part: Part, geometry: Geometry) -> tuple[int, ...]:
    """The transposition from the trio's own layout to channels-last."""
    space = range(2, 2 + geometry.window.ndim)
    return (*space, 1, 0) if part is Part.FILTER else (0, *space, 1)


def _is_depthwise(geometry: Geometry) -> bool:
    window = geometry.window
    is_small = window.ndim <= 2 and math.prod(window.kernel) <= _MOST_DEPTHWISE_TAPS
    return 1 < geometry.groups == geometry.channels and is_small


def _fastest_form(
    geometry: Geometry, result: Part, known: Mapping[Part, Tensor], tiles: Sequence[int]
) -> Tensor:
    if _is_depthwise(geometry):
        return _depthwise(geometry, result, known)
    if geometry.is_pointwise and geometry.groups == 1:
        return _as_product(geometry, result, known)
    costs = dict(_costs(geometry, result, tiles))
    op = min(costs, key=costs.__getitem__)
    note(f"{geometry}: {op.kind if op else 'unrolled patches'}")
    if op is None:
        patches = _patches(geometry, known[Part.INPUT])
        return _as_product(geometry, result, {**known, Part.INPUT: patches})
    return op(*(known[part] for part in op.operands))


def _costs(
    geometry: Geometry, result: Part, tiles: Sequence[int]
) -> Iterator[tuple[Tiled | None, float]]:
    """None stands for one product with all the input's patches side by side."""
    for tile in (1, *tiles):
        op = Tiled(geometry, result, tile)
        is_new = max(axis.steps for axis in op.axes) > max(
            [0, *(t for t in (1, *tiles) if t < tile)]
        )
        if is_new and op.product.positions <= _MOST_POSITIONS and _has_short_windows(op):
            yield op, best_blocking(op.product).cycles
    if result is not Part.INPUT and geometry.groups == 1:
        pixels = int(geometry.batch) * math.prod(static_shape(geometry.output_size))
        taps = int(geometry.channels) * math.prod(geometry.window.kernel)
        rows, depth = (pixels, taps) if result is Part.OUTPUT else (taps, pixels)
        yield None, best_blocking(Product(1, 1, rows, depth, int(geometry.filters), 8, 2, 2)).cycles


def _has_short_windows(op: Tiled) -> bool:
    """Which cells of a window's row are zero is kept in the bits of one integer."""
    return all(axis.keeps_zeros for axis in op.axes) or op.axes[-1].windows.shape[1] <= 64


def _as_product(geometry: Geometry, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
    """With a row for each output pixel. The input may be patches."""
    op = ChannelsLast(geometry, result)
    pixels, filters = math.prod(op.shape(Part.OUTPUT)[:-1]), geometry.filters
    shapes = {Part.INPUT: (pixels, -1), Part.OUTPUT: (pixels, filters), Part.FILTER: (-1, filters)}
    multiply = MatMul(transpose_a=result is Part.FILTER, transpose_b=result is Part.INPUT)
    y = multiply(*(known[part].reshape(shapes[part]) for part in op.operands))
    return y.reshape(op.shape(result))


def _patches(geometry: Geometry, x: Tensor) -> Tensor:
    window = geometry.window
    padded = pad_or_crop(x, [(0, 0), *window.pads, (0, 0)])
    unroll = Patches(replace(window, pads=((0, 0),) * window.ndim))
    if int(geometry.channels) % _VECTOR == 0:
        return unroll(padded)
    return Materialize()(unroll(Materialize()(padded)))  # whole rows of a window are then adjacent


def _depthwise(geometry: Geometry, result: Part, known: Mapping[Part, Tensor]) -> Tensor:
    """Sequences become images of one row, and a channel with several filters is repeated."""
    window, copies = geometry.window, int(geometry.filters) // geometry.groups
    added = 2 - window.ndim
    kernel, strides, rates = (
        (1,) * added + n for n in (window.kernel, window.strides, window.dilations)
    )
    plain = replace(
        geometry,
        window=Window(kernel, strides, rates, ((0, 0),) * added + window.pads),
        groups=int(geometry.filters),
        channels=geometry.filters,
        size=(1,) * added + geometry.size,
    )
    op, shape = Depthwise(plain, result), ChannelsLast(geometry, result).shape(result)

    def operand(part: Part) -> Tensor:
        x = known[part]
        repeated = ops.broadcast_to(x[..., None], (*x.shape, copies)) if part is Part.INPUT else x
        return repeated.reshape(op.shape(part))

    y = op(*map(operand, op.operands))
    return y.reshape(*shape, copies).sum(-1) if result is Part.INPUT else y.reshape(shape)
