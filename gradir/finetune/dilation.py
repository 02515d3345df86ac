"""Turns a network's late strides into atrous rates, as DeepLab does (Chen et al., 2017)."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from gradir.finetune.resizing import axis_after_reshape, resized
from gradir.ir import (
    Dim,
    Graph,
    GraphError,
    Node,
    OptionError,
    Shape,
    ShapeError,
    Tensor,
    ceil_divide,
    rebuild,
    transform,
)
from gradir.ir.effects import value_operands
from gradir.ir.graph import require_graph
from gradir.ir.options import require_count
from gradir.onnx.importer.matching import always_agree
from gradir.ops.arithmetic import Div
from gradir.ops.convolution import Conv
from gradir.ops.pooling import AveragePool, Pool, average_pool
from gradir.ops.shape import Broadcast, Reshape, Transpose, pick
from gradir.ops.slicing import Pad, Pads
from gradir.ops.window import Window


class _Axis(NamedTuple):
    """Along an axis, cells are `stride` pixels apart, and every `rate`-th is an original one."""

    stride: int = 1
    rate: int = 1


_Grid: TypeAlias = tuple[_Axis, ...]


def dilate(model: Graph, output_stride: int = 8) -> Graph:
    """`model`, with feature maps that are at most `output_stride` times smaller than its input.

    Each later stride becomes 1, and the windows after it are dilated to make up for that. The
    weights and names stay. A map that is r times as dense has the original's values at every r-th
    pixel, up to the first global pool, which now averages all of the denser map.
    """
    require_graph(model, "dilated")
    dilation = _Dilation(require_count("output_stride", output_stride))
    dilated = transform(model, dilation.visit)
    if not dilation.has_effect:
        cause = f"the model's output stride is {dilation.largest_stride} already"
        warnings.warn(f"dilate has no effect: {cause}", stacklevel=2)
    return dilated


class _Dilation:
    def __init__(self, output_stride: int) -> None:
        self._output_stride = output_stride
        self._grids: dict[Tensor, _Grid] = {}

    @property
    def has_effect(self) -> bool:
        return any(axis.rate > 1 for grid in self._grids.values() for axis in grid)

    @property
    def largest_stride(self) -> int:
        return max((axis.stride for grid in self._grids.values() for axis in grid), default=1)

    def visit(self, node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        try:
            if isinstance(node.op, Conv | Pool):
                return self._slide(node, node.op, operands)
            self._grids |= {y: self._result_grid(node, y) for y in node.outputs}
            if isinstance(node.op, Pad):
                return rebuild(node, operands, Pad(self._scaled(node.op.pads, node.inputs[0])))
            if _divides_by_real_cells(node) and operands[0].op != node.inputs[0].op:
                return [self._average_of_real_cells(node, operands[0])]
            return resized(node, operands)
        except ShapeError as error:
            raise GraphError(
                f"the model cannot take denser feature maps here: {error.cause}",
                hint='dilate the part before it, as in gr.Graph({"features": model.tensor(name)})',
                origin=node.origin,
            ) from None

    def _slide(self, node: Node, op: Conv | Pool, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x, y, window = node.inputs[0], node.outputs[0], op.window
        size, grid = operands[0].shape[2:], self._grids[x]
        is_global = window.kernel == x.shape[2:] and not any(map(any, window.pads))
        if isinstance(op, Pool) and is_global and not window.is_dilated:
            self._grids[y] = (_Axis(),) * y.ndim
            whole = dataclasses.replace(window, kernel=tuple(map(int, size)))
            new = window if size == x.shape[2:] else whole
        else:
            new, after = self._dilated(window, grid[2:], x.shape[2:])
            self._grids[y] = (*grid[:2], *after)
        return rebuild(node, operands, op if new == window else dataclasses.replace(op, window=new))

    def _dilated(self, window: Window, grid: _Grid, size: Shape) -> tuple[Window, _Grid]:
        """The window that replaces one over a map of the original `size`, and its result's grid."""
        strides, pads, after = [], [], []
        for index, (axis, old) in enumerate(zip(grid, window.strides, strict=True)):
            strides.append(self._kept_stride(axis.stride, old))
            after.append(_Axis(axis.stride * strides[-1], axis.rate * old // strides[-1]))
            before, behind = window.pads[index]
            covers_all = always_agree(
                window.output_size(size)[index], ceil_divide(size[index], old)
            )
            if after[-1].rate > 1 and covers_all:  # so that parallel branches keep one size
                behind = window.extents[index] - 1 - before
            pads.append((before * axis.rate, behind * axis.rate))
        rates = tuple(d * axis.rate for d, axis in zip(window.dilations, grid, strict=True))
        return Window(window.kernel, tuple(strides), rates, tuple(pads)), tuple(after)

    def _kept_stride(self, reached: int, stride: int) -> int:
        if reached * stride <= self._output_stride:
            return stride
        if self._output_stride % reached or stride % (self._output_stride // reached):
            raise OptionError(
                f"the model cannot have the output stride {self._output_stride}: "
                f"it goes from {reached} to {reached * stride}"
            )
        return self._output_stride // reached

    def _result_grid(self, node: Node, y: Tensor) -> _Grid:
        grids = [(x, self._grids[x]) for x in value_operands(node)]
        if isinstance(node.op, Transpose):
            return pick(grids[0][1], node.op.order)
        result = [_Axis()] * y.ndim
        for x, grid in grids:
            for index in (index for index, axis in enumerate(grid) if axis != _Axis()):
                place = _axis_in_result(node, x, index, y)
                if place is not None and (y.shape[place] != 1 or x.shape[index] == 1):
                    result[place] = max(result[place], grid[index])
        return tuple(result)

    def _scaled(self, pads: Pads, x: Tensor) -> Pads:
        pairs = zip(pads, self._grids[x][-len(pads) :], strict=True)
        return tuple((before * axis.rate, after * axis.rate) for (before, after), axis in pairs)

    def _average_of_real_cells(self, node: Node, pooled: Tensor) -> Tensor:
        old, count = (x.op for x in node.inputs)
        assert isinstance(old, Pool) and isinstance(count, Pool) and isinstance(pooled.op, Pool)
        pairs = zip(old.window.pads, count.window.pads, strict=True)
        counted: list[tuple[Dim, Dim]] = [(a - c, b - d) for (a, b), (c, d) in pairs]
        scaled = self._scaled(tuple(counted), node.inputs[0].inputs[0])
        return average_pool(pooled.inputs[0], pooled.op.window, scaled)


def _axis_in_result(node: Node, x: Tensor, axis: int, y: Tensor) -> int | None:
    if isinstance(node.op, Reshape):
        return axis_after_reshape(x.shape, axis, y.shape)
    return axis + y.ndim - x.ndim if axis + y.ndim >= x.ndim else None


def _divides_by_real_cells(node: Node) -> bool:
    """Whether it ends an average pool that leaves its padding out of the count."""
    is_ratio = isinstance(node.op, Div) and all(isinstance(x.op, AveragePool) for x in node.inputs)
    return is_ratio and isinstance(node.inputs[1].inputs[0].op, Broadcast)
