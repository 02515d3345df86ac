"""Lowers pools, and the scatters and gathers by their indices, to stencils."""

from __future__ import annotations

import math

from gradir.ir import Graph, Tensor, rewrite, rewrites
from gradir.ops.gather import ScatterAdd, TakeAlongAxis
from gradir.ops.pooling import ArgMaxPool, AveragePool, MaxPool, Pool
from gradir.ops.shape import Reshape
from gradir.ops.statistics import widened
from gradir.ops.stencils import WindowArgMax, WindowMax, WindowScatter, WindowSum, WindowTake
from gradir.ops.window import PLANE_PADS, Window
from gradir.passes.lowering.support import has_fixed_shapes

_MOST_TAPS = 64
"""A stencil's taps are unrolled."""


def lower_pools(graph: Graph) -> Graph:
    return rewrite(graph, [_lower_pool, _lower_by_argmax])


@rewrites(MaxPool, AveragePool)
def _lower_pool(tensor: Tensor) -> Tensor | None:
    op, (x,) = tensor.op, tensor.inputs
    assert isinstance(op, Pool)
    is_global = op.window.kernel == x.shape[2:] and set(op.window.pads) == {(0, 0)}
    if is_global and isinstance(op, AveragePool):
        return x.mean(range(2, x.ndim), keepdims=True)
    if not (window := _stencil_window(tensor)):
        return None
    if isinstance(op, MaxPool):
        return WindowMax(window)(x)
    return (WindowSum(window)(widened(x)) / math.prod(window.kernel)).astype(x.dtype)


@rewrites(ScatterAdd, TakeAlongAxis)
def _lower_by_argmax(tensor: Tensor) -> Tensor | None:
    """A max-pool's gradient, unpooling, and their gradients, by taps in place of flat indices."""
    match tensor.inputs:
        case [values, Tensor(Reshape([_]), [Tensor(ArgMaxPool(), [x]) as indices])]:
            window = _stencil_window(indices)
            if not window or window.is_dilated:
                return None
            taps = WindowArgMax(window)(x)
            if isinstance(tensor.op, ScatterAdd) and tensor.size == x.size:
                return WindowScatter(window, x.shape)(values.reshape(taps.shape), taps).reshape(-1)
            if isinstance(tensor.op, TakeAlongAxis) and values.size == x.size:
                return WindowTake(window)(values.reshape(x.shape), taps).reshape(-1)
    return None


def _stencil_window(pooled: Tensor) -> Window | None:
    assert isinstance(pooled.op, Pool)
    window = pooled.op.window
    if not has_fixed_shapes(pooled.node) or math.prod(window.kernel) > _MOST_TAPS:
        return None
    kernel, strides, rates = ((1, 1, *n) for n in (window.kernel, window.strides, window.dilations))
    return Window(kernel, strides, rates, PLANE_PADS + window.pads)
