"""Recognises the nodes that people think of as layers, and says what each one is."""

from __future__ import annotations

import re

from gradir.ir import Constant, Input, Node, Op, Origin, Role, Tensor, Variable
from gradir.ops.convolution import Convolution
from gradir.ops.gather import Take
from gradir.ops.pooling import AveragePool, MaxPool
from gradir.ops.products import MatMul
from gradir.ops.quantization import INT8, UINT8, stored_codes
from gradir.passes.forms.labels import describe_convolution, describe_window
from gradir.tools.viewer.scene import Kind

_WEIGHTED = ("Conv", "ConvTranspose", "Dense", "Embedding")
_LAYER_CALLS = re.compile("^$|conv|pool|matmul|gemm|dot|einsum|gather|take|embed|index", re.I)
"""Other calls, such as a resize or a Fourier transform, merely use the same ops."""
_LONGEST_PREPARATION = 6  # of a weight, as by casts and transposes


def kind_of(op: Op) -> Kind:
    match op:
        case Input():
            return Kind.INPUT
        case Variable():
            return Kind.PARAMETER if op.trainable else Kind.STATE
        case Constant():
            return Kind.CONSTANT
    return Kind.OP


def describe_layer(node: Node, call: str) -> str:
    """A word for the kind of layer, and then its shape; "" for any other node.

    `call` is the function or the ONNX op that the node was made for.
    """
    if node.origin.role is not Role.FORWARD or not _LAYER_CALLS.search(call):
        return ""
    match node.op, node.inputs:
        case Convolution(), _:
            return describe_convolution(node)
        case MaxPool(window) | AveragePool(window), _:
            return f"{node.op.kind} {describe_window(window)}"
        case MatMul(_, transposed), [x, w] if _is_applied(w, x) and not node.origin.region:
            before, after = reversed(w.shape) if transposed else w.shape
            return f"Dense {before} to {after}"
        case Take(axis=0), [table, ids] if _is_applied(table, ids) and _has_vectors(table, call):
            return f"Embedding {table.shape[0]} x {table.shape[1]}"
    return ""


def written_layer(origin: Origin, summary: str) -> str:
    """Older files do not record what a rewritten layer was, and its pieces do not tell."""
    return origin.layer or ("" if origin.region else summary)


def layer_kind(layer: str) -> str:
    return layer.partition(" ")[0]


def has_weights(layer: str) -> bool:
    return layer_kind(layer) in _WEIGHTED


def _has_vectors(table: Tensor, call: str) -> bool:
    """A quantised model gathers its codes first, and dequantises only those."""
    return table.type.is_float or (call == "Gather" and table.dtype in (INT8, UINT8))


def _is_applied(matrix: Tensor, x: Tensor) -> bool:
    return matrix.ndim == 2 and _is_weight(matrix) and not (x.type.is_float and _is_weight(x))


def _is_weight(x: Tensor, depth: int = _LONGEST_PREPARATION) -> bool:
    if not x.inputs:
        return not isinstance(x.op, Input)
    if stored_codes(x) is not None:
        return True
    return depth > 0 and all(_is_weight(operand, depth - 1) for operand in x.inputs)
