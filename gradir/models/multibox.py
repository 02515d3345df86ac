"""SSD's head, the normalisation before it, and its loss."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import nn, ops
from gradir.ir import Tensor, product, scope
from gradir.ops.statistics import widened

_NEGATIVES_PER_POSITIVE = 3


class L2Normalization(nn.Layer):
    """Brings each pixel's vector of channels to length 1, and multiplies each channel by gamma."""

    def __init__(self, name: str, channels: int) -> None:
        super().__init__(name)
        self.gamma = self.parameter("gamma", (channels,), 20)

    def __call__(self, x: Tensor) -> Tensor:
        with scope(self.name):
            wide = widened(x)
            unit = wide * (1 / (ops.norm(wide, axis=-1, keepdims=True) + 1e-5))
            return (unit * widened(self.gamma)).astype(x.dtype)


class MultiboxHead(nn.Layer):
    """Feature maps to offsets (batch, boxes, 4) and scores (batch, boxes, classes + 1)."""

    def __init__(
        self, name: str, channels: Sequence[int], boxes_per_cell: Sequence[int], classes: int
    ) -> None:
        super().__init__(name)
        self.lengths = {"offsets": 4, "scores": classes + 1}
        small = nn.initializers.normal(0.01)
        with self.building():
            self.convolutions = {
                role: [
                    nn.Conv2d(f"{role}_{i}", inputs, count * length, 3, kernel_initializer=small)
                    for i, (inputs, count) in enumerate(
                        zip(channels, boxes_per_cell, strict=True), 1
                    )
                ]
                for role, length in self.lengths.items()
            }

    def __call__(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        with scope(self.name):
            return self._predict("offsets", maps), self._predict("scores", maps)

    def _predict(self, role: str, maps: Sequence[Tensor]) -> Tensor:
        length = self.lengths[role]
        cells = [conv(x) for conv, x in zip(self.convolutions[role], maps, strict=True)]
        rows = [y.reshape(y.shape[0], product(y.shape[1:]) // length, length) for y in cells]
        return ops.concatenate(map(widened, rows), 1)


def multibox_loss(offsets: Tensor, scores: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
    """Smooth L1 on the matched boxes, and cross-entropy on them and on the hardest others.

    Class 0 is the background. The sum is divided by the number of matched boxes.
    """
    is_positive = classes > 0
    positives = is_positive.astype(scores.dtype).sum(1, keepdims=True)
    misplaced = nn.huber_loss(targets, offsets, reduction="none").sum(2)
    confused = nn.cross_entropy(classes, scores, reduction="none")
    hardest, _ = ops.top_k(ops.where(is_positive, 0, confused), classes.shape[1])
    ranks = ops.arange(classes.shape[1]).astype(scores.dtype)
    mined = ops.where(ranks < positives * _NEGATIVES_PER_POSITIVE, hardest, 0)
    total = ops.where(is_positive, misplaced + confused, 0).sum() + mined.sum()
    return total / ops.maximum(positives.sum(), 1)
