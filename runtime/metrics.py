"""Metrics that are no mean of batches' values, and so accumulate over an epoch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import Array, OptionError
from gradir.ir.errors import FeedError
from gradir.ir.options import require_count
from gradir.ir.types import is_float


@dataclass(frozen=True)
class Metric:
    """A value for a whole epoch, from the outputs and the data that `reads` names.

    `count` takes these arrays of one batch, and gives an array of a fixed shape. `result` takes the
    sum of those over the epoch, and gives a number or an array. Without `count`, it takes the
    epoch's mean of each scalar output in `reads`.
    """

    reads: Sequence[str]
    result: Callable[..., ArrayLike]
    count: Callable[..., ArrayLike] | None = None

    def __post_init__(self) -> None:
        reads = [self.reads] if isinstance(self.reads, str) else self.reads
        object.__setattr__(self, "reads", tuple(reads))

    @classmethod
    def perplexity(cls, loss: str = "loss") -> Metric:
        """The exponential of a cross-entropy's mean over all counted tokens."""
        return cls([loss], np.exp)

    @classmethod
    def confusion_matrix(
        cls,
        labels: str = "labels",
        scores: str = "logits",
        *,
        axis: int = -1,
        classes: int | None = None,
        ignore_label: int | None = None,
    ) -> Metric:
        """How often each label (the row) was predicted as each class (the column).

        `scores` has the classes along `axis`, or else holds predicted classes out of `classes`.
        """
        pairs = _Pairs(labels, scores, axis, classes, ignore_label)
        return cls([labels, scores], np.asarray, partial(_count_confusions, pairs))

    @classmethod
    def mean_iou(
        cls,
        labels: str = "labels",
        scores: str = "logits",
        *,
        axis: int = -1,
        classes: int | None = None,
        ignore_label: int | None = None,
    ) -> Metric:
        """The mean intersection over union of the classes that are labelled or predicted.

        The arguments are those of `confusion_matrix`.
        """
        pairs = _Pairs(labels, scores, axis, classes, ignore_label)
        return cls([labels, scores], _mean_ratio, partial(_count_overlaps, pairs))


@dataclass(frozen=True)
class _Pairs:
    """How to read a batch's labels and predictions."""

    labels: str
    scores: str
    axis: int
    classes: int | None
    ignore_label: int | None

    def __post_init__(self) -> None:
        if self.classes is not None:
            require_count("classes", self.classes)

    def read(self, labels: Array, scores: Array) -> tuple[Array, Array, int]:
        """The counted labels, the class predicted for each, and the number of classes."""
        predicted, classes = self._predictions(labels, scores)
        counted = labels != self.ignore_label
        pair = {self.labels: labels[counted], self.scores: predicted[counted]}
        for name, values in pair.items():
            if (bad := values[(values < 0) | (values >= classes) | (values % 1 != 0)]).size:
                cause = f"{name!r} holds {bad[0]}, which is none of the {classes} classes"
                raise FeedError(cause, hint="to leave a label out, give the metric ignore_label")
        return pair[self.labels].astype(np.int64), pair[self.scores].astype(np.int64), classes

    def _predictions(self, labels: Array, scores: Array) -> tuple[Array, int]:
        if scores.shape == labels.shape and not is_float(scores.dtype):
            if self.classes is None:
                raise OptionError(f"{self.scores!r} holds classes, so the metric needs classes=")
            return scores, self.classes
        if -scores.ndim <= self.axis < scores.ndim:
            predicted, classes = scores.argmax(self.axis), scores.shape[self.axis]
            if predicted.shape == labels.shape and self.classes in (None, classes):
                return predicted, classes
        raise FeedError(
            f"{self.scores!r} of shape {scores.shape} does not hold {self.classes or 'the'} "
            f"classes along axis {self.axis} for {self.labels!r} of shape {labels.shape}",
            hint="give the metric the axis of the classes",
        )


def _count_confusions(pairs: _Pairs, labels: Array, scores: Array) -> Array:
    labels, predicted, classes = pairs.read(labels, scores)
    return np.bincount(labels * classes + predicted, minlength=classes**2).reshape(classes, classes)


def _count_overlaps(pairs: _Pairs, labels: Array, scores: Array) -> Array:
    """Each class's intersection and union."""
    labels, predicted, classes = pairs.read(labels, scores)
    count = partial(np.bincount, minlength=classes)
    both = count(labels[labels == predicted])
    return np.stack([both, count(labels) + count(predicted) - both])


def _mean_ratio(overlaps: Array) -> Any:
    intersections, unions = overlaps[:, overlaps[1] > 0]
    return np.mean(intersections / unions) if unions.size else np.nan
