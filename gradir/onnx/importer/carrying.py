"""Wraps a node that has no translation in an opaque op."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, inliner, numpy_helper

from gradir import ops
from gradir.ir import Dim, Symbolic, Tensor, TensorType
from gradir.ir.errors import FileError, first_line
from gradir.onnx import conventions
from gradir.onnx.importer import undeclared
from gradir.onnx.importer.functions import opsets_of
from gradir.onnx.importer.structure import all_nodes, reads
from gradir.onnx.opaque import Opaque, subgraphs
from gradir.onnx.reading import element_type, read_array, tensors_in
from gradir.onnx.writer import value_info

if TYPE_CHECKING:
    from gradir.onnx.importer.walker import Frame

_READ_ONLY_A_SHAPE = ("RandomNormalLike", "RandomUniformLike")
_REFUSALS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_CONVERSION_FAILURES = (*_REFUSALS, onnx.version_converter.ConvertError, RuntimeError)


def carry(node: NodeProto, frame: Frame, reason: str) -> dict[str, Tensor]:
    """The outputs of `node`, by name. `reason` says why it has no translation."""
    operands = {name: x for name in reads(node) if isinstance(x := frame.lookup(name), Tensor)}
    try:
        if len(operands) < len(reads(node)):
            raise FileError("it reads a sequence")
        model = _at_our_opset(_fragment(node, operands, frame))
        undeclared.declare_results(model, frame.source.declared_types)
        types = _result_types(model, operands, frame)
    except FileError as error:
        cause = f"{reason}, and it cannot be carried along unchanged, since {error.cause}"
        raise FileError(cause, hint=error.hint) from None
    for domain in {part.domain for part in all_nodes(model.graph.node)} - {""}:
        warnings.warn(
            f"{node.op_type} is kept as it is, without a gradient; "
            f"saved files need a runtime that knows the domain {domain}",
            stacklevel=2,
        )
    tensors = [operands[value.name] for value in model.graph.input]
    dtypes = tuple(x.dtype for x in tensors)
    op = Opaque(node.op_type, reason, dtypes, types, model.SerializeToString())
    results = op.apply(*tensors)
    if node.op_type in _READ_ONLY_A_SHAPE:
        results = tuple(map(ops.stop_gradient, results))
    return dict(zip(filter(None, node.output), results, strict=True))


def _fragment(node: NodeProto, operands: Mapping[str, Tensor], frame: Frame) -> ModelProto:
    """A model of the node alone. Small constants go into it, since they may decide the shapes."""
    model = ModelProto(ir_version=conventions.IR_VERSION)
    # Two calls of one function must not be merged: each may draw its own random numbers.
    model.model_version = next(frame.source.fragment_numbers)
    graph = model.graph
    graph.name = node.op_type
    graph.node.append(node)
    del graph.node[0].metadata_props[:]
    graph.output.extend(ValueInfoProto(name=name) for name in node.output if name)
    for tensor in tensors_in(graph):
        if tensor.data_location == tensor.EXTERNAL:
            array = read_array(tensor, frame.source.folder)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for name, x in operands.items():
        value = frame.source.tracker.value(x)
        if value is not None and value.dtype != object and value.size <= 64:
            graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            graph.input.append(value_info(name, x.type))
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in frame.opsets.items())
    if frame.source.functions and any(subgraphs(node)):
        model.functions.extend(frame.source.functions.values())
        model = inliner.inline_local_functions(model)
    for part in all_nodes(model.graph.node):
        part.domain = "" if part.domain == "ai.onnx" else part.domain
    domains = {part.domain for part in all_nodes(model.graph.node)} | {""}
    if unknown := domains - frame.opsets.keys():
        raise FileError(f"the model gives no version for the domain {unknown.pop()!r}")
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(d, frame.opsets[d]) for d in sorted(domains))
    return model


def _at_our_opset(model: ModelProto) -> ModelProto:
    """Ops that are newer than our opset have gained only types and attributes, or do not pass."""
    standard = [node for node in all_nodes(model.graph.node) if not node.domain]
    try:
        if standard and opsets_of(model)[""] < conventions.OPSET:
            has_old_resize = opsets_of(model)[""] < 11
            model = onnx.version_converter.convert_version(model, conventions.OPSET)
            if has_old_resize:
                _restore_old_resizes(model.graph)
        next(entry for entry in model.opset_import if not entry.domain).version = conventions.OPSET
        for node in all_nodes(model.graph.node):
            if not node.domain and not onnx.defs.has(node.op_type, conventions.OPSET):
                raise FileError(f"opset {conventions.OPSET} lacks {node.op_type}")
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except _CONVERSION_FAILURES as error:
        cause = first_line(error).rpartition("failed: ")[2]
        raise FileError(f"it is not valid at opset {conventions.OPSET}: {cause}") from None


def _restore_old_resizes(graph: GraphProto) -> None:
    """ONNX's converter leaves a Resize from before opset 11 with the new defaults, which differ.

    Its cells were asymmetric. The nearest was the next if the axis shrinks, and else the previous.
    """
    nodes = []
    for node in graph.node:
        for body in subgraphs(node):
            _restore_old_resizes(body)
        if node.op_type != "Resize" or node.domain:
            nodes.append(node)
            continue
        x, scales, (y,) = node.input[0], node.input[2], node.output
        mode = next((entry.s for entry in node.attribute if entry.name == "mode"), b"nearest")
        resize = partial(helper.make_node, "Resize", coordinate_transformation_mode="asymmetric")
        if mode != b"nearest":
            nodes.append(resize([x, "", scales], [y], mode=mode))
            continue
        one, down, up, small = (f"{y}/{part}" for part in ("one", "down", "up", "small"))
        nodes += [
            helper.make_node("Constant", [], [one], value_float=1.0),
            helper.make_node("Min", [scales, one], [down]),
            helper.make_node("Max", [scales, one], [up]),
            resize([x, "", down], [small], nearest_mode="ceil"),
            resize([small, "", up], [y], nearest_mode="floor"),
        ]
    restored = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(restored.node)


def _result_types(
    model: ModelProto, operands: Mapping[str, Tensor], frame: Frame
) -> tuple[TensorType, ...]:
    """From ONNX's inference, or else from what the file declares."""
    known = {
        str(dim): dim for x in operands.values() for dim in x.shape if isinstance(dim, Symbolic)
    }
    types = []
    for inferred in model.graph.output:
        declared = frame.source.declared_types.get(inferred.name, inferred.type)
        candidates = [inferred.type.tensor_type, declared.tensor_type]
        ranked = [kind for kind in candidates if kind.HasField("shape")]
        if not ranked:
            raise FileError(
                f"its result {inferred.name!r} is not a tensor of known rank",
                hint="if it is a tensor, declare its type in the graph's value_info",
            )
        shape: list[Dim] = []
        for dim in ranked[0].shape.dim:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            else:
                shape.append(known.get(dim.dim_param) or frame.source.new_size(model.graph.name))
        types.append(TensorType(element_type(ranked[0].elem_type, "its result"), tuple(shape)))
        inferred.CopyFrom(value_info(inferred.name, types[-1]))
    try:
        onnx.checker.check_model(model)
    except _REFUSALS as error:
        cause = first_line(error)
        raise FileError(f"it is not valid at opset {conventions.OPSET}: {cause}") from None
    return tuple(types)
