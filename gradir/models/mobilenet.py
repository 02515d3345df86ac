"""MobileNetV2 (Sandler et al., 2018)."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from gradir import nn
from gradir.ir import Tensor, scope
from gradir.ir.options import require_positive
from gradir.models.blocks import NormalizedConv

# Each stage's expansion, channels, blocks and first stride.
_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


class MobileNetV2(nn.Layer):
    """NHWC images to logits, through 17 inverted residual blocks with depthwise convolutions.

    `width_multiplier` scales the channels, but leaves at least 1,280 before the classifier.
    """

    def __init__(
        self,
        name: str = "mobilenet",
        *,
        width_multiplier: float = 1.0,
        in_channels: int = 3,
        classes: int = 1000,
        dropout_rate: float = 0.2,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        require_positive("width_multiplier", width_multiplier)
        channels = _in_eights(32 * width_multiplier)
        with self.building():
            self.stem = NormalizedConv("stem", in_channels, channels, 3, 2)
            self.blocks: list[_InvertedResidual] = []
            for stage, (expansion, width, count, stride) in enumerate(_STAGES, 1):
                outputs = _in_eights(width * width_multiplier)
                for index in range(1, count + 1):
                    label = f"stage_{stage}/block_{index}"
                    self.blocks.append(
                        _InvertedResidual(label, channels, outputs, expansion, stride)
                    )
                    channels, stride = outputs, 1
            features = _in_eights(1280 * max(width_multiplier, 1))
            self.last = NormalizedConv("last", channels, features, 1)
            self.dropout = nn.Dropout("dropout", dropout_rate)
            glorot = nn.initializers.glorot_uniform
            self.head = nn.Dense("head", features, classes, kernel_initializer=glorot)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            x = nn.relu6(self.stem(x, training=training))
            for block in self.blocks:
                x = block(x, training=training)
            features = nn.relu6(self.last(x, training=training)).mean((1, 2))
            return self.head(self.dropout(features, training=training))


class _InvertedResidual(nn.Layer):
    """A 1x1 expansion, a depthwise 3x3 and a linear 1x1, plus the input if the shape stays."""

    def __init__(self, name: str, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__(name)
        hidden = inputs * expansion
        self.is_residual = stride == 1 and inputs == outputs
        with self.building():
            self.expand = NormalizedConv("expand", inputs, hidden, 1) if expansion > 1 else None
            self.depthwise = NormalizedConv("depthwise", hidden, hidden, 3, stride, groups=hidden)
            self.project = NormalizedConv("project", hidden, outputs, 1)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            y = x if self.expand is None else nn.relu6(self.expand(x, training=training))
            y = self.project(nn.relu6(self.depthwise(y, training=training)), training=training)
            return x + y if self.is_residual else y


def _in_eights(channels: float) -> int:
    """The nearest multiple of 8, or the next one if that would lose more than a tenth."""
    return 8 * max(int(channels / 8 + 0.5), math.ceil(0.9 * channels / 8))
