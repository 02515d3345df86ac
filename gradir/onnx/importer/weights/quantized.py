"""Finds the codes, scales and zero points of a quantised model, and its rotary tables."""

from __future__ import annotations

from collections.abc import Sequence

from gradir.onnx.importer.table import MICROSOFT
from gradir.onnx.importer.weights.stored import Contents, FlatNode, Kind

_ALL = range(1 << 30)
_FIXED_INPUTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(["DequantizeLinear", "MatMulInteger", "ConvInteger", "QGemm"], _ALL),
    **dict.fromkeys(["QuantizeLinear", "MatMulBnb4"], (1, 2)),
    "QEmbedLayerNormalization": (*range(2, 7), *range(8, 18)),
    "GatherBlockQuantized": (0, 2, 3),
    "MatMulNBits": (1, 2, 3),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulIntegerToFloat": range(6),
    "QAttention": (1, 3, 4, 6, 7),
    "GroupQueryAttention": (7, 8),
}
_PASSING_ON = {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Gather"}


def fix_quantized(contents: Contents) -> None:
    """They are state that no optimizer changes. As constants they might be folded or copied."""
    for name in _fixed_operands(contents.nodes) & contents.weights.keys():
        contents.weights[name].kind, contents.weights[name].guess = Kind.STATE, ""


def _fixed_operands(nodes: Sequence[FlatNode]) -> set[str]:
    """The values that are read as codes, scales, zero points or rotary tables, or become such."""
    fixed, scales = set[str](), set[str]()
    unscaled = _integer_products(nodes)
    for node in reversed(nodes):
        positions = _fixed_positions(node)
        fixed.update(name for index, name in enumerate(node.inputs) if index in positions)
        is_scaling = not (unscaled.isdisjoint(node.inputs) and scales.isdisjoint(node.outputs))
        if node.op_type == "Mul" and is_scaling:
            scales.update(name for name in node.inputs if name not in unscaled)
        if node.op_type in _PASSING_ON:
            for names in (fixed, scales):
                names.update(() if names.isdisjoint(node.outputs) else node.inputs[:1])
    return fixed | scales


def _fixed_positions(node: FlatNode) -> Sequence[int]:
    if (node.proto.domain, node.op_type) == (MICROSOFT, "RotaryEmbedding"):
        return 2, 3
    return _ALL if node.op_type.startswith("QLinear") else _FIXED_INPUTS.get(node.op_type, ())


def _integer_products(nodes: Sequence[FlatNode]) -> set[str]:
    """Their results, until a Mul applies the scales."""
    values: set[str] = set()
    for node in nodes:
        continues = node.op_type == "Cast" and not values.isdisjoint(node.inputs)
        if continues or node.op_type in ("MatMulInteger", "ConvInteger"):
            values.update(node.outputs)
    return values
