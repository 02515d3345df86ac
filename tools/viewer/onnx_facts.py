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
from gradir.onnx.importer.origins import Origins
from gradir.onnx.importer.weights.stored import Bodies, Place, into
from gradir.passes.flops import count_flops
from gradir.tools.commands.sizes import OTHER_SIZE
from gradir.tools.viewer.layers import describe_layer, kind_of, written_layer
from gradir.tools.viewer.scene import Kind, checksum_of_op, count


class Facts(Protocol):
    given: Mapping[str, int]
    """The named sizes that the user has fixed."""
    sizes: Mapping[str, int] | None
    """All named sizes, as costs are counted."""
    has_types: bool

    def of_node(self, node: NodeProto) -> dict[str, Any]: ...

    def of_leaf(self, name: str) -> dict[str, Any]: ...

    def of_body(self, holder: NodeProto, attribute: str) -> Facts | None: ...


class ImportedFacts:
    """From the tensors that the file's values were imported as. Ask for the nodes in order."""

    has_types = True

    def __init__(
        self,
        tensors: Mapping[Place, Tensor],
        given: Mapping[str, int],
        sizes: Mapping[str, int] | None,
        summaries: Mapping[str, dict[str, Any]] | None = None,
        bodies: Bodies = (),
    ) -> None:
        self.given, self.sizes = given, sizes
        self._tensors, self._summaries, self._bodies = tensors, summaries, bodies
        self._claimed: set[Tensor] = set()

    def of_node(self, node: NodeProto) -> dict[str, Any]:
        if not self._known(node.output):
            return {}
        # A node may be imported together with an earlier one, which has been counted.
        call = Origins().of(node).call
        made = [each for each in self._claim(node) if each.origin.call == call]
        return self._of_values(node.output) | (self._of_work(made, call) if made else {})

    def of_leaf(self, name: str) -> dict[str, Any]:
        if (tensor := self._find(name)) is None:
            return {}
        fields = self._of_values([name]) | {"site": tensor.origin.site}
        if kind_of(tensor.op) is not Kind.OP:
            fields["kind"] = kind_of(tensor.op)
        if isinstance(tensor.op, Variable | Constant):
            fields["checksum"] = checksum_of_op(tensor.op)
        return fields

    def of_body(self, holder: NodeProto, attribute: str) -> Facts:
        bodies = into(self._bodies, holder, attribute)
        return _BodyFacts(self._tensors, self.given, self.sizes, None, bodies)

    def _find(self, name: str) -> Tensor | None:
        """A subgraph also sees the values of the graphs around it."""
        depths = reversed(range(len(self._bodies) + 1))
        places = (Place(name, self._bodies[:depth]) for depth in depths)
        return next((self._tensors[place] for place in places if place in self._tensors), None)

    def _known(self, names: Sequence[str]) -> list[Tensor]:
        return [tensor for tensor in map(self._find, names) if tensor is not None]

    def _claim(self, node: NodeProto) -> list[Node]:
        """The nodes between its operands and its results that no earlier one has taken."""
        self._claimed.update(self._known(node.input))
        made = [n for n in upstream(self._known(node.output), stop=self._claimed) if n.inputs]
        self._claimed.update(y for each in made for y in each.outputs)
        return made

    def _of_work(self, nodes: Sequence[Node], call: str) -> dict[str, Any]:
        flops = count(count_flops(nodes), self.sizes)
        return {"site": nodes[-1].origin.site, "flops": flops, **_as_layer(nodes, call)}

    def _of_values(self, names: Sequence[str]) -> dict[str, Any]:
        results = [self._find(name) for name in names]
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


class _BodyFacts(ImportedFacts):
    """Only layers and weights. Types may vary from step to step, and costs are the holder's."""

    def of_node(self, node: NodeProto) -> dict[str, Any]:
        return _as_layer(self._claim(node), node.op_type)


def _as_layer(nodes: Sequence[Node], call: str) -> dict[str, Any]:
    for node in nodes:
        if summary := describe_layer(node, call):
            return {"summary": summary, "layer": written_layer(node.origin, summary)}
    return {}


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

    def of_body(self, holder: NodeProto, attribute: str) -> None:
        return None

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
