"""Adds gradir's nodes to a foreign model, spelled for that model's opset."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, checker, helper, numpy_helper

from gradir.ir import CPU, INT64, GraphError, Node, Tensor, upstream
from gradir.ir.errors import first_line
from gradir.onnx import conventions
from gradir.onnx.editing import all_names, attribute, graphs_in, set_attributes
from gradir.onnx.importer.functions import opsets_of
from gradir.onnx.serializing import Stubs
from gradir.onnx.writer import GraphWriter, Names, value_info

_REDUCTIONS = ("Max", "Mean", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
# For each op, the opset from which these attributes are its further inputs.
_FORMER_ATTRIBUTES = {
    **{f"Reduce{kind}": (18, ["axes"]) for kind in _REDUCTIONS},
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ["axes"])),
    "Split": (13, ["split"]),
    "Pad": (11, ["pads"]),
    "Slice": (10, ["starts", "ends", "axes", "steps"]),
}


class _OlderWriter(GraphWriter):
    """Before opset 15 Shape has no bounds, so the sizes are gathered from the whole shape."""

    def node(self, op_type: str, /, *inputs: str, **attributes: Any) -> str:
        if op_type != "Shape" or not attributes:
            return super().node(op_type, *inputs, **attributes)
        axes = self.constant(range(attributes["start"], attributes["end"]), INT64)
        return super().node("Gather", super().node("Shape", *inputs), axes)


class Appender:
    """Lowers tensors into the main graph of `model`. `finish` puts the nodes there, at its end."""

    def __init__(self, model: ModelProto, stubs: Stubs | None = None) -> None:
        self._model, self._opset = model, opsets_of(model).get("", conventions.OPSET)
        self._names = Names(all_names(model.graph), stubs)
        writer = _OlderWriter if self._opset < 15 else GraphWriter
        self._writer = writer(GraphProto(name="added"), self._names, CPU, {})
        self._operands: dict[str, Tensor] = {}

    def fresh_name(self) -> str:
        return self._names.fresh()

    def define(self, tensor: Tensor, value: str) -> None:
        """Say that a value of the model holds `tensor`."""
        self._writer.define(tensor, value)
        self._operands.setdefault(value, tensor)

    def write(self, nodes: Iterable[Node]) -> None:
        self._writer.write(nodes, {})

    def value(self, tensor: Tensor) -> str:
        """The name of the value that holds `tensor`, which is written now if it has none."""
        self.write(upstream([tensor], stop=self._writer.values))
        return self._writer.values[tensor]

    def finish(self) -> None:
        added, graph = self._writer.proto, self._model.graph
        if added.node and self._opset != conventions.OPSET:
            self._respell(added)
        taken = {node.name for node in graph.node}
        for node, source in zip(added.node, self._writer.sources, strict=True):
            name = f"{source.origin.scope}/{node.op_type}{node.output[0]}"
            node.name = "" if name in taken else name
        read = {name for each in graphs_in(added) for node in each.node for name in node.input}
        read.update(self._writer.values.values())
        graph.node.extend(added.node)
        graph.initializer.extend(tensor for tensor in added.initializer if tensor.name in read)
        opsets = {"": self._opset, **self._names.opsets}
        for domain in opsets.keys() - opsets_of(self._model).keys():
            self._model.opset_import.add(domain=domain, version=opsets[domain])

    def _respell(self, added: GraphProto) -> None:
        """Few ops differ between opsets in more than their types, and ONNX checks the result."""
        small = (x for g in graphs_in(added) for x in g.initializer if not x.external_data)
        constants = {tensor.name: tensor for tensor in small}
        context = checker.C.CheckerContext()
        context.ir_version = onnx.IR_VERSION
        context.opset_imports = {"": self._opset}
        try:
            for node in (
                node for each in graphs_in(added) for node in each.node if not node.domain
            ):
                self._respell_node(node, constants)
                if not any(entry.HasField("g") for entry in node.attribute):
                    checker.check_node(node, context)
            onnx.shape_inference.infer_shapes(self._alone(added), check_type=True)
        except (checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise self._refusal(first_line(error)) from None

    def _respell_node(self, node: NodeProto, constants: dict[str, onnx.TensorProto]) -> None:
        since, names = _FORMER_ATTRIBUTES.get(node.op_type, (0, []))
        if self._opset < since:
            if len(node.input) > len(names) + 1 or not constants.keys() >= set(node.input[1:]):
                raise self._refusal(f"{node.op_type} takes only constant {names[0]} there")
            lists = (numpy_helper.to_array(constants[x]).tolist() for x in node.input[1:])
            values = dict(zip(names, lists, strict=False))
            if set(values.get("steps", ())) <= {1}:
                values.pop("steps", None)
            set_attributes(node, **values)
            del node.input[1:]
        if node.op_type == "Reshape" and self._opset < 14:
            set_attributes(node, allowzero=None)
        elif node.op_type == "Gemm" and self._opset < 11 and len(node.input) < 3:
            dtype = self._writer.type_of(node.input[0]).dtype
            node.input.append(self._writer.constant(np.zeros(1, dtype)))
        elif node.op_type.endswith("Softmax") and self._opset < 13:
            last = self._writer.type_of(node.input[0]).ndim - 1
            if attribute(node, "axis", -1) not in (-1, last):
                raise self._refusal(f"{node.op_type} takes only the last axis there")
            set_attributes(node, axis=last)

    def _alone(self, added: GraphProto) -> ModelProto:
        """A model of the added nodes, whose inputs are the values that they read."""
        opsets = {"": self._opset, **self._names.opsets}
        model = helper.make_model(
            added, opset_imports=[helper.make_opsetid(*x) for x in opsets.items()]
        )
        model.graph.input.extend(value_info(name, x.type) for name, x in self._operands.items())
        return model

    def _refusal(self, cause: str) -> GraphError:
        return GraphError(
            f"the added nodes cannot be written at the file's opset, {self._opset}: {cause}",
            hint=f"gr.save writes any graph, at opset {conventions.OPSET}",
        )
