"""The random ops. Their numbers come from the graph's seed and counter, as dropout's masks do."""

from __future__ import annotations

import math

from gradir import ops
from gradir.ir import FLOAT32, DType, Tensor, TensorType
from gradir.ir.types import require_kind
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import imports
from gradir.onnx.reading import element_type
from gradir.ops.random import uniform
from gradir.ops.statistics import wide_type, widened


@imports("RandomUniform", "RandomUniformLike")
def _random_uniform(node: OnnxNode, like: Tensor | None = None) -> Tensor:
    type = _noise_type(node, like)
    scaled: Tensor = widened(_draw(node, type)) * (node["high"] - node["low"]) + node["low"]
    return scaled.astype(type.dtype)


@imports("RandomNormal", "RandomNormalLike")
def _random_normal(node: OnnxNode, like: Tensor | None = None) -> Tensor:
    """By the Box-Muller transform."""
    type = _noise_type(node, like)
    first, second = (_draw(node, wide_type(type)) for _ in range(2))
    standard = ops.sqrt(-2 * ops.log(first)) * ops.cos(math.tau * second)
    scaled: Tensor = standard * node["scale"] + node["mean"]
    return scaled.astype(type.dtype)


@imports("Bernoulli")
def _bernoulli(node: OnnxNode, probabilities: Tensor) -> Tensor:
    hits = _draw(node, wide_type(probabilities.type)) < widened(probabilities)
    return hits.astype(_dtype(node, probabilities.dtype))


@imports("Multinomial")
def _multinomial(node: OnnxNode, logits: Tensor) -> Tensor:
    """The largest logit, once each has had Gumbel noise added."""
    batch, classes = logits.shape
    shifted = widened(logits) - widened(ops.max(logits, 1, keepdims=True))
    fractions = _draw(node, shifted.type.with_shape([batch, node["sample_size"], classes]))
    gumbel = -ops.log(-ops.log(fractions))
    samples = ops.argmax(shifted.reshape(batch, 1, classes) + gumbel, 2)
    return samples.astype(element_type(node["dtype"], "its result"))


def _noise_type(node: OnnxNode, like: Tensor | None) -> TensorType:
    shape = tuple(node["shape"]) if like is None else like.shape
    type = TensorType(_dtype(node, FLOAT32 if like is None else like.dtype), shape)
    require_kind("draw", type, "f")
    return type


def _dtype(node: OnnxNode, default: DType) -> DType:
    return default if (code := node.get("dtype")) is None else element_type(code, "its result")


def _draw(node: OnnxNode, type: TensorType) -> Tensor:
    number = next(node.frame.source.draw_numbers)
    return uniform(type, f"{number}|{node.proto.output[0]}|{node.get('seed')}")
