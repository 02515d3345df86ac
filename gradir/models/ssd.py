"""The single-shot multibox detector on VGG-16 (Liu et al., 2016)."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gradir import nn
from gradir.ir import OptionError, ShapeError, Tensor, scope
from gradir.ir.options import require_count
from gradir.models import boxes as box_coding
from gradir.models.boxes import BoxGrid, Detections
from gradir.models.multibox import L2Normalization, MultiboxHead, multibox_loss
from gradir.ops.gather import as_indices

_VGG = ((1, 1), (2, 2), (4, 4, 4), (8, 8, 8), (8, 8, 8))  # channels, in units of the width
_EXTRAS = ((8, 2), (4, 2), (4, 1), (4, 1))  # channels and stride
_RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))


class SSD300(nn.Layer):
    """NHWC images of `size` pixels square to offsets and scores for each default box.

    A smaller size leaves out the maps that would have no cell. The default boxes of map i are
    about `box_sizes[i]` pixels large; there must be one size more than there are maps.
    """

    def __init__(
        self,
        name: str = "ssd",
        *,
        in_channels: int = 3,
        classes: int = 20,
        width: int = 64,
        size: int = 300,
        box_sizes: Sequence[float] = (30, 60, 111, 162, 213, 264, 315),
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        self.size, self.classes = require_count("size", size), require_count("classes", classes)
        self.grids = _grids(size, box_sizes)
        self.default_boxes = np.concatenate([grid.boxes() for grid in self.grids])
        """(top, left, bottom, right), as shares of the size."""
        with self.building():
            self.stages = [
                [
                    nn.Conv2d(f"conv{stage}_{index}", inputs, outputs, 3)
                    for index, (inputs, outputs) in enumerate(pairwise(channels), 1)
                ]
                for stage, channels in enumerate(_vgg_channels(in_channels, width), 1)
            ]
            self.norm = L2Normalization("norm", 8 * width)
            fc6 = nn.Conv2d("fc6", 8 * width, 16 * width, 3, rate=6)
            self.extras = [[fc6, nn.Conv2d("fc7", 16 * width, 16 * width, 1)]]
            for stage, (units, stride) in enumerate(_EXTRAS[: len(self.grids) - 2], 8):
                inputs, outputs = self.extras[-1][-1].out_channels, units * width
                narrow = nn.Conv2d(f"conv{stage}_1", inputs, outputs // 2, 1)
                shrink = nn.Conv2d(
                    f"conv{stage}_2", outputs // 2, outputs, 3, strides=stride, padding=stride - 1
                )
                self.extras.append([narrow, shrink])
            channels = [8 * width, *(stage[-1].out_channels for stage in self.extras)]
            self.head = MultiboxHead("head", channels, [g.per_cell for g in self.grids], classes)

    def __call__(self, x: Tensor, *, training: bool = False) -> tuple[Tensor, Tensor]:
        """The offsets and the scores, in which the background comes before the classes."""
        with scope(self.name):
            if x.ndim != 4 or x.shape[1:3] != (self.size, self.size):
                raise ShapeError(
                    f"this model takes images of {self.size}x{self.size}, not {x.type}"
                )
            for index, stage in enumerate(self.stages):
                pooled_from = x
                x = _through(stage, nn.max_pool(x, 2, 2, "SAME") if index else x)
            maps, x = [self.norm(pooled_from)], nn.max_pool(x, 3, 1, "SAME")
            for stage in self.extras:
                x = _through(stage, x)
                maps.append(x)
            return self.head(maps)

    def loss(self, offsets: Tensor, scores: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """The multibox loss, for true `boxes` (batch, slots, 4) and their `labels` (batch, slots).

        Boxes are (top, left, bottom, right) as shares of the size. Label -1 marks an empty slot.
        """
        labels = as_indices(labels)
        if labels.ndim != 2 or boxes.shape != (*labels.shape, 4):
            raise ShapeError(f"boxes {boxes.type} and labels {labels.type} do not fit each other")
        with scope(f"{self.name}/loss"):
            return multibox_loss(
                offsets, scores, *box_coding.match(self.default_boxes, boxes, labels)
            )

    def decode(
        self,
        offsets: ArrayLike,
        scores: ArrayLike,
        *,
        min_score: float = 0.01,
        max_overlap: float = 0.45,
    ) -> list[Detections]:
        """The `boxes`, `labels` and `scores` in each image of a run's results, surest first."""
        offsets, scores = np.asarray(offsets), np.asarray(scores)
        expected = (*offsets.shape[:1], len(self.default_boxes))
        if (offsets.shape, scores.shape) != ((*expected, 4), (*expected, self.classes + 1)):
            raise ShapeError(
                f"offsets {offsets.shape} and scores {scores.shape} are not a batch of this "
                f"model's {expected[-1]} boxes and {self.classes} classes"
            )
        return [
            box_coding.decode(self.default_boxes, *image, min_score, max_overlap)
            for image in zip(offsets, scores, strict=True)
        ]


def _through(convolutions: Sequence[nn.Conv2d], x: Tensor) -> Tensor:
    for convolution in convolutions:
        x = nn.relu(convolution(x))
    return x


def _vgg_channels(in_channels: int, width: int) -> list[list[int]]:
    """For each stage, the channels of its input and of each convolution."""
    stages = [[units * width for units in stage] for stage in _VGG]
    inputs = [in_channels, *(stage[-1] for stage in stages)]
    return [[first, *stage] for first, stage in zip(inputs, stages, strict=False)]


def _grids(size: int, box_sizes: Sequence[float]) -> list[BoxGrid]:
    maps = [(-(-size // step), step / size) for step in (8, 16)]
    for _, stride in _EXTRAS:
        cells, step = maps[-1]
        if cells < (2 if stride == 2 else 3):
            break
        maps.append(((cells + 1) // 2, step * 2) if stride == 2 else (cells - 2, 1 / (cells - 2)))
    if len(box_sizes) <= len(maps) or min(box_sizes) <= 0:
        raise OptionError(
            f"{len(maps)} maps need {len(maps) + 1} positive box sizes, not {box_sizes}"
        )
    sides = pairwise(side / size for side in box_sizes)
    return [
        BoxGrid(*m, *pair, ratios) for m, pair, ratios in zip(maps, sides, _RATIOS, strict=False)
    ]
