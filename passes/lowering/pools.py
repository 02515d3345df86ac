"""Lowers pools, and the scatters and gathers by their indices, to stencils."""

from __future__ import annotations

import math

from gradir.ir import Graph, Tensor, rewrite, rewrites
from gradir.ops.creation import arange
from gradir.ops.gather import ScatterAdd, TakeAlongAxis
from gradir.ops.kernel import Materialize
from gradir.ops.pooling import ArgMaxPool, AveragePool, MaxPool, Pool
from gradir.ops.shape import Reshape
from gradir.ops.slicing import replace_at
from gradir.ops.statistics import widened
from gradir.ops.stencils import WindowArgMax, WindowMax, WindowScatter, WindowSum, WindowTake
from gradir.ops.window import PLANE_PADS, Window
from gradir.passes.lowering.support import has_known_shapes

_MOST_TAPS = 64
"""A stencil's taps are unrolled."""


def lower_pools(graph: Graph) -> Graph:
    # The readers of flat indices come first, as most can do without them.
    return rewrite(rewrite(graph, [_lower_pool, _lower_by_argmax]), [_lower_argmax])


@rewrites(MaxPool, AveragePool)
def _lower_pool(tensor: Tensor) -> Tensor | None:
    op, (x,) = tensor.op, tensor.inputs
    assert isinstance(op, Pool)
    is_global = op.window.kernel == x.shape[2:] and set(op.window.pads) == {(0, 0)}
    if is_global and isinstance(op, AveragePool):
        return x.mean(range(2, x.ndim), keepdims=True)
    if isinstance(op, MaxPool):
        window = _stencil_window(tensor)
        return WindowMax(window)(x) if window else None
    if not has_known_shapes(tensor.node) or max(op.window.kernel) > _MOST_TAPS:
        return None
    total = _window_sums(widened(x), _over_all_axes(op.window))
    return (total / math.prod(op.window.kernel)).astype(x.dtype)


def _window_sums(x: Tensor, window: Window) -> Tensor:
    """A large window is summed along one axis at a time."""
    if math.prod(window.kernel) <= _MOST_TAPS:
        return WindowSum(window)(x)
    axes = list(zip(window.kernel, window.strides, window.dilations, window.pads, strict=True))
    idle = 1, 1, 1, (0, 0)
    for number, axis in enumerate(i for i, along in enumerate(axes) if along != idle):
        along = replace_at([idle] * len(axes), axis, axes[axis])
        x = WindowSum(Window(*zip(*along, strict=True)))(Materialize()(x) if number else x)
    return x


@rewrites(ScatterAdd, TakeAlongAxis)
def _lower_by_argmax(tensor: Tensor) -> Tensor | None:
    """A max-pool's gradient, unpooling, and their gradients, by taps in place of flat indices."""
    match tensor.inputs:
        case [values, Tensor(Reshape([_]), [Tensor(ArgMaxPool(), [x]) as indices])]:
            window = _stencil_window(indices)
            if not window:
                return None
            taps = WindowArgMax(window)(x)
            if isinstance(tensor.op, ScatterAdd) and tensor.size == x.size:
                return WindowScatter(window, x.shape)(values.reshape(taps.shape), taps).reshape(-1)
            if isinstance(tensor.op, TakeAlongAxis) and values.size == x.size:
                return WindowTake(window)(values.reshape(x.shape), taps).reshape(-1)
    return None


@rewrites(ArgMaxPool)
def _lower_argmax(tensor: Tensor) -> Tensor | None:
    """onnxruntime's would pass over a NaN that the generated maximum takes."""
    (x,), window = tensor.inputs, _stencil_window(tensor)
    if not window:
        return None
    return WindowTake(window)(arange(x.size).reshape(x.shape), WindowArgMax(window)(x))


def _stencil_window(pooled: Tensor) -> Window | None:
    assert isinstance(pooled.op, Pool)
    window = pooled.op.window
    if not has_known_shapes(pooled.node) or math.prod(window.kernel) > _MOST_TAPS:
        return None
    return _over_all_axes(window)


def _over_all_axes(window: Window) -> Window:
    """A pool's window, with entries for the batch and the channels too."""
    kernel, strides, rates = ((1, 1, *n) for n in (window.kernel, window.strides, window.dilations))
    return Window(kernel, strides, rates, PLANE_PADS + window.pads)
