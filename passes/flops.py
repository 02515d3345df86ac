"""Counts floating-point operations.

A multiply-add is two. Elementwise ops count one for each result, reductions one for each operand's
element, and ops that only move data nothing. Counts are dims: they may depend on named sizes.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradir.ir import Composite, Dim, Node, Tensor, product, upstream
from gradir.ir.dims import max_dim, substitute
from gradir.ir.leaves import placeholder
from gradir.ops.activation import AlongAxis
from gradir.ops.branching import Cond
from gradir.ops.convolution import Conv, ConvFilterGradient, ConvInputGradient
from gradir.ops.elementwise import Cast, Elementwise, Identity, StopGradient
from gradir.ops.gather import ScatterAdd
from gradir.ops.kernel import Kernel
from gradir.ops.looping import Scan
from gradir.ops.products import MatMul
from gradir.ops.reduction import Reduction
from gradir.ops.sizing import BindSize
from gradir.ops.while_loops import While
from gradir.ops.window import Window

_PER_SOFTMAX_ELEMENT = 5  # maximum, difference, exponential, sum and quotient


def count_flops(nodes: Iterable[Node]) -> Dim:
    total: Dim = 0
    for node in nodes:
        total += node_flops(node)
    return total


def node_flops(node: Node) -> Dim:
    x, y = node.inputs, node.outputs[0]
    match node.op:
        case Scan(body=body, length=length):
            return length * count_flops(body.nodes)
        case While(body):  # how many steps it takes is not known, so one is counted
            return count_flops(body.nodes)
        case BindSize(body) as op:
            return substitute(count_flops(body.nodes), {str(op.size): 1})
        case Cond(if_true, if_false):
            return max_dim(count_flops(if_true.nodes), count_flops(if_false.nodes))
        case Kernel() if isinstance(node.op, Composite):  # its operands are of all types
            return _expansion_flops(node.op, x)
        case _ if not x or not any(tensor.type.is_float for tensor in (x[0], y)):
            return 0
        case MatMul(transpose_a=transposed):
            return 2 * y.size * x[0].shape[-2 if transposed else -1]
        case Conv():
            return 2 * y.size * product(x[1].shape[1:])
        case ConvInputGradient():
            return 2 * x[0].size * product(x[1].shape[1:])
        case ConvFilterGradient():
            return 2 * x[1].size * product(y.shape[1:])
        case Composite() as op:
            return _expansion_flops(op, x)
        case Cast() | Identity() | StopGradient():
            return 0
        case Elementwise():
            return y.size
        case Reduction() | ScatterAdd():
            return x[0].size
        case AlongAxis():
            return _PER_SOFTMAX_ELEMENT * y.size
        case op if isinstance(window := op.attributes().get("window"), Window):  # a pool
            return y.size * product(window.kernel)
    return 0


def _expansion_flops(op: Composite, operands: Iterable[Tensor]) -> Dim:
    return count_flops(upstream(op.expansion(*(placeholder(x.type) for x in operands))))
