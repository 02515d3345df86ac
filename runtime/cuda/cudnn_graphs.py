"""Describes convolutions and attention as graphs of cuDNN's frontend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from gradir.extras import require_extra
from gradir.ir import Node, Op, TensorType
from gradir.ops.convolution import Conv, ConvFilterGradient, ConvInputGradient
from gradir.passes.cuda.ops import CudnnAttention, CudnnAttentionGradient, CudnnConvolution
from gradir.runtime.compiler import ToolchainError

_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}
_CONVOLUTIONS = {
    Conv: "conv_fprop",
    ConvInputGradient: "conv_dgrad",
    ConvFilterGradient: "conv_wgrad",
}
_HEADS_FIRST = (0, 2, 1, 3)
_AS_STORED = (0, 1, 2, 3)
_LEAST_VERSION = 91501
"""Before it, attention's gradient uploads lengths from host memory that is freed before replay."""


@cache
def frontend() -> Any:
    cudnn = require_extra("cudnn", "cuda", "running convolutions and attention on CUDA")
    if cudnn.backend_version() < _LEAST_VERSION:
        hint = "run pip install --upgrade nvidia-cudnn-cu13"
        raise ToolchainError("cuDNN is older than 9.15.1", hint=hint)
    return cudnn


@dataclass(frozen=True)
class Problem:
    """An op that cuDNN runs, with the types of its operands and results."""

    op: Op
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]

    @classmethod
    def of(cls, node: Node) -> Problem:
        return cls(node.op, tuple(x.type for x in node.inputs), tuple(y.type for y in node.outputs))

    @property
    def types(self) -> tuple[TensorType, ...]:
        return self.operands + self.results

    def __str__(self) -> str:
        op = self.op.convolution if isinstance(self.op, CudnnConvolution) else self.op
        return f"{op.kind} of {' and '.join(map(str, self.operands))}"


def build_graph(problem: Problem, handle: int) -> Any:
    """The problem's graph. Its tensors have the ids 1, 2, ... in the order of `problem.types`."""
    cudnn = frontend()
    graph = cudnn.pygraph(
        handle=handle,
        io_data_type=_data_type(problem.operands[0]),
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
    )
    orders = _axis_orders(problem)
    layouts = [_layout(type, order) for type, order in zip(problem.types, orders, strict=True)]
    operands = [
        graph.tensor(*layouts[index], _data_type(type), uid=index + 1)
        for index, type in enumerate(problem.operands)
    ]
    for index, result in enumerate(_add_operation(graph, problem.op, operands), len(operands)):
        sizes, strides = layouts[index]
        result.set_output(True).set_dim(sizes).set_stride(strides).set_uid(index + 1)
        result.set_data_type(_data_type(problem.types[index]))
    graph.validate()
    return graph


def _add_operation(graph: Any, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    match op:
        case CudnnConvolution(convolution):
            window = convolution.window
            result = getattr(graph, _CONVOLUTIONS[type(convolution)])(
                *operands,
                pre_padding=[before for before, _ in window.pads],
                post_padding=[after for _, after in window.pads],
                stride=window.strides,
                dilation=window.dilations,
            )
            return [result]
        case CudnnAttention():
            q, k, v, *bias = operands
            return list(graph.sdpa(q, k, v, generate_stats=True, **_scoring(op, bias)))
        case CudnnAttentionGradient():
            dy, q, k, v, y, log_sums, *bias = operands
            options = _scoring(op, bias) | {"use_deterministic_algorithm": True}
            return list(graph.sdpa_backward(q, k, v, y, dy, log_sums, **options))
    raise TypeError(f"cuDNN does not run {op.kind}")


def _scoring(op: CudnnAttention | CudnnAttentionGradient, bias: Sequence[Any]) -> dict[str, Any]:
    return {"attn_scale": op.scale, "use_causal_mask": op.causal, "bias": bias[0] if bias else None}


def _axis_orders(problem: Problem) -> list[Sequence[int]]:
    """For each tensor, which of its axes are cuDNN's first, second, and so on."""
    if isinstance(problem.op, CudnnConvolution):
        last = problem.operands[0].ndim - 1
        return [(0, last, *range(1, last))] * 3
    operands, results = len(problem.operands), len(problem.results)
    if isinstance(problem.op, CudnnAttention):
        return [*[_HEADS_FIRST] * 3, *[_AS_STORED] * (operands - 3), _HEADS_FIRST, _AS_STORED]
    return [*[_HEADS_FIRST] * 5, *[_AS_STORED] * (operands - 5), *[_HEADS_FIRST] * results]


def _layout(type: TensorType, order: Sequence[int]) -> tuple[list[int], list[int]]:
    """Sizes and strides."""
    shape = [int(size) for size in type.shape]
    return [shape[axis] for axis in order], [math.prod(shape[axis + 1 :]) for axis in order]


def _data_type(type: TensorType) -> Any:
    return getattr(frontend().data_type, _DATA_TYPES[type.dtype.name])
