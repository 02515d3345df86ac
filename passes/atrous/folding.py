"""The inverse of fusion: what runs between space-to-batch and batch-to-space moves into space.

Every blocked tensor stands for a whole plain one, with all its phases interleaved. A backward walk
finds which part of that each reader needs, and a forward walk builds those parts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from gradir.ir import Dim, Graph, Node, Shape, Tensor, derived_from, transform
from gradir.ir.dims import never_negative
from gradir.ops.blocking import Blocking, Reblock
from gradir.ops.convolution import ConvFilterGradient, Convolution
from gradir.ops.shape import Transpose, pick
from gradir.ops.slicing import Pad, Pads, pad_or_crop
from gradir.passes.atrous.pixels import PixelAxes, maps_pixels, pixel_operands, resized, sums_pixels
from gradir.passes.forms.geometry import Geometry, Part, padded_to_fit, parts_of
from gradir.passes.report import note


@dataclass(frozen=True)
class _Blocked:
    block: tuple[int, ...]
    axes: PixelAxes


@dataclass(frozen=True)
class _View:
    """A part of the whole plain tensor."""

    starts: Shape
    size: Shape

    def inset(self, margins: Sequence[tuple[Dim, Dim]]) -> _View:
        axes = list(zip(self.starts, self.size, margins, strict=True))
        starts = tuple(start + before for start, _, (before, _) in axes)
        return _View(starts, tuple(n - before - after for _, n, (before, after) in axes))


def fold(graph: Graph, *, keep_settled: bool) -> Graph:
    """`graph` with dilated convolutions for blocked ones."""
    blocked = _foldable_tensors(graph, keep_settled)
    return _Folding(graph, blocked).run() if blocked else graph


def _foldable_tensors(graph: Graph, keep_settled: bool) -> dict[Tensor, _Blocked]:
    """The blocked tensors of the regions from which nothing escapes in blocked form."""
    blocked: dict[Tensor, _Blocked] = {}
    for node in graph.nodes:
        if layout := _result_layout(node, blocked):
            blocked |= dict.fromkeys(node.outputs, layout)
    links: nx.Graph[Tensor] = nx.Graph()
    links.add_nodes_from(blocked)
    links.add_edges_from((x, y) for y in blocked for x in y.inputs if x in blocked)
    for node in graph.nodes:  # a filter gradient folds only if both its operands do
        if isinstance(node.op, ConvFilterGradient) and _reads_blocked(node, blocked):
            links.add_edge(*node.inputs)
    results = set(graph.results)
    foldable: dict[Tensor, _Blocked] = {}
    for tensors in nx.connected_components(links):
        readers = {node for x in tensors for node in graph.consumers[x]}
        if keep_settled and any(isinstance(x.op, Reblock) and x.op.settled for x in tensors):
            continue
        strangers = [node for node in readers if not _reads_blocked(node, blocked)]
        if strangers or tensors & results:
            what = min((node.op.kind for node in strangers), default="an output")
            note(f"a space-to-batch region stays, because {what} reads its blocked images")
        else:
            foldable |= {x: blocked[x] for x in tensors}
    return foldable


def _result_layout(node: Node, blocked: dict[Tensor, _Blocked]) -> _Blocked | None:
    op = node.op
    if isinstance(op, Reblock):
        axes = PixelAxes(op.batch_axis, op.axes)
        return None if op.target.is_plain else _Blocked(op.target.block, axes)
    layout = _reads_blocked(node, blocked)
    if layout is None or isinstance(op, ConvFilterGradient) or sums_pixels(node, layout.axes):
        return None
    if isinstance(op, Transpose):
        return replace(layout, axes=layout.axes.transposed(op.order))
    return layout


def _reads_blocked(node: Node, blocked: dict[Tensor, _Blocked]) -> _Blocked | None:
    """The layout of the node's images, if they share one and the node can move out of it."""
    op, held = node.op, [index for index, x in enumerate(node.inputs) if x in blocked]
    if not held or any(node.inputs[index].ndim != node.outputs[0].ndim for index in held):
        return None
    first = node.inputs[held[0]]
    layout, axes = blocked[first], blocked[first].axes
    if isinstance(op, Reblock):
        return (
            layout
            if layout == _Blocked(op.source.block, PixelAxes(op.batch_axis, op.axes))
            else None
        )
    if held != pixel_operands(node, axes) or any(blocked[node.inputs[i]] != layout for i in held):
        return None
    if isinstance(op, Convolution):
        fits = axes == PixelAxes.of(tuple(range(first.ndim))) and not op.window.is_strided
    else:
        same_pixels = all(axes.extent(node.inputs[index]) == axes.extent(first) for index in held)
        fits = same_pixels and (maps_pixels(node, axes) or sums_pixels(node, axes))
    return layout if fits else None


