"""How much a normalisation scales a gradient."""

from __future__ import annotations

from gradir.ir import Node, Tensor
from gradir.ops.batch_norm import BatchNorm
from gradir.ops.normalization import LayerNorm, Standardize
from gradir.ops.statistics import widened


def gain(node: Node) -> Tensor:
    """The scale over the standard deviation, by which the gradient grows on its way to x."""
    match node.op, node.inputs:
        case BatchNorm() as op, [_, gamma, _]:
            return gamma / op.deviation(node.outputs[2])
        case LayerNorm(axes, epsilon), [x, gamma, _]:
            return gamma * Standardize(axes, epsilon).apply(widened(x))[1]
    return node.outputs[1]
