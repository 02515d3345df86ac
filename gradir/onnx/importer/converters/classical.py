"""The ops of ai.onnx.ml in which scikit-learn's linear models, MLPs and scalers are saved."""

from __future__ import annotations

import numpy as np

from gradir import ops
from gradir.ir import FLOAT32, INT64, Tensor, Variable, product
from gradir.ir.arrays import frozen_copy
from gradir.onnx.importer.attributes import warn_of_string_labels, weight_name
from gradir.onnx.importer.matching import assume_sizes
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import ML, UntranslatableError, imports_from
from gradir.ops.activation import Softmax
from gradir.ops.products import MatMul
from gradir.ops.shape import with_rank
from gradir.ops.slicing import pad_or_crop

_LINEAR = {"coefficients": None, "intercepts": None, "post_transform": "NONE"}


@imports_from(ML, "LinearRegressor", targets=1, **_LINEAR)
def _linear_regressor(node: OnnxNode, x: Tensor) -> Tensor:
    if node["targets"] == 1:
        node.require(post_transform="NONE")
    return _transformed(node, _linear(node, x, node["targets"]))


@imports_from(
    ML,
    "LinearClassifier",
    classlabels_ints=None,
    classlabels_strings=None,
    multi_class=0,
    **_LINEAR,
)
def _linear_classifier(node: OnnxNode, x: Tensor) -> tuple[Tensor, Tensor]:
    """`multi_class` says how it was fitted, and `post_transform` what follows from that."""
    if names := node.get("classlabels_strings"):
        warn_of_string_labels(names)
    labels = list(range(len(names))) if names else node["classlabels_ints"]
    scores = _linear(node, x, len(node["intercepts"]))
    if scores.shape[1] == len(labels) > 1:
        chosen, scores = ops.argmax(scores, 1), _transformed(node, scores)
    elif (scores.shape[1], len(labels)) == (1, 2):
        node.require(post_transform="NONE")
        chosen, scores = (scores[:, 0] > 0).astype(INT64), ops.concatenate([1 - scores, scores], 1)
    else:
        raise UntranslatableError("it does not have an intercept for each class")
    return ops.take(np.array(labels, INT64), chosen), scores


@imports_from(ML, "ZipMap", classlabels_int64s=None, classlabels_strings=None)
def _zip_map(node: OnnxNode, x: Tensor) -> Tensor:
    """A map for each row becomes the row itself, whose columns are in the order of the labels."""
    return x


@imports_from(ML, "Scaler", offset=[0.0], scale=[1.0])
def _scaler(node: OnnxNode, x: Tensor) -> Tensor:
    offset, scale = (ops.constant(node[name], FLOAT32) for name in ("offset", "scale"))
    return (_with_features(x, int(offset.size), int(scale.size)).astype(FLOAT32) - offset) * scale


@imports_from(ML, "Normalizer", norm="MAX")
def _normalizer(node: OnnxNode, x: Tensor) -> Tensor:
    x = x.astype(FLOAT32)
    if node["norm"] == "MAX":
        size = x.max(-1, keepdims=True)
    else:
        size = ops.norm(x, {"L1": 1, "L2": 2}[node["norm"]], -1, keepdims=True)
    return x / ops.where(ops.equal(size, 0), 1, size)


@imports_from(ML, "Binarizer", threshold=0.0)
def _binarizer(node: OnnxNode, x: Tensor) -> Tensor:
    return ops.greater(x if x.type.is_float else x.astype(FLOAT32), node["threshold"]).astype(
        x.dtype
    )


@imports_from(
    ML,
    "Imputer",
    imputed_value_floats=None,
    imputed_value_int64s=None,
    replaced_value_float=0.0,
    replaced_value_int64=0,
)
def _imputer(node: OnnxNode, x: Tensor) -> Tensor:
    kind = "float" if x.type.is_float else "int64"
    values, missing = (
        np.array(node[f"imputed_value_{kind}s"], x.dtype),
        node[f"replaced_value_{kind}"],
    )
    x = _with_features(x, values.size)
    return ops.where(ops.isnan(x) if np.isnan(missing) else ops.equal(x, missing), values, x)


@imports_from(ML, "ArrayFeatureExtractor")
def _extract_features(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    return with_rank(ops.take(x, indices.reshape(indices.size), -1), max(x.ndim, 2))


@imports_from(ML, "FeatureVectorizer", inputdimensions=None)
def _join_features(node: OnnxNode, *parts: Tensor) -> Tensor:
    def fitted(x: Tensor, width: int) -> Tensor:
        rows = _as_rows(x).astype(FLOAT32)
        return pad_or_crop(rows, [(0, 0), (0, width - rows.shape[1])])

    pairs = zip(parts, node["inputdimensions"], strict=True)
    return node.standard("Concat", *(fitted(x, width) for x, width in pairs), axis=1)


def _linear(node: OnnxNode, x: Tensor, outputs: int) -> Tensor:
    weights = _weight(node, "coefficients", (outputs, -1))
    rows = _with_features(_as_rows(x), int(weights.shape[1])).astype(FLOAT32)
    y = MatMul(transpose_b=True)(rows, weights)
    return y + _weight(node, "intercepts", (outputs,)) if node.get("intercepts") else y


def _weight(node: OnnxNode, attribute: str, shape: tuple[int, ...]) -> Tensor:
    value, name = (
        frozen_copy(np.array(node[attribute], FLOAT32).reshape(shape)),
        weight_name(node.proto, attribute),
    )
    is_parameter = name in node.frame.source.attribute_weights
    return Variable(name, value, trainable=True)() if is_parameter else ops.constant(value)


def _transformed(node: OnnxNode, scores: Tensor) -> Tensor:
    if node["post_transform"] == "SOFTMAX":
        return Softmax(1)(scores)
    if node["post_transform"] == "LOGISTIC":
        return ops.sigmoid(scores)
    node.require(post_transform="NONE")
    return scores


def _as_rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.reshape(x.shape[0], product(x.shape[1:]))


def _with_features(x: Tensor, *counts: int) -> Tensor:
    return assume_sizes(x, {-1: max(counts)}) if max(counts) > 1 else x
