"""Losses: TensorFlow's, with a value for each element, and the usual reduced ones."""

from __future__ import annotations

import math

from gradir import ops
from gradir.ir import OptionError, ShapeError, Tensor, TensorLike, require_choice
from gradir.ir.types import broadcast_shapes, normalize_axis, require_kind
from gradir.nn.activations import log_softmax, softplus
from gradir.nn.lookup import checked_range, nan_unless
from gradir.ops.gather import as_indices
from gradir.ops.shape import with_rank
from gradir.ops.statistics import widened


def softmax_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, axis: int = -1
) -> Tensor:
    """The cross-entropy of each vector of `logits` with its distribution. Both get gradients."""
    x = ops.as_tensor(logits)
    target = widened(ops.as_tensor(labels, x.dtype))
    axis = normalize_axis(axis, x.ndim)
    fits = broadcast_shapes("compare", target.type, x.type) == x.shape
    if not fits or with_rank(target, x.ndim).shape[axis] != x.shape[axis]:
        raise ShapeError(
            f"labels {target.type} do not fit logits {x.type}",
            hint="for class indices, use sparse_softmax_cross_entropy_with_logits",
        )
    return (-(target * log_softmax(widened(x), axis)).sum(axis)).astype(x.dtype)


def sparse_softmax_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, *, axis: int = -1
) -> Tensor:
    """The cross-entropy of each vector of `logits` with its class index.

    A label out of range is an error in a session, and gives NaN in a saved file.
    """
    x = ops.as_tensor(logits)
    return cross_entropy(labels, x, axis=axis, reduction="none").astype(x.dtype)


def sigmoid_cross_entropy_with_logits(labels: TensorLike, logits: TensorLike) -> Tensor:
    """The cross-entropy of each logit with its probability."""
    return weighted_cross_entropy_with_logits(labels, logits, 1)


def weighted_cross_entropy_with_logits(
    labels: TensorLike, logits: TensorLike, pos_weight: TensorLike
) -> Tensor:
    """`sigmoid_cross_entropy_with_logits`, with the part of the positives times `pos_weight`."""
    x = ops.as_tensor(logits)
    target, wide = _pair(labels, x)
    weight = widened(ops.as_tensor(pos_weight, wide.dtype))
    return ((1 - target) * softplus(wide) + target * weight * softplus(-wide)).astype(x.dtype)


def squared_difference(x: TensorLike, y: TensorLike) -> Tensor:
    """(x - y)^2. Both operands broadcast."""
    return ops.square(ops.subtract(x, y))


def l2_loss(t: TensorLike) -> Tensor:
    """sum(t^2) / 2."""
    x = ops.as_tensor(t)
    return (ops.square(widened(x)).sum() * 0.5).astype(x.dtype)


