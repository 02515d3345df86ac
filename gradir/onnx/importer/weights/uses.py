"""What the nodes of a model use each value as."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from enum import Enum, auto
from typing import TypeAlias

from gradir.onnx.importer.weights.stored import FlatNode


class Use(Enum):
    WEIGHT = auto()
    """An operand that a layer learns."""
    BIAS = auto()
    """Added to the result of a convolution or a matrix product."""
    STATISTIC = auto()
    SETTING = auto()
    """It says what an op does, and has no gradient."""
    OPERAND = auto()
    """It has a gradient, but is seldom learned."""
    OTHER = auto()


Slots: TypeAlias = Mapping[Use, Mapping[str, Sequence[int]]]

# Earlier releases classified by this table too, so a new op belongs in `SLOTS`.
STANDARD_SLOTS: Slots = {
    Use.WEIGHT: {
        **dict.fromkeys(["Conv", "ConvTranspose", "InstanceNormalization"], (1, 2)),
        **dict.fromkeys(["BatchNormalization", "LayerNormalization", "GroupNormalization"], (1, 2)),
        **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
        **dict.fromkeys(["PRelu", "RMSNormalization"], (1,)),
        "DeformConv": (1, 3),
        "Gemm": (0, 1, 2),
        "MatMul": (0, 1),
    },
    Use.STATISTIC: {"BatchNormalization": (3, 4)},
    Use.SETTING: {
        **dict.fromkeys(["Resize", "Upsample", "Pad", "Dropout"], (1, 2, 3)),
        **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"], (1, 2)),
        **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "STFT"], (2,)),
        **dict.fromkeys(["Range", "OneHot", "Equal", "Less", "Greater"], (0, 1, 2)),
        **dict.fromkeys(["Reshape", "Expand", "Tile"], (1,)),
        "NonMaxSuppression": (3, 4),
    },
    Use.OPERAND: {
        **dict.fromkeys(["Clip", "Pow"], (1, 2)),
        **dict.fromkeys(["Sub", "Div"], (1,)),  # as in (image - mean) / deviation
        **dict.fromkeys(["RNN", "GRU", "LSTM"], (5, 6)),
        "Attention": (3,),
    },
}
_FUSED_WEIGHTS: Mapping[str, Sequence[int]] = {
    **dict.fromkeys(["FusedConv", "Attention"], (1, 2)),
    **dict.fromkeys(["FusedGemm", "FusedMatMul"], (0, 1, 2)),
    **dict.fromkeys(["BiasGelu", "FastGelu", "SimplifiedLayerNormalization"], (1,)),
    **dict.fromkeys(["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"], (2, 3, 4)),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "MultiHeadAttention": (3,),
}
SLOTS: Slots = {
    **STANDARD_SLOTS,
    Use.WEIGHT: {**STANDARD_SLOTS[Use.WEIGHT], **_FUSED_WEIGHTS},
    Use.SETTING: {**STANDARD_SLOTS[Use.SETTING], "Slice": (1, 2, 3, 4)},
}

REARRANGING = {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
REARRANGING |= {"Slice", "Split", "Concat", "Expand", "Tile"}
_CLAMPING = {"Max", "Min", "Where"}  # tf2onnx clamps a slice's bounds as floats
_LAYERS = {"Conv", "ConvTranspose", "DeformConv", "Gemm", "MatMul", "Einsum"}
_ON_SIZES = {"Cast", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze"}
_ON_SIZES |= {"Add", "Mul", "Div", "Floor"}


def find_uses(
    nodes: Sequence[FlatNode], stored: Container[str], slots: Slots
) -> Mapping[str, set[Use]]:
    """For each value, what it is used as, seen through the ops that only rearrange it."""
    from_layers = {name for node in nodes if node.op_type in _LAYERS for name in node.outputs}
    from_shapes = _shape_arithmetic(nodes)
    uses: dict[str, set[Use]] = defaultdict(set)
    for node in reversed(nodes):
        later = set().union(*(uses[name] for name in node.outputs)) or {Use.OTHER}
        clamps_setting = slots is SLOTS and node.op_type in _CLAMPING and later == {Use.SETTING}
        for index, name in enumerate(node.inputs):
            found = [use for use, table in slots.items() if index in table.get(node.op_type, ())]
            if found:
                uses[name].update(found)
            elif from_shapes.intersection(node.outputs) or clamps_setting:
                uses[name].add(Use.SETTING)
            elif node.op_type in REARRANGING:
                uses[name] |= later
            elif node.op_type == "Add" and name in stored and from_layers.intersection(node.inputs):
                uses[name].add(Use.BIAS)
            else:
                uses[name].add(Use.OTHER)
    return uses


def _shape_arithmetic(nodes: Sequence[FlatNode]) -> set[str]:
    values: set[str] = set()
    for node in nodes:
        continues = node.op_type in _ON_SIZES and not values.isdisjoint(node.inputs[:1])
        if continues or node.op_type in ("Shape", "Size"):
            values.update(node.outputs)
    return values
