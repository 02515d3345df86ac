"""The ops for which the CPU has a schedule of its own."""

from __future__ import annotations

from gradir.ir import FLOAT32, Node
from gradir.ops.gather import ScatterAdd
from gradir.ops.products import MatMul
from gradir.passes.fusion.rules import Kind
from gradir.passes.lowering.convolutions import ChannelsLast

_FEW_ROWS, _LARGE_MATRIX = 8, 1 << 16
"""So few rows do not pay for packing such a matrix, which onnxruntime avoids or does only once."""


def cpu_anchor(node: Node) -> Kind | None:
    y = node.outputs[0]
    match node.op:
        case ChannelsLast():
            return Kind.ANCHOR
        case MatMul() if y.dtype == FLOAT32:
            b = node.inputs[1]
            rows = int(y.size) // int(y.shape[-1]) if b.ndim == 2 else int(y.shape[-2])
            return None if rows < _FEW_ROWS and int(b.size) > _LARGE_MATRIX else Kind.ANCHOR
        case ScatterAdd():
            return Kind.CLOSED_ANCHOR
    return None
