"""The CPU's rules of fusion: above all, the ops that it has schedules of their own for."""

from __future__ import annotations

from gradir.ir import FLOAT32, Node, product
from gradir.ir.spans import estimate
from gradir.ops.gather import ScatterAdd
from gradir.ops.products import MatMul
from gradir.passes.fusion.rules import FusionRules, Kind
from gradir.passes.lowering.channels_last import ChannelsLast
from gradir.passes.report import note_fallback

_FEW_ROWS, _LARGE_MATRIX = 8, 1 << 16
"""So few rows do not pay for packing such a matrix, which onnxruntime avoids or does only once."""


def _anchor(node: Node) -> Kind | None:
    y = node.outputs[0]
    match node.op:
        case ChannelsLast():
            return Kind.ANCHOR
        case MatMul() if y.dtype != FLOAT32:
            note_fallback(node.op.kind, f"it is in {y.dtype}")
        case MatMul():
            b = node.inputs[1]
            rows = estimate(product(y.shape[:-1]) if b.ndim == 2 else y.shape[-2])
            return None if rows < _FEW_ROWS and estimate(b.size) > _LARGE_MATRIX else Kind.ANCHOR
        case ScatterAdd():
            return Kind.CLOSED_ANCHOR
    return None


CPU_FUSION = FusionRules(anchor=_anchor, packed_bytes=64 << 10)