def cross_entropy(
    labels: TensorLike,
    logits: TensorLike,
    *,
    axis: int = -1,
    weights: TensorLike | None = None,
    class_weights: TensorLike | None = None,
    ignore_label: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The softmax cross-entropy with class indices, in at least float32.

    An element's weight is its entry of `weights` times its label's entry of `class_weights`, or 0
    if the label is `ignore_label`. `reduction` is "mean", "sum" or "none". The mean divides by the
    sum of the weights, and is 0 if that is. `label_smoothing` spreads that share over all classes.
    """
    indices, x = as_indices(labels), ops.as_tensor(logits)
    require_kind("take the cross-entropy of", x.type, "f")
    axis = normalize_axis(axis, x.ndim)
    if indices.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        raise ShapeError(
            f"labels {indices.type} do not fit logits {x.type}",
            hint=f"labels are class indices, and lack the class axis {axis}",
        )
    if not 0 <= label_smoothing <= 1:
        raise OptionError(f"label_smoothing must be in [0, 1], not {label_smoothing!r}")
    counts = None if ignore_label is None else ops.not_equal(indices, ignore_label)
    classes, log_probabilities = x.shape[axis], log_softmax(widened(x), axis)
    indices, valid = checked_range(
        indices if counts is None else ops.where(counts, indices, 0),
        classes,
        f"a label is outside the range of the {classes} classes",
    )
    picked = ops.take_along_axis(log_probabilities, ops.expand_dims(indices, axis), axis)
    picked = ops.squeeze(picked, axis)
    if label_smoothing:
        picked = picked * (1 - label_smoothing) + log_probabilities.mean(axis) * label_smoothing
    if counts is not None:  # class 0 stood in for the ignored labels, and its logit may be -inf
        picked = ops.where(counts, picked, 0)
    losses = picked * -nan_unless(valid, picked.dtype)
    if class_weights is None:
        return _reduce(losses, reduction, weights, counts)
    table = ops.as_tensor(class_weights, losses.dtype)
    if table.shape != (classes,):
        raise ShapeError(f"the class weights {table.type} do not fit {classes} classes")
    return _reduce(losses, reduction, weights, counts, ops.take(table, indices, 0))


def binary_cross_entropy(
    labels: TensorLike,
    logits: TensorLike,
    *,
    weights: TensorLike | None = None,
    pos_weight: TensorLike = 1,
    ignore_label: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`weighted_cross_entropy_with_logits`, weighted and reduced as in `cross_entropy`."""
    target, x = _pair(labels, logits)
    target, counts = _without_ignored(target, ignore_label)
    losses = weighted_cross_entropy_with_logits(target, x, pos_weight)
    return _reduce(losses, reduction, weights, counts)


def mean_squared_error(
    labels: TensorLike,
    predictions: TensorLike,
    *,
    weights: TensorLike | None = None,
    ignore_label: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Squared errors, weighted and reduced as in `cross_entropy`. `ignore_label` may be NaN."""
    errors, counts = _errors(labels, predictions, ignore_label)
    return _reduce(ops.square(errors), reduction, weights, counts)


def mean_absolute_error(
    labels: TensorLike,
    predictions: TensorLike,
    *,
    weights: TensorLike | None = None,
    ignore_label: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Absolute errors, weighted and reduced as in `mean_squared_error`."""
    errors, counts = _errors(labels, predictions, ignore_label)
    return _reduce(abs(errors), reduction, weights, counts)


def huber_loss(
    labels: TensorLike,
    predictions: TensorLike,
    *,
    delta: float = 1.0,
    weights: TensorLike | None = None,
    ignore_label: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond; else as `mean_squared_error`."""
    if not delta > 0:
        raise OptionError(f"delta must be positive, not {delta!r}")
    errors, counts = _errors(labels, predictions, ignore_label)
    clipped = ops.clip(errors, -delta, delta)
    return _reduce(clipped * (errors - clipped * 0.5), reduction, weights, counts)


def _pair(labels: TensorLike, predictions: TensorLike) -> tuple[Tensor, Tensor]:
    """Both in one float type. They must not broadcast: (n,) against (n, 1) is a silent mistake."""
    x = ops.as_tensor(predictions)
    require_kind("take a loss of", x.type, "f")
    x = widened(x)
    target = ops.cast(labels, x.dtype)
    if target.shape != x.shape:
        raise ShapeError(f"labels {target.type} do not have the shape of the predictions {x.type}")
    return target, x


def _without_ignored(labels: Tensor, ignore_label: float | None) -> tuple[Tensor, Tensor | None]:
    if ignore_label is None:
        return labels, None
    ignored = ops.isnan(labels) if math.isnan(ignore_label) else ops.equal(labels, ignore_label)
    return ops.where(ignored, 0, labels), ~ignored


def _errors(
    labels: TensorLike, predictions: TensorLike, ignore_label: float | None
) -> tuple[Tensor, Tensor | None]:
    target, x = _pair(labels, predictions)
    target, counts = _without_ignored(target, ignore_label)
    return x - target, counts


def _reduce(losses: Tensor, reduction: str, *factors: TensorLike | None) -> Tensor:
    require_choice("reduction", reduction, ["mean", "sum", "none"])
    weight = None
    for factor in (ops.cast(factor, losses.dtype) for factor in factors if factor is not None):
        if broadcast_shapes("weight", losses.type, factor.type) != losses.shape:
            raise ShapeError(f"the weights {factor.type} do not fit the losses {losses.type}")
        weight = factor if weight is None else weight * factor
    losses = losses if weight is None else losses * weight
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if weight is None:
        return losses.mean()
    total = ops.broadcast_to(weight, losses.shape).sum()
    return losses.sum() / ops.where(ops.equal(total, 0), 1, total)
