"""How the gradient of each operand of a matrix product or a convolution is summed."""

from __future__ import annotations

from dataclasses import dataclass

from gradir.ir import Dim, Node, product
from gradir.ops.convolution import Conv, ConvInputGradient, Convolution
from gradir.ops.products import MatMul


@dataclass(frozen=True)
class Contraction:
    """An operand's gradient, as a sum of products of the result's gradient and the other one."""

    terms: Dim
    """The most products in one element."""
    axes: tuple[int, int] | None
    """An axis of each factor such that only slices of equal index meet, if there is one."""


def contraction(node: Node, operand: int) -> Contraction:
    op, (y,) = node.op, node.outputs
    if isinstance(op, MatMul):
        own = node.inputs[operand]
        batch = (1,) * (y.ndim - own.ndim) + own.shape[:-2]
        repeats = product(n for n, mine in zip(y.shape, batch, strict=False) if mine == 1)
        if operand == 0:
            return Contraction(y.shape[-1] * repeats, (-1, -2 if op.transpose_b else -1))
        return Contraction(y.shape[-2] * repeats, (-2, -1 if op.transpose_a else -2))

    assert isinstance(op, Convolution)
    # Each op of the trio relates the input x, the filter w and the output gradient dy.
    if isinstance(op, Conv):
        dy, w, roles = y, node.inputs[1], ("x", "w")
    elif isinstance(op, ConvInputGradient):
        dy, w, roles = node.inputs[0], node.inputs[1], ("dy", "w")
    else:
        dy, w, roles = node.inputs[1], y, ("x", "dy")
    match roles[operand]:
        case "x":
            terms = w.shape[0] // op.groups * product(op.window.kernel)
            return Contraction(terms, (1, 0) if isinstance(op, Conv) else (0, 1))
        case "dy":
            return Contraction(product(w.shape[1:]), (1, 1) if op.groups == 1 else None)
    return Contraction(dy.shape[0] * product(dy.shape[2:]), (0, 0))
