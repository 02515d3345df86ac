"""Separates the equal tensors that PyTorch's newer exporter stores as one initializer.

In a fresh model these are all norms' ones, and all biases' zeros along with the running means.
Each node still records the call that it came from, and so the tensor that it was meant to read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import count

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from gradir.onnx.importer.weights.pytorch import FOLDED_KEY, Record, call_of, module_of
from gradir.onnx.importer.weights.stored import FLOATS

_LARGEST_BIAS = 1 << 24
_LITERAL = "literal"
"""Stands for the owner of a number in the program, or of ones and zeros that an op makes up."""

# For each ATen function and ONNX op, the argument that each input is. An input that is not listed
# is made up. Other calls are one op of the same name, whose inputs are the arguments in order.
_ARGUMENTS: Mapping[tuple[str, str], Mapping[int, int]] = {
    ("linear", "Gemm"): {0: 0, 1: 1, 2: 2},
    ("linear", "MatMul"): {0: 0, 1: 1},
    ("linear", "Add"): {1: 2},
    ("addmm", "Gemm"): {0: 1, 1: 2, 2: 0},
    ("embedding", "Gather"): {0: 0},
    ("layer_norm", "LayerNormalization"): {0: 0, 1: 2, 2: 3},
    ("rms_norm", "RMSNormalization"): {0: 0, 1: 2},
    ("rms_norm", "Mul"): {1: 2},
    ("group_norm", "GroupNormalization"): {0: 0, 1: 2, 2: 3},
    ("group_norm", "InstanceNormalization"): {},
    ("group_norm", "Mul"): {1: 2},
    ("group_norm", "Add"): {1: 3},
}
_OTHER_SPELLINGS = {
    "Conv": "conv([123]d|olution)",
    "ConvTranspose": "conv(_transpose[123]d|olution)",
    "BatchNormalization": ".*batch_norm.*",
    "InstanceNormalization": "instance_norm",
}


def unmerge(graph: GraphProto) -> None:
    """Give each of the module's tensors an initializer of its own. No node is added or removed."""
    if not (record := Record.of(graph)):
        return
    stored = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type in FLOATS}
    reads: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
    for node in graph.node:
        for slot, name in enumerate(node.input):
            if name in stored:
                reads[name].append((node, slot))
    present = {owner for name in reads for owner in record.tensors_behind(name)}
    lost = sorted(record.parameters - present)
    taken = {name for node in graph.node for name in [*node.input, *node.output]}
    taken.update(tensor.name for tensor in graph.initializer)
    for name in [name for name in reads if len(reads[name]) > 1]:
        own = record.tensors_behind(name)
        copies: dict[str, str] = {}
        for node, slot in reads[name]:
            owner = _owner(node, slot, stored[name], record)
            if owner is None and record.parameters.intersection(own):
                owner = _lost_parameter(node, lost, own)
            if owner is None or owner in own or (owner == _LITERAL and not own):
                continue
            if owner not in copies:
                is_as_stored = own == [name] and owner != _LITERAL and owner not in taken
                numbered = (f"{name}_{n}" for n in count(1) if f"{name}_{n}" not in taken)
                copies[owner] = owner if is_as_stored else next(numbered)
                taken.add(copies[owner])
                _add_copy(graph, stored[name], copies[owner], owner)
            node.input[slot] = copies[owner]
            stored[copies[owner]] = stored[name]
    for node in graph.node:
        _restore_bias(graph, node, stored, record, taken)


def _restore_bias(
    graph: GraphProto,
    node: NodeProto,
    stored: Mapping[str, TensorProto],
    record: Record,
    taken: set[str],
) -> None:
    """The exporter also drops a layer's bias if that is all zeros."""
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or any(node.input[2:]):
        return
    weight = stored.get(node.input[1]) if len(node.input) > 1 else None
    if weight is None or len(weight.dims) < 2:
        return
    function, arguments = call_of(node)
    if "batch_norm" in function and arguments[2:]:  # the layer has taken in the norm after it
        bias = record.placeholders.get(arguments[2])
    else:
        bias = _owner(node, 2, weight, record)
    if bias is None or bias not in record.parameters or bias in taken:
        return
    attributes = {entry.name: entry.i for entry in node.attribute}
    is_first = node.op_type == "Conv" or attributes.get("transB")
    size = weight.dims[0] if is_first else weight.dims[1] * attributes.get("group", 1)
    if 0 < size <= _LARGEST_BIAS:
        if all(tensor.name != bias for tensor in graph.initializer):
            zeros = np.zeros(size, helper.tensor_dtype_to_np_dtype(weight.data_type))
            graph.initializer.append(numpy_helper.from_array(zeros, bias))
        node.input[:] = [*node.input[:2], bias]


def _owner(node: NodeProto, slot: int, tensor: TensorProto, record: Record) -> str | None:
    """The module's tensor that an input stands for. None if the call does not tell."""
    function, arguments = call_of(node)
    if (function, node.op_type) in _ARGUMENTS:
        position = _ARGUMENTS[function, node.op_type].get(slot)
    elif function == node.op_type.lower() or _has_other_spelling(node.op_type, function):
        position = slot
    elif function and not tensor.dims and record.placeholders.keys().isdisjoint(arguments):
        position = None  # a number in the formula of a function such as GELU
    else:
        return None
    argument = "None" if position is None or position >= len(arguments) else arguments[position]
    if argument in record.placeholders:
        return record.placeholders[argument]
    is_computed = argument.startswith(("%", "[")) and not argument.startswith("%scalar_tensor")
    return None if is_computed else _LITERAL


def _has_other_spelling(op_type: str, function: str) -> bool:
    return op_type in _OTHER_SPELLINGS and bool(re.fullmatch(_OTHER_SPELLINGS[op_type], function))


def _lost_parameter(node: NodeProto, lost: list[str], own: list[str]) -> str | None:
    """The parameter of the node's own module that the file lacks, as in `x * gain[:, None]`."""
    module = module_of(node)
    if node.op_type not in ("Mul", "Add") or any(n.rpartition(".")[0] == module for n in own):
        return None
    found = [name for name in lost if name.rpartition(".")[0] == module]
    if len(found) > 1:
        found = [name for name in found if name.endswith("bias") == (node.op_type == "Add")]
    return found[0] if len(found) == 1 else None


def _add_copy(graph: GraphProto, tensor: TensorProto, name: str, owner: str) -> None:
    copy = graph.initializer.add()
    copy.CopyFrom(tensor)
    copy.name = name
    if name != owner:
        info = graph.value_info.add(name=name)
        info.type.tensor_type.elem_type = tensor.data_type
        info.metadata_props.add(key=FOLDED_KEY, value=repr([owner]))
