"""Lowers the convolution trio to the channels-last forms that the CPU's kernels compute."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradir import ops
from gradir.ir import (
    FLOAT64,
    Graph,
    Node,
    Tensor,
    transform,
)
from gradir.ir.dims import names_in
from gradir.ops.convolution import Convolution
from gradir.ops.kernel import Materialize
from gradir.ops.shape import Transpose, inverse_order
from gradir.ops.window import Window
from gradir.passes.bodies import in_bodies
from gradir.passes.forms.choice import Timer
from gradir.passes.forms.geometry import Geometry, Part, parts_of
from gradir.passes.fusion import fuse
from gradir.passes.lowering.anchors import CPU_FUSION
from gradir.passes.lowering.channels_last import ChannelsLast, Depthwise, axis_order
from gradir.passes.lowering.dense_forms import MOST_POSITIONS, DenseForm, as_product, dense_forms
from gradir.passes.lowering.support import has_known_shapes
from gradir.passes.pipeline import Options
from gradir.passes.report import note, note_fallback

_TILES = (2, 3, 4, 8, 10, 16)
_WORTH_TIMING = 1.6
"""Forms that the model puts this far behind the best are not timed."""
_MOST_DEPTHWISE_TAPS = 121


def lower_convolutions(graph: Graph, options: Options) -> Graph:
    """Give each op of each convolution the form that the cost model expects to be fastest."""
    graph = in_bodies(graph, lambda body: lower_convolutions(body, options))

    def lower(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.op, Convolution):
            return None
        if obstacle := _obstacle(node):
            note_fallback(node.op.kind, obstacle)
            return None
        geometry, (*given, result) = Geometry.of(node), parts_of(node)
        known = {
            part: ops.transpose(x, axis_order(part, geometry))
            for part, x in zip(given, operands, strict=True)
        }
        is_kept_dilated = options.atrous == "dilated" and geometry.window.is_dilated
        tiles = () if options.forms == "direct" or is_kept_dilated else _TILES
        y = _fastest_form(geometry, result, known, tiles, options.timer)
        return [ops.transpose(y, inverse_order(axis_order(result, geometry)))]

    return transform(graph, lower)


def _obstacle(node: Node) -> str | None:
    """Why onnxruntime's own kernel runs this op of the trio, or None."""
    geometry, result = Geometry.of(node), list(parts_of(node))[-1]
    window = geometry.window
    if not has_known_shapes(node):
        return "it is empty, or its size depends on data"
    if names_in([geometry.channels, geometry.filters, *(before for before, _ in window.pads)]):
        return "its channels or its padding vary"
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
    if math.prod(window.kernel) > MOST_POSITIONS:
        return f"it has more than {MOST_POSITIONS} taps"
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


def _is_depthwise(geometry: Geometry) -> bool:
    window = geometry.window
    is_small = window.ndim <= 2 and math.prod(window.kernel) <= _MOST_DEPTHWISE_TAPS
    return 1 < geometry.groups == geometry.channels and is_small


def _fastest_form(
    geometry: Geometry,
    result: Part,
    known: Mapping[Part, Tensor],
    tiles: Sequence[int],
    timer: Timer | None,
) -> Tensor:
    if _is_depthwise(geometry):
        return _depthwise(geometry, result, known)
    if geometry.is_pointwise and geometry.groups == 1:
        return as_product(geometry, result, known)
    costs = {form: form.cycles for form in dense_forms(geometry, result, tiles)}
    if timer:
        close = [form for form in costs if costs[form] <= _WORTH_TIMING * min(costs.values())]
        costs = {form: timer(_probe(form, ChannelsLast(geometry, result))) for form in close}
    best = min(costs, key=costs.__getitem__)
    note(f"{geometry}: {best.name}, {'measured' if timer else 'estimated'} to be fastest")
    return best.build(known)


def _probe(form: DenseForm, op: ChannelsLast) -> Graph:
    """A form alone, ready to run."""
    known = {part: ops.input(part.value, op.shape(part)) for part in op.operands}
    return fuse(Graph({"result": form.build(known)}), CPU_FUSION)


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
