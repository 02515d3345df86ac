"""Scenes composed of real handwritten digits, with a mask and a box for each, and their scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from digits import Digits
from numpy.typing import NDArray

from gradir.models.boxes import Detections, box_iou

CLASSES = 10
BACKGROUND = 10
UNSURE = -1


@dataclass(frozen=True)
class Scenes:
    images: NDArray[np.float32]
    """Of shape (count, size, size, 1)."""
    masks: NDArray[np.int64]
    """Each pixel's digit, or BACKGROUND, or UNSURE on the faint rim of a stroke."""
    boxes: NDArray[np.float32]
    """(top, left, bottom, right) as shares of the size, of shape (count, most, 4)."""
    labels: NDArray[np.int64]
    """Each box's digit, or -1 where a scene has fewer."""


def compose_scenes(
    digits: Digits, count: int, size: int, *, heights: tuple[int, int], most: int = 3, seed: int = 0
) -> Scenes:
    """Up to `most` digits that do not overlap, on faint noise. `heights` bounds their size."""
    rng = np.random.default_rng(seed)
    scenes = Scenes(
        np.abs(rng.normal(0, 0.05, (count, size, size, 1))).astype(np.float32),
        np.full((count, size, size), BACKGROUND),
        np.zeros((count, most, 4), np.float32),
        np.full((count, most), -1),
    )
    for scene in range(count):
        taken = np.zeros((size, size), bool)
        for slot, index in enumerate(rng.integers(len(digits.labels), size=most)):
            ink = _cut_out(digits.images[index, ..., 0], rng.integers(*heights, endpoint=True))
            for corner in rng.integers(size - np.array(ink.shape) + 1, size=(8, 2)):
                box = np.array([*corner, *(corner + ink.shape)])
                area = slice(box[0], box[2]), slice(box[1], box[3])
                if not taken[area].any():
                    label, taken[area] = digits.labels[index], True
                    scenes.images[scene][area] += ink[..., None]
                    faint = np.where(ink > 0.2, UNSURE, BACKGROUND)
                    scenes.masks[scene][area] = np.where(ink > 0.4, label, faint)
                    scenes.boxes[scene, slot], scenes.labels[scene, slot] = box / size, label
                    break
    return scenes


def mean_iou(predicted: NDArray[np.int64], masks: NDArray[np.int64]) -> float:
    """Intersection over union of each class's pixels, averaged over the classes that occur."""
    predicted, masks = predicted[masks != UNSURE], masks[masks != UNSURE]
    pairs = [(predicted == label, masks == label) for label in np.unique(masks)]
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]))


def mean_average_precision(found: Sequence[Detections], scenes: Scenes) -> float:
    """The area under each class's precision-recall curve at IoU 0.5, as in PASCAL VOC 2010."""
    ranked: dict[int, list[tuple[float, bool]]] = {label: [] for label in range(CLASSES)}
    for detections, boxes, labels in zip(found, scenes.boxes, scenes.labels, strict=True):
        unclaimed = labels >= 0
        overlaps = box_iou(detections.boxes, boxes)
        for label, score, row in zip(detections.labels, detections.scores, overlaps, strict=True):
            best = np.argmax(row * (labels == label))
            is_hit = labels[best] == label and row[best] >= 0.5 and unclaimed[best]
            unclaimed[best] &= not is_hit
            ranked[label].append((score, is_hit))
    areas = []
    for label in np.unique(scenes.labels[scenes.labels >= 0]):
        hits = np.array([hit for _, hit in sorted(ranked[label], key=lambda x: -x[0])], bool)
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        areas.append(envelope[hits].sum() / (scenes.labels == label).sum())
    return float(np.mean(areas))


def _cut_out(image: NDArray[np.float32], extent: int) -> NDArray[np.float32]:
    """The inked part of `image`, resized so that its longer side is `extent`."""
    rows, columns = np.nonzero(image > 0.2)
    ink = image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    down, across = (_resizer(n, max(round(n * extent / max(ink.shape)), 2)) for n in ink.shape)
    return (down @ ink @ across.T).astype(np.float32)


def _resizer(old: int, new: int) -> NDArray[np.float64]:
    """The matrix that resamples a vector with a triangle filter."""
    distance = np.abs((np.arange(new)[:, None] + 0.5) * old / new - 0.5 - np.arange(old))
    weights = np.maximum(1 - distance / max(old / new, 1), 0)
    return weights / weights.sum(1, keepdims=True)
