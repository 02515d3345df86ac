"""SSD's default boxes: laying them out, matching them to true boxes, and decoding predictions.

A box is (top, left, bottom, right), as shares of the image's size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradir import ops
from gradir.ir import Array, Tensor

_CENTER_UNIT, _SIZE_UNIT = 0.1, 0.2
_MATCHING_IOU = 0.5


@dataclass(frozen=True)
class BoxGrid:
    """The default boxes of one feature map. Lengths are shares of the image's size."""

    cells: int
    step: float
    side: float
    next_side: float
    ratios: tuple[int, ...]

    @property
    def per_cell(self) -> int:
        return 2 + 2 * len(self.ratios)

    def boxes(self) -> Array:
        """Row by row and cell by cell: two squares, then each ratio and its transpose."""
        extents = [(self.side,) * 2, (math.sqrt(self.side * self.next_side),) * 2]
        for root in map(math.sqrt, self.ratios):
            wide = self.side / root, self.side * root
            extents += [wide, wide[::-1]]
        centers = (np.array(list(np.ndindex(self.cells, self.cells)))[:, None] + 0.5) * self.step
        return _corners(centers, np.array(extents)).reshape(-1, 4).astype(np.float32)


@dataclass(frozen=True)
class Detections:
    """What was found in one image, the surest first."""

    boxes: Array
    labels: Array
    scores: Array


def box_iou(a: Any, b: Any, library: Any = np) -> Any:
    """Intersection over union of each box of `a` with each of `b`, by NumPy or by `ops`."""
    a = a[..., None, :]
    overlap = library.minimum(a[..., 2:], b[:, 2:]) - library.maximum(a[..., :2], b[:, :2])
    shared = _area(library.maximum(overlap, 0))
    union = _area(_extent(a)) + _area(_extent(b)) - shared
    return shared / library.maximum(union, 1e-12)


def match(defaults: Array, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each default box's target offsets, and its class: 0 for background, else 1 + the label.

    A true box takes its best default box, and any other that it overlaps most and by half. Of two
    with the same best one, the closer takes it. A negative label marks an empty slot.
    """
    overlap = box_iou(boxes, ops.constant(defaults, boxes.dtype), ops)
    is_best = ops.equal(ops.argmax(overlap, 2, keepdims=True), np.arange(len(defaults)))
    claim = ops.where(labels[..., None] >= 0, overlap + is_best.astype(overlap.dtype) * 2, 0)
    owner, is_matched = ops.argmax(claim, 1), claim.max(1) >= _MATCHING_IOU
    classes = ops.where(is_matched, ops.take_along_axis(labels, owner, 1) + 1, 0)
    owned = ops.take_along_axis(boxes, owner[..., None], 1)
    shift = (_center(owned) - _center(defaults)) / (_extent(defaults) * _CENTER_UNIT)
    growth = ops.log(ops.maximum(_extent(owned), 1e-6) / _extent(defaults)) / _SIZE_UNIT
    return ops.where(is_matched[..., None], ops.concatenate([shift, growth], 2), 0), classes


def decode(
    defaults: Array, offsets: Array, scores: Array, min_score: float, max_overlap: float
) -> Detections:
    """One image's boxes, after non-maximum suppression within each class."""
    centers = _center(defaults) + offsets[:, :2] * _CENTER_UNIT * _extent(defaults)
    boxes = _corners(centers, np.exp(offsets[:, 2:] * _SIZE_UNIT) * _extent(defaults))
    weights = np.exp(scores - scores.max(1, keepdims=True))
    chances = (weights / weights.sum(1, keepdims=True))[:, 1:]
    rows, labels = np.nonzero(chances >= min_score)
    order = np.argsort(-chances[rows, labels], kind="stable")
    rows, labels = rows[order], labels[order]
    kept = np.zeros(len(rows), bool)
    for label in np.unique(labels):
        (rivals,) = np.nonzero(labels == label)
        kept[rivals[_suppress(boxes[rows[rivals]], max_overlap)]] = True
    return Detections(boxes[rows[kept]], labels[kept], chances[rows, labels][kept])


def _suppress(boxes: Array, max_overlap: float) -> Sequence[int]:
    """The boxes, which come best first, that no better one among those kept overlaps."""
    kept, left = [], np.arange(len(boxes))
    while len(left):
        kept.append(int(left[0]))
        left = left[1:][box_iou(boxes[left[0]], boxes[left[1:]]) <= max_overlap]
    return kept


def _corners(centers: Array, extents: Array) -> Array:
    return np.concatenate([centers - extents / 2, centers + extents / 2], -1)


def _center(boxes: Any) -> Any:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _extent(boxes: Any) -> Any:
    return boxes[..., 2:] - boxes[..., :2]


def _area(extents: Any) -> Any:
    return extents[..., 0] * extents[..., 1]
