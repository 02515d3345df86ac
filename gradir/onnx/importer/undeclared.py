"""Types for the results of another domain's op, where the file declares none."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

Inferred: TypeAlias = tuple[str, Sequence[int | str | None]]
"""A type as ONNX spells it, and a shape, which is empty if it is unknown."""
Inference: TypeAlias = Callable[[bytes], Sequence[Inferred] | None]

_inferences: list[Inference] = []


def infer_with(inference: Inference) -> None:
    """Let a runtime, which this layer cannot import, tell the types of a model's outputs."""
    _inferences.append(inference)


def declare_results(fragment: ModelProto, declared: Mapping[str, TypeProto]) -> None:
    """Give each result of the model's one node a rank: the runtime's, or its first operand's."""
    graph = fragment.graph
    unranked = [
        (index, y)
        for index, y in enumerate(graph.output)
        if not any(t.tensor_type.HasField("shape") for t in (y.type, declared.get(y.name, y.type)))
    ]
    if not unranked or not graph.node[0].domain:
        return
    model = fragment.SerializeToString()
    inferred = next(filter(None, (inference(model) for inference in _inferences)), None)
    for index, y in unranked:
        spelling, shape = inferred[index] if inferred else ("", [])
        if spelling and not spelling.startswith("tensor("):
            continue
        code = declared.get(y.name, y.type).tensor_type.elem_type
        code = TensorProto.DataType.Value(spelling[7:-1].upper()) if spelling else code
        if shape:
            y.type.CopyFrom(helper.make_tensor_type_proto(code, shape))
        elif graph.input:
            _assume_like_operand(graph, y, code)


def _assume_like_operand(graph: GraphProto, y: ValueInfoProto, code: int) -> None:
    """A Reshape to that rank follows the node, so that a wrong guess makes a run fail."""
    node, like = graph.node[0], graph.input[0].type.tensor_type
    rank, raw = len(like.shape.dim), f"{y.name}/undeclared"
    warnings.warn(
        f"the file gives no type for {y.name!r}, a result of {node.op_type}, so it is taken to "
        f"have the rank {rank} of the first operand; if it has not, declare it in value_info",
        stacklevel=2,
    )
    y.type.CopyFrom(helper.make_tensor_type_proto(code or like.elem_type, [None] * rank))
    node.output[list(node.output).index(y.name)] = raw
    graph.initializer.append(numpy_helper.from_array(np.arange(rank), f"{raw}/axes"))
    graph.node.extend([
        helper.make_node("Shape", [raw], [f"{raw}/shape"]),
        helper.make_node("Gather", [f"{raw}/shape", f"{raw}/axes"], [f"{raw}/sizes"]),
        helper.make_node("Reshape", [raw, f"{raw}/sizes"], [y.name], allowzero=1),
    ])  # fmt: skip
