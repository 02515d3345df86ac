"""Expands whole ops, such as softmax and the norms, into elementwise ops and plain reductions."""

from __future__ import annotations

from itertools import groupby

from gradir import ops
from gradir.ir import FLOAT64, Composite, Graph, Node, Rule, Tensor, Trait, rewrite, rewrites
from gradir.ops.activation import AlongAxis, Softmax
from gradir.ops.batch_norm import BatchNorm
from gradir.ops.kernel import Kernel
from gradir.ops.pooling import Pool
from gradir.ops.reduction import Reduction
from gradir.ops.slicing import Slice
from gradir.ops.statistics import widened
from gradir.passes import simplification
from gradir.passes.expansion import expand_composites
from gradir.passes.lowering.support import has_known_shapes, is_fusible


def lower_to_primitives(graph: Graph, batch_norm: Rule) -> Graph:
    """`batch_norm` is the backend's way to take both moments in one pass."""
    graph = rewrite(graph, [batch_norm])
    return rewrite(expand_composites(graph, _is_expanded), (*simplification.RULES, *_RULES))


def _is_expanded(node: Node) -> bool:
    """A pool that is still here has too many taps to unroll."""
    op = node.op
    if not isinstance(op, Composite) or isinstance(op, Kernel | Pool):
        return False
    return Trait.CONTRACTS not in op.traits and has_known_shapes(node) and not is_fusible(node)


@rewrites(BatchNorm)
def moments_in_float64(tensor: Tensor) -> Tensor | None:
    """Sums of values and of squares, wide enough that a large mean does not cancel the variance.

    No element is needed before the others, so the kernel that computes x can take them.
    """
    x = tensor.inputs[0]
    if x.dtype == FLOAT64:
        return None
    return _batch_norm_from(tensor, widened(x).astype(FLOAT64), None)


@rewrites(BatchNorm)
def moments_around_first(tensor: Tensor) -> Tensor | None:
    """Sums of the distances from each channel's first element, for devices with slow float64."""
    op, x = tensor.op, widened(tensor.inputs[0])
    assert isinstance(op, BatchNorm)
    if not has_known_shapes(tensor.node):
        return None
    first = Slice((0,) * x.ndim, tensor.node.outputs[1].shape, (1,) * x.ndim)(x)
    return _batch_norm_from(tensor, x - first, first)


def _batch_norm_from(tensor: Tensor, shifted: Tensor, shift: Tensor | None) -> Tensor:
    op, (x, gamma, beta) = tensor.op, tensor.inputs
    assert isinstance(op, BatchNorm)
    mean, square = (t.mean(op.axes, keepdims=True) for t in (shifted, ops.square(shifted)))
    variance = ops.maximum(square - ops.square(mean), 0).astype(gamma.dtype)
    mean = (mean if shift is None else mean + shift).astype(gamma.dtype)
    return (op.normalize(x, mean, variance, gamma, beta), mean, variance)[tensor.index]


@rewrites(AlongAxis)
def _expand_softmax(tensor: Tensor) -> Tensor | None:
    op, x = tensor.op, widened(tensor.inputs[0])
    assert isinstance(op, AlongAxis)
    if not has_known_shapes(tensor.node):
        return None
    shifted = x - x.max(op.axis, keepdims=True)
    weights = ops.exp(shifted)
    total = weights.sum(op.axis, keepdims=True)
    result = weights * (1 / total) if isinstance(op, Softmax) else shifted - ops.log(total)
    return result.astype(tensor.dtype)


@rewrites(Reduction)
def _split_reduction(tensor: Tensor) -> Tensor | None:
    """A kernel reduces one run of adjacent axes, in at least float32."""
    op, (x,) = tensor.op, tensor.inputs
    assert isinstance(op, Reduction)
    if Trait.REDUCES not in op.traits or not has_known_shapes(tensor.node):
        return None
    if x.type.is_half:
        return op(widened(x)).astype(x.dtype)
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    runs = [tuple(run) for reduced, run in groupby(long_axes, op.axes.__contains__) if reduced]
    if len(runs) < 2:
        return None
    for run in reversed(runs):
        x = type(op)(run)(x)
    return x


_RULES = (_expand_softmax, _split_reduction)
