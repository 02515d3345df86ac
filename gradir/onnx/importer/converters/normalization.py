"""Batch, instance, group, layer, response and vector normalisation."""

from __future__ import annotations

from gradir import ops
from gradir.ir import Constant, Tensor, Variable
from gradir.ir.types import normalize_axis
from gradir.onnx.importer.converters.convolution import per_channel
from gradir.onnx.importer.matching import assume_sizes, stretch_like
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.onnx.reading import element_type
from gradir.ops import normalization


@imports("BatchNormalization")
def _batch_norm(
    node: OnnxNode, x: Tensor, gamma: Tensor, beta: Tensor, *statistics: Tensor
) -> tuple[Tensor, ...]:
    if not node.get("spatial", 1):
        raise UntranslatableError("it is in a form that ONNX has dropped")
    if x.ndim == 1:
        y, *running = _batch_norm(node, x[:, None], gamma, beta, *statistics)
        return y[:, 0], *running
    x, epsilon = assume_sizes(x, {1: gamma.shape[0]}), node["epsilon"]
    gamma, beta = per_channel(gamma, x), per_channel(beta, x)
    stored = [_apart_from_weights(statistic) for statistic in statistics]
    mode = node.frame.source.batch_norm
    is_training = node["training_mode"] if node.version >= 14 else node.wants(1)
    if mode == "inference" or (mode == "file" and not is_training):
        mean, variance = (per_channel(statistic, x) for statistic in stored)
        return normalization.normalize_by(x, mean, variance, gamma, beta, epsilon), *stored, *stored
    y, *measured = normalization.batch_norm(x, [0, *range(2, x.ndim)], gamma, beta, epsilon)
    measured = [s.reshape(x.shape[1]).astype(stored[0].dtype) for s in measured]
    running = []
    for old, new in zip(stored, measured, strict=True):
        running.append(old * node["momentum"] + new * (1 - node["momentum"]))
        if node.frame.source.updates_statistics and isinstance(old.op, Variable):
            y = ops.assign(old, running[-1], carrier=y)
    # Before opset 14 the batch's statistics follow. Runtimes save the inverse deviation there.
    return y, *running, measured[0], 1 / ops.sqrt(measured[1] + epsilon)


def _apart_from_weights(statistic: Tensor) -> Tensor:
    """An exporter may store a fresh model's scale and variance, both all ones, as one tensor."""
    op = statistic.op
    return Constant(op.value)() if isinstance(op, Variable) and op.trainable else statistic


@imports("InstanceNormalization")
def _instance_norm(node: OnnxNode, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    gamma, beta = per_channel(gamma, x), per_channel(beta, x)
    return normalization.layer_norm(x, range(2, x.ndim), gamma, beta, node["epsilon"])


@imports("GroupNormalization")
def _group_norm(node: OnnxNode, x: Tensor, *weights: Tensor) -> Tensor:
    groups = node["num_groups"]
    if node.version < 21:  # then there was one scale and one offset for each group
        shape = (groups, x.shape[1] // groups)
        weights = tuple(ops.broadcast_to(w[:, None], shape) for w in weights)
    gamma, beta = (per_channel(w, x) for w in weights)
    return normalization.group_standardize(x, groups, node["epsilon"]) * gamma + beta


@imports("LayerNormalization")
def _layer_norm(
    node: OnnxNode, x: Tensor, gamma: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    axes, epsilon = tuple(range(normalize_axis(node["axis"], x.ndim), x.ndim)), node["epsilon"]
    beta = None if beta is None else stretch_like(beta, x.shape)
    unit, inverse = normalization.Standardize(axes, epsilon).apply(x)
    if node.written_for != "Standardize":
        unit = normalization.layer_norm(x, axes, stretch_like(gamma, x.shape), beta, epsilon)
    stash = element_type(node["stash_type"], "its statistics")
    return unit, x.mean(axes, keepdims=True).astype(stash), inverse.astype(stash)


@imports("LRN")
def _local_response_norm(node: OnnxNode, x: Tensor) -> Tensor:
    size = node["size"]
    reach, alpha = ((size - 1) // 2, size // 2), node["alpha"] / size
    return normalization.local_response_norm(x, 1, reach, node["bias"], alpha, node["beta"])


@imports("LpNormalization")
def _lp_norm(node: OnnxNode, x: Tensor) -> Tensor:
    length = ops.norm(x, node["p"], node["axis"], keepdims=True)
    return ops.where(length > 0, x / length, 0)