class _Folding:
    def __init__(self, graph: Graph, blocked: Mapping[Tensor, _Blocked]) -> None:
        self._graph, self._blocked = graph, blocked
        self._wanted: dict[Node, dict[_View, None]] = defaultdict(dict)
        self._plain: dict[tuple[Tensor, _View], Tensor] = {}

    def run(self) -> Graph:
        for node in reversed(self._graph.nodes):
            if cropped := self._cropped_exit(node):
                self._wanted[cropped[0].node][cropped[1]] = None
            for view in list(self._wanted[node]) if node.outputs[0] in self._blocked else [None]:
                for x, needed in self._reads(node, view).items():
                    self._wanted[x.node][needed] = None
        count = sum(isinstance(x.op, Convolution) for x in self._blocked)
        note(f"{count} convolution op(s) left space-to-batch form")
        return transform(self._graph, self._replace)

    def _replace(self, node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        y = node.outputs[0]
        if cropped := self._cropped_exit(node):
            return [self._plain[cropped]]
        if not any(x in self._blocked for x in (y, *node.inputs)):
            return None
        with derived_from(replace(node.origin, region="")):
            if y not in self._blocked:
                return self._build(node, operands, None)
            for view in self._wanted[node]:
                keys = [(result, view) for result in node.outputs]
                self._plain.update(zip(keys, self._build(node, operands, view), strict=True))
        return None

    def _cropped_exit(self, node: Node) -> tuple[Tensor, _View] | None:
        """What a crop after batch-to-space reads, so that the rest is never computed."""
        match node.outputs[0]:
            case Tensor(Pad(pads), [Tensor(Reblock() as leave, [x])]) if x in self._blocked:
                margins = _margins([(-before, -after) for before, after in pads], leave.axes)
                if margins and leave.target.is_plain:
                    return x, _View(leave.source.offsets, leave.size).inset(margins)
        return None

    def _reads(self, node: Node, view: _View | None) -> dict[Tensor, _View]:
        """The view of each blocked operand that gives `view` of the result, or a plain result."""
        images = [x for x in node.inputs if x in self._blocked]
        if isinstance(node.op, Reblock):
            return dict.fromkeys(images, _View(node.op.source.offsets, node.op.size))
        if view is None or isinstance(node.op, Convolution):
            return {x: self._support(x) for x in images}
        return dict.fromkeys(images, view)

    def _support(self, x: Tensor) -> _View:
        """The view outside which `x` is known to be zero."""
        layout = self._blocked[x]
        while isinstance(x.op, Transpose):
            x = x.inputs[0]
        if not isinstance(x.op, Reblock):
            cells = pick(x.shape, self._blocked[x].axes.space)
            size = tuple(n * block for n, block in zip(cells, layout.block, strict=True))
            return _View((0,) * len(size), size)
        view, source = _View(x.op.target.offsets, x.op.size), x.inputs[0].op
        if isinstance(source, Pad) and x.op.source.is_plain:
            return view.inset(margins) if (margins := _margins(source.pads, x.op.axes)) else view
        return view

    def _build(
        self, node: Node, operands: Sequence[Tensor], view: _View | None
    ) -> Sequence[Tensor]:
        op, reads = node.op, self._reads(node, view)
        pairs = zip(node.inputs, operands, strict=True)
        plain = [self._plain[x, reads[x]] if x in reads else new for x, new in pairs]
        if isinstance(op, Reblock):
            x = plain[0]
            if not reads and not op.source.is_plain:
                x = replace(op, target=Blocking.plain(len(op.axes)))(x)
            return [x if view is None else _reframe(x, op, view)]
        image = next(iter(reads))
        layout = self._blocked[image]
        if isinstance(op, Convolution):
            views = {part: reads.get(x, view) for part, x in parts_of(node).items()}
            return [_dilate(node, plain, layout.block, views[Part.INPUT], views[Part.OUTPUT])]
        extent = layout.axes.extent(self._plain[image, reads[image]])
        return resized(op, layout.axes, extent).apply(*plain)


def _margins(pads: Sequence[tuple[Dim, Dim]], axes: Sequence[int]) -> Pads | None:
    """The amounts along `axes`, if none is negative and the other axes have none."""
    others = [pair for axis, pair in enumerate(pads) if axis not in axes]
    fits = set(others) == {(0, 0)} and all(never_negative(n) for pair in pads for n in pair)
    return pick(pads, axes) if fits else None


def _reframe(x: Tensor, op: Reblock, view: _View) -> Tensor:
    """`view` of the result of `op`, from its operand in plain form."""
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for index, axis in enumerate(op.axes):
        before = op.target.offsets[index] - view.starts[index]
        pads[axis] = (before, view.size[index] - op.size[index] - before)
    return pad_or_crop(x, pads)


def _dilate(
    node: Node, operands: Sequence[Tensor], block: Sequence[int], x: _View | None, y: _View | None
) -> Tensor:
    """The op of the trio that does to the views `x` and `y` what `node` does to blocked images."""
    assert x is not None and y is not None
    geometry = Geometry.of(node)
    window = geometry.window
    axes = zip(window.pads, block, x.starts, y.starts, strict=True)
    befores = [before * rate + x_start - y_start for (before, _), rate, x_start, y_start in axes]
    rates = tuple(d * rate for d, rate in zip(window.dilations, block, strict=True))
    window = padded_to_fit(replace(window, dilations=rates), befores, x.size, y.size)
    *given, result = parts_of(node)
    known = dict(zip(given, operands, strict=True))
    return replace(geometry, window=window, size=x.size).apply(result, known)
