"""Gives a file's own nodes the sizes and windows that they have in a changed graph."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from gradir.finetune.freeing import FreedFile, batch_to_free
from gradir.finetune.layers import free_name, rearrangements
from gradir.finetune.matching import Reference
from gradir.ir import Constant, Graph, Symbolic, Tensor, TensorType, Variable
from gradir.ir.errors import FileError
from gradir.ir.evaluate import evaluate_tensors
from gradir.onnx import editing
from gradir.onnx.importer.functions import opsets_of
from gradir.onnx.loading import ModelFile
from gradir.ops.convolution import Conv
from gradir.ops.pooling import Pool
from gradir.ops.window import Window

_DILATIONS_SINCE = {"Conv": 1, "FusedConv": 1, "QLinearConv": 1, "MaxPool": 10, "AveragePool": 19}
_SHAPE_OPERANDS = {"Reshape": 1, "Expand": 1, "Resize": 3}


def fitted_to(file: ModelFile, graph: Graph) -> tuple[ModelFile, Reference]:
    """`file`, with the batch size, head and strides of `graph`, and what it then imports as."""
    before = Reference.of(file).like(graph)
    if _has_freed_batch(before.graph, graph):
        file = FreedFile(file).file
        before = Reference.of(file).like(graph)
    model = editing.copy_of(file.model)
    editing.declare_changes(model.graph.input, before.types, _types(graph.inputs))
    _patch_weights(model, before, graph)
    for node in model.graph.node:
        _patch_window(node, opsets_of(model).get("", 0), before, graph)
        _patch_shape(node, model, before, graph)
    if model == file.model:
        return file, before
    editing.prune(model.graph, editing.values_in_use(file.model.graph))
    try:
        after = Reference.of(file.with_model(model)).like(graph)
    except FileError:  # the changes need new nodes as well, which are written in any case
        return file, before
    graph_proto = model.graph
    for infos in (graph_proto.input, graph_proto.value_info, graph_proto.output):
        editing.declare_changes(infos, before.types, after.types)
    return file.with_model(model), after


def _has_freed_batch(original: Graph, graph: Graph) -> bool:
    if batch_to_free(original) is None:
        return False
    shared = original.inputs.keys() & graph.inputs.keys()
    is_named = any(isinstance(dim, Symbolic) for x in shared for dim in graph.inputs[x].shape[:1])
    return is_named and batch_to_free(graph) is None


def _types(tensors: Mapping[str, Tensor]) -> dict[str, TensorType]:
    return {name: tensor.type for name, tensor in tensors.items()}


def _patch_weights(model: ModelProto, before: Reference, graph: Graph) -> None:
    """Those of a new head, so that import finds its shapes."""
    initializers = [tensor.name for tensor in model.graph.initializer]
    for name in dict.fromkeys([*initializers, *graph.variables]):
        old, new = before.tensors.get(name), graph.named_tensors.get(name)
        if old is None or new is None or old.type == new.type:
            continue
        is_resized = (old.dtype, old.ndim) == (new.dtype, new.ndim)
        if is_resized and isinstance(rearrangements(new)[0].op, Variable):
            for alias in model.graph.node:  # it would change along with what it is a copy of
                if alias.op_type == "Identity" and alias.input[0] == name:
                    _detach_copy(alias, before)
            (value,) = evaluate_tensors([new], {})
            editing.store(model.graph, numpy_helper.from_array(value, name))


def _detach_copy(alias: NodeProto, before: Reference) -> None:
    copy = before.tensors.get(name := alias.output[0])
    if copy is not None and isinstance(copy.op, Variable | Constant):
        alias.CopyFrom(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(copy.op.value))
        )


def _patch_window(node: NodeProto, opset: int, before: Reference, graph: Graph) -> None:
    if node.op_type not in _DILATIONS_SINCE:
        return
    name = node.output[0]
    old, new = _window(before.tensors.get(name)), _window(graph.named_tensors.get(name))
    if old is None or new is None or old == new:
        return
    is_pool = node.op_type.endswith("Pool")
    axes = zip(new.pads, new.kernel, strict=True)
    # onnxruntime's pools take less padding than their kernel's size, however dilated that is.
    fits = all(isinstance(n, int) and n >= 0 and (n < k or not is_pool) for p, k in axes for n in p)
    has_dilations = opset >= _DILATIONS_SINCE[node.op_type]
    if fits and (has_dilations or not new.is_dilated):
        editing.set_attributes(
            node,
            kernel_shape=new.kernel,
            strides=new.strides,
            dilations=new.dilations if has_dilations else None,
            pads=[pair[side] for side in (0, 1) for pair in new.pads],
            auto_pad=None,
            ceil_mode=None,
        )


def _window(result: Tensor | None) -> Window | None:
    """That of the convolution or pool in the node that gives `result`, before any bias."""
    tensor, name = result, None if result is None else result.name
    while tensor is not None and tensor.name in (None, name):
        if isinstance(tensor.op, Conv | Pool):
            return tensor.op.window
        tensor = next(iter(tensor.inputs), None)
    return None


def _patch_shape(node: NodeProto, model: ModelProto, before: Reference, graph: Graph) -> None:
    slot = _SHAPE_OPERANDS.get(node.op_type, len(node.input))
    if slot >= len(node.input) or node.domain:
        return
    sizes, old = before.tensors.get(node.input[slot]), before.tensors.get(node.output[0])
    new = graph.named_tensors.get(node.output[0])
    if sizes is None or old is None or new is None or not isinstance(sizes.op, Constant):
        return
    stated = sizes.op.value.tolist()
    if len(stated) == old.ndim == new.ndim:
        axes = zip(stated, old.shape, new.shape, strict=True)
        wanted = [now if n == was and isinstance(now, int) else n for n, was, now in axes]
        if wanted != stated:
            node.input[slot] = free_name(f"{node.output[0]}_shape", editing.all_names(model.graph))
            tensor = numpy_helper.from_array(np.array(wanted, np.int64), node.input[slot])
            model.graph.initializer.append(tensor)
