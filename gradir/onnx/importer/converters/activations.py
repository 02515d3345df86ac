"""Activations with a faster or steadier form than the standard's function body, and dropout."""

from __future__ import annotations

from gradir import ops
from gradir.ir import BOOL, Tensor
from gradir.onnx.importer.matching import stretch_like
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import imports
from gradir.ops import nonlinear
from gradir.ops.activation import Step
from gradir.ops.random import keep_mask
from gradir.ops.transcendental import Exp


@imports("LeakyRelu")
def _leaky_relu(node: OnnxNode, x: Tensor) -> Tensor:
    return nonlinear.leaky_relu(x, node["alpha"])


@imports("PRelu")
def _prelu(node: OnnxNode, x: Tensor, slope: Tensor) -> Tensor:
    return ops.where(x > 0, x, x * stretch_like(slope, x.shape))


@imports("Elu")
def _elu(node: OnnxNode, x: Tensor) -> Tensor:
    return nonlinear.elu(x, node["alpha"])


@imports("Selu")
def _selu(node: OnnxNode, x: Tensor) -> Tensor:
    return nonlinear.elu(x, node["alpha"]) * float(node["gamma"])


@imports("Softplus")
def _softplus(node: OnnxNode, x: Tensor) -> Tensor:
    return nonlinear.softplus(x)


@imports("Gelu")
def _gelu(node: OnnxNode, x: Tensor) -> Tensor:
    return nonlinear.gelu(x, node["approximate"] == "tanh")


@imports("HardSigmoid")
def _hard_sigmoid(node: OnnxNode, x: Tensor) -> Tensor:
    if (node["alpha"], node["beta"]) == (2.0**127, 0):  # how gradir writes a step
        return Step()(x)
    return ops.clip(x * node["alpha"] + node["beta"], 0, 1)


@imports("Log1p")
def _log1p(node: OnnxNode, x: Tensor) -> Tensor:
    if isinstance(x.op, Exp):  # it is then recognised as softplus
        return ops.log(1 + x)
    # The second term undoes the rounding of 1 + x, which would swallow a small x.
    rounded = 1 + x
    error = ops.stop_gradient((x - (rounded - 1)) / rounded)
    return ops.log(rounded) + ops.where(ops.isfinite(error), error, 0)


@imports("Expm1")
def _expm1(node: OnnxNode, x: Tensor) -> Tensor:
    return ops.where(abs(x) < 1, ops.tanh(x * 0.5) * (ops.exp(x) + 1), ops.exp(x) - 1)


@imports("Dropout")
def _dropout(
    node: OnnxNode, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    is_training = training is not None and node.numbers(training, "training_mode") != [False]
    (rate,) = [0] if not is_training else [0.5] if ratio is None else node.numbers(ratio, "ratio")
    if rate == 0:
        return x, ops.ones(x.shape, BOOL if node.version >= 10 else x.dtype)
    kept = keep_mask(x, rate, seed=node.get("seed"))
    return x * (kept.astype(x.dtype) * (1 / (1 - rate))), kept
