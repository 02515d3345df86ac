"""Decides which stored arrays of a foreign model are parameters, by how its nodes use them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import numpy as np
from onnx import GraphProto, NodeProto

from gradir.ir import Array
from gradir.ir.types import is_float
from gradir.onnx.importer.structure import all_nodes


class Kind(Enum):
    PARAMETER = auto()
    STATE = auto()
    CONSTANT = auto()


class _Use(Enum):
    WEIGHT = auto()
    BIAS = auto()
    STATISTIC = auto()
    SETTING = auto()
    OTHER = auto()


_LAYERS = {"Conv", "ConvTranspose", "DeformConv", "Gemm", "MatMul", "Einsum"}
_SLOTS: dict[_Use, dict[str, Sequence[int]]] = {
    _Use.WEIGHT: {
        **dict.fromkeys(["Conv", "ConvTranspose", "InstanceNormalization"], (1, 2)),
        **dict.fromkeys(["BatchNormalization", "LayerNormalization", "GroupNormalization"], (1, 2)),
        **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
        **dict.fromkeys(["PRelu", "RMSNormalization"], (1,)),
        "DeformConv": (1, 3),
        "Gemm": (0, 1, 2),
        "MatMul": (0, 1),
    },
    _Use.STATISTIC: {"BatchNormalization": (3, 4)},
    _Use.SETTING: {
        **dict.fromkeys(["Resize", "Upsample", "Clip", "Pad", "Dropout", "Pow"], (1, 2, 3)),
        **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"], (1, 2)),
        **dict.fromkeys(["Sub", "Div"], (1,)),  # as in (image - mean) / deviation
        **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "STFT"], (2,)),
        **dict.fromkeys(["Range", "OneHot", "Equal", "Less", "Greater"], (0, 1, 2)),
        **dict.fromkeys(["RNN", "GRU", "LSTM"], (5, 6)),
        **dict.fromkeys(["Reshape", "Expand", "Tile"], (1,)),
        "NonMaxSuppression": (3, 4),
        "Attention": (3,),
    },
}
_REARRANGING = {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
_REARRANGING |= {"Slice", "Split", "Concat", "Expand", "Tile"}
_ON_SIZES = {
    "Cast",
    "Gather",
    "Slice",
    "Concat",
    "Squeeze",
    "Unsqueeze",
    "Add",
    "Mul",
    "Div",
    "Floor",
}
_WEIGHT_NAME = re.compile(r"(weight|bias|kernel|gamma|beta)(:0)?$")
_STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var)")
_MASKED_OUT = -1e4
_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_KEY = "pkg.onnxscript.optimizer.folded_from"


def classify(
    arrays: Mapping[str, Array], declared: set[str], nodes: Sequence[NodeProto]
) -> dict[str, Kind]:
    """`declared` are the initializers; the other arrays are those of Constant nodes."""
    uses = _uses(nodes, set(arrays))
    return {
        name: _kind(name, array, uses[name], name in declared) for name, array in arrays.items()
    }


def unlearned_in_pytorch(graph: GraphProto) -> set[str]:
    """The initializers that PyTorch's newer exporter records as not coming from any parameter.

    They are buffers, and the tables that it folds, such as a group norm's ones and zeros.
    """
    signature = next((e.value for e in graph.metadata_props if e.key == _SIGNATURE_KEY), None)
    if signature is None:
        return set()
    learned = set(re.findall(r": PARAMETER target='([^']*)'", signature))
    unlearned = set(re.findall(r": (?:BUFFER|CONSTANT_TENSOR) target='([^']*)'", signature))
    for info in graph.value_info:
        for entry in info.metadata_props:
            sources = re.findall(r"'([^']*)'", entry.value) if entry.key == _FOLDED_KEY else []
            if sources and not any(s in learned or _WEIGHT_NAME.search(s) for s in sources):
                unlearned.add(info.name)
    return unlearned - learned


def _kind(name: str, array: Array, uses: set[_Use], is_initializer: bool) -> Kind:
    if not is_float(array.dtype) or array.ndim == 0 or array.size == 0:
        return Kind.CONSTANT
    if (
        not is_initializer
    ):  # some exporters keep weights in nodes; PyTorch its norms' ones and zeros
        if _Use.STATISTIC in uses:
            return Kind.STATE
        is_learned = _Use.WEIGHT in uses and not np.isin(array, (0, 1)).all()
        return Kind.PARAMETER if is_learned else Kind.CONSTANT
    if _Use.WEIGHT in uses:
        return Kind.PARAMETER
    if _Use.STATISTIC in uses or _STATISTIC_NAME.search(name):
        return Kind.STATE
    if _is_mask(array):
        return Kind.CONSTANT
    is_learned = _Use.BIAS in uses or (_Use.OTHER in uses and array.size > 1)
    return Kind.PARAMETER if is_learned or _WEIGHT_NAME.search(name) else Kind.CONSTANT


def _is_mask(array: Array) -> bool:
    low, high = array.min(), array.max()
    if low <= _MASKED_OUT and high == 0:
        return bool(((array <= _MASKED_OUT) | (array == 0)).all())
    return bool(low == 0 and high == 1 and np.isin(array, (0, 1)).all())


def _uses(nodes: Sequence[NodeProto], stored: set[str]) -> Mapping[str, set[_Use]]:
    """For each value, what it is used as, seen through the ops that only rearrange it."""
    flat = list(all_nodes(nodes))
    from_layers = {name for node in flat if node.op_type in _LAYERS for name in node.output}
    from_shapes = _shape_arithmetic(flat)
    uses: dict[str, set[_Use]] = defaultdict(set)
    for node in reversed(flat):
        later = set().union(*(uses[name] for name in node.output)) or {_Use.OTHER}
        for index, name in enumerate(node.input):
            slots = [use for use, table in _SLOTS.items() if index in table.get(node.op_type, ())]
            if slots:
                uses[name].update(slots)
            elif from_shapes.intersection(node.output):
                uses[name].add(_Use.SETTING)
            elif node.op_type in _REARRANGING:
                uses[name] |= later
            elif node.op_type == "Add" and name in stored and from_layers.intersection(node.input):
                uses[name].add(_Use.BIAS)
            else:
                uses[name].add(_Use.OTHER)
    return uses


def _shape_arithmetic(nodes: Sequence[NodeProto]) -> set[str]:
    values: set[str] = set()
    for node in nodes:
        continues = node.op_type in _ON_SIZES and not values.isdisjoint(node.input[:1])
        if continues or node.op_type in ("Shape", "Size"):
            values.update(node.output)
    return values
