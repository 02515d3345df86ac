"""Loss functions."""

from __future__ import annotations

import math

from gradir import ops
from gradir.ir import ShapeError, Tensor, TensorLike
from gradir.nn.activations import log_softmax
from gradir.ops.gather import as_indices


def sparse_softmax_cross_entropy_with_logits(labels: TensorLike, logits: TensorLike) -> Tensor:
    """The cross-entropy of each vector of `logits` with its class index.

    A label out of range is an error in a session, and gives NaN in a saved file.
    """
    labels, logits = as_indices(labels), ops.as_tensor(logits)
    if labels.shape != logits.shape[:-1] or not logits.ndim:
        raise ShapeError(f"labels {labels.type} do not fit logits {logits.type}")
    classes = logits.shape[-1]
    valid = (labels >= 0) & (labels < classes)
    message = f"a label is outside the range of the {classes} classes"
    labels = ops.check(ops.all(valid), message, carrier=labels)
    picked = ops.take_along_axis(log_softmax(logits), ops.where(valid, labels, 0)[..., None])
    return picked[..., 0] * ops.where(valid, ops.constant(-1, logits.dtype), math.nan)
