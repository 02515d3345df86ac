"""What an ONNX file does not say of its nodes: types, costs and kinds of layer.

Each method gives fields of a vertex.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from gradir.ir import Constant, Node, Tensor, Variable, upstream
from gradir.ir.dims import substitute
from gradir.passes.flops import count_flops
from gradir.tools.commands.sizes import OTHER_SIZE
from gradir.tools.viewer.layers import describe_layer, kind_of
from gradir.tools.viewer.scene import Kind, checksum_of_op, count


class Facts(Protocol):
    given: Mapping[str, int]
    """The named sizes that the user has fixed."""
    sizes: Mapping[str, int] | None
    """All named sizes, as costs are counted."""
    has_types: bool

    def of_node(self, node: NodeProto) -> dict[str, Any]: ...

    def of_leaf(self, name: str) -> dict[str, Any]: ...


class ImportedFacts:
    """From the tensors that the file's values were imported as. Ask for the nodes in order."""

    has_types = True

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        given: Mapping[str, int],
        sizes: Mapping[str, int] | None,
        summaries: Mapping[str, dict[str, Any]] | None = None,
    ) -> None:
        self.given, self.sizes = given, sizes
        self._tensors, self._summaries = tensors, summaries
        self._claimed: set[Tensor] = set()

    def of_node(self, node: NodeProto) -> dict[str, Any]:
        known = [self._tensors[name] for name in node.output if name in self._tensors]
        operands = [self._tensors[name] for name in node.input if name in self._tensors]
        self._claimed.update(operands)
        made = [each for each in upstream(known, stop=self._claimed) if each.inputs]
        self._claimed.update(y for each in made for y in each.outputs)
        fields = self._of_values(node.output) if known else {}
        return fields | self._of_work(made) if made else fields

    def of_leaf(self, name: str) -> dict[str, Any]:
        if name not in self._tensors:
            return {}
        tensor = self._tensors[name]
        fields = self._of_values([name]) | {"site": tensor.origin.site}
        if kind_of(tensor.op) is not Kind.OP:
            fields["kind"] = kind_of(tensor.op)
        if isinstance(tensor.op, Variable | Constant):
            fields["checksum"] = checksum_of_op(tensor.op)
        return fields

    def _of_work(self, nodes: Sequence[Node]) -> dict[str, Any]:
        summary = next(filter(None, map(describe_layer, nodes)), "")
        flops = count(count_flops(nodes), self.sizes)
        return {"site": nodes[-1].origin.site, "summary": summary, "layer": summary, "flops": flops}

    def _of_values(self, names: Sequence[str]) -> dict[str, Any]:
        results = [self._tensors.get(name) for name in names]
        known = [y for y in results if y is not None]
        fields: dict[str, Any] = {
            "types": tuple("" if y is None else self._type_text(y) for y in results),
            "size": sum(count(y.size, self.sizes) for y in known),
            "bytes": sum(count(y.size, self.sizes) * y.dtype.itemsize for y in known),
        }
        if self._summaries is not None:
            fields["measured"] = {"values": [self._summaries.get(name, {}) for name in names]}
        return fields

    def _type_text(self, tensor: Tensor) -> str:
        return str(tensor.type.with_shape([substitute(dim, self.given) for dim in tensor.shape]))


class InferredFacts:
    """From ONNX's shape inference. Only convolutions and matrix products have FLOPs."""

    has_types = False

    def __init__(self, model: ModelProto, given: Mapping[str, int]) -> None:
        self.given = given
        self.sizes: Mapping[str, int] | None = assumed_sizes(model) | dict(given)
        graph = infer_shapes(model, self.sizes or {}).graph
        self._types = {each.name: (each.data_type, list(each.dims)) for each in graph.initializer}
        for value in [*graph.input, *graph.value_info, *graph.output]:
            tensor = value.type.tensor_type
            if tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim):
                self._types[value.name] = tensor.elem_type, [d.dim_value for d in tensor.shape.dim]

    def of_node(self, node: NodeProto) -> dict[str, Any]:
        fields = {"bytes": sum(map(self._bytes, node.output))}
        with suppress(LookupError, ValueError):  # a shape is unknown, or the node is damaged
            fields["flops"] = self._flops(node)
        return fields

    def of_leaf(self, name: str) -> dict[str, Any]:
        return {"bytes": self._bytes(name)}

    def _bytes(self, name: str) -> int:
        element, shape = self._types.get(name, (TensorProto.UNDEFINED, []))
        if element not in helper.get_all_tensor_dtypes():
            return 0
        return math.prod(shape) * int(helper.tensor_dtype_to_np_dtype(element).itemsize)

    def _flops(self, node: NodeProto) -> int:
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return 0
        x, w, y = (self._types[name][1] for name in [*node.input[:2], node.output[0]])
        if node.op_type.startswith("Conv"):
            return 2 * math.prod(y if node.op_type == "Conv" else x) * math.prod(w[1:])
        is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
        return 2 * math.prod(y) * x[0 if is_transposed else -1]


def assumed_sizes(model: ModelProto) -> dict[str, int]:
    """The inputs' named sizes, as `gradir inspect` assumes them for a graph."""
    shapes = [x.type.tensor_type.shape.dim for x in model.graph.input]
    sizes = {dim.dim_param: OTHER_SIZE for shape in shapes for dim in shape if dim.dim_param}
    return sizes | {shape[0].dim_param: 1 for shape in shapes if shape and shape[0].dim_param}


def infer_shapes(model: ModelProto, sizes: Mapping[str, int]) -> ModelProto:
    """`model` with these values for its named sizes, and with the types that follow."""
    if sizes:
        model = copy.deepcopy(model)
        for value in [*model.graph.input, *model.graph.value_info, *model.graph.output]:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param in sizes:
                    dim.dim_value = sizes[dim.dim_param]
    with suppress(Exception):  # shapes are a help, and onnx raises many things for a broken file
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return model
