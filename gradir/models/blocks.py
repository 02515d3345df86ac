"""The parts that the ResNets, DeepLab and MobileNet share. Padding is symmetric, as in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from gradir import nn
from gradir.ir import Tensor, scope


class NormalizedConv(nn.Layer):
    """A convolution without a bias, and batch normalisation."""

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        rate: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__(name)
        with self.building():
            self.conv = nn.Conv2d(
                "conv",
                inputs,
                outputs,
                size,
                strides=stride,
                rate=rate,
                padding=size // 2 * rate,
                groups=groups,
                use_bias=False,
            )
            self.norm = nn.BatchNorm("norm", outputs, momentum=0.9, epsilon=1e-5)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            return self.norm(self.conv(x), training=training)


class ResidualBlock(nn.Layer):
    """Convolutions beside a shortcut, which is a 1x1 convolution if the shape changes.

    `rates` are the atrous rates up to the place of the stride, and after it.
    """

    expansion: ClassVar[int]
    """The block's channels, as a multiple of its width."""

    def __init__(
        self, name: str, inputs: int, width: int, stride: int, rates: tuple[int, int]
    ) -> None:
        super().__init__(name)
        self.out_channels = width * self.expansion
        with self.building():
            self.branch = self._make_branch(inputs, width, stride, rates)
            self.shortcut = None
            if stride != 1 or inputs != self.out_channels:
                self.shortcut = NormalizedConv("shortcut", inputs, self.out_channels, 1, stride)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            y = x
            for conv in self.branch[:-1]:
                y = nn.relu(conv(y, training=training))
            y = self.branch[-1](y, training=training)
            skipped = x if self.shortcut is None else self.shortcut(x, training=training)
            return nn.relu(y + skipped)

    def _make_branch(
        self, inputs: int, width: int, stride: int, rates: tuple[int, int]
    ) -> list[NormalizedConv]:
        raise NotImplementedError


class BasicBlock(ResidualBlock):
    """Two 3x3 convolutions."""

    expansion = 1

    def _make_branch(
        self, inputs: int, width: int, stride: int, rates: tuple[int, int]
    ) -> list[NormalizedConv]:
        return [
            NormalizedConv("first", inputs, width, 3, stride, rate=rates[0]),
            NormalizedConv("second", width, width, 3, rate=rates[1]),
        ]


class Bottleneck(ResidualBlock):
    """A 3x3 convolution, which has the stride, between two 1x1 convolutions."""

    expansion = 4

    def _make_branch(
        self, inputs: int, width: int, stride: int, rates: tuple[int, int]
    ) -> list[NormalizedConv]:
        return [
            NormalizedConv("first", inputs, width, 1),
            NormalizedConv("second", width, width, 3, stride, rate=rates[0]),
            NormalizedConv("third", width, self.out_channels, 1),
        ]


def residual_stages(
    kind: type[ResidualBlock], counts: Sequence[int], widths: Sequence[int], atrous_stages: int = 0
) -> list[ResidualBlock]:
    """The blocks that follow a stem of `widths[0]` channels.

    Each stage after the first halves the size, but the last `atrous_stages` double the rate
    instead. They compute the same features, at the pixels that a stride would skip too.
    """
    blocks, channels, rate = [], widths[0], 1
    for stage, (count, width) in enumerate(zip(counts, widths, strict=True), 1):
        for index in range(1, count + 1):
            factor = 2 if stage > 1 and index == 1 else 1
            is_atrous = stage > len(counts) - atrous_stages
            stride, next_rate = (1, rate * factor) if is_atrous else (factor, rate)
            block = kind(f"stage_{stage}/block_{index}", channels, width, stride, (rate, next_rate))
            blocks.append(block)
            channels, rate = block.out_channels, next_rate
    return blocks
