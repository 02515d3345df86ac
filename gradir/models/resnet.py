"""Residual networks for small images (He et al., 2016)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict, Unpack

from numpy.typing import DTypeLike

from gradir import nn
from gradir.ir import OptionError, Tensor, scope


class ResNet(nn.Layer):
    """NHWC images to logits, through a 3x3 stem and `blocks[i]` basic blocks of `widths[i]`.

    Each stage after the first halves the size. Padding is symmetric, as in PyTorch's models.
    """

    def __init__(
        self,
        name: str = "resnet",
        *,
        blocks: Sequence[int],
        widths: Sequence[int],
        in_channels: int = 3,
        classes: int = 10,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        if not blocks or len(blocks) != len(widths) or min(blocks) < 1:
            raise OptionError(
                f"each stage needs a width and some blocks, not {widths} and {blocks}"
            )
        with self.building():
            self.stem = _NormalizedConv("stem", in_channels, widths[0], 3, 1)
            self.blocks: list[_Block] = []
            channels = widths[0]
            for stage, (count, width) in enumerate(zip(blocks, widths, strict=True), 1):
                for index in range(1, count + 1):
                    stride = 2 if stage > 1 and index == 1 else 1
                    block = _Block(f"stage_{stage}/block_{index}", channels, width, stride)
                    self.blocks.append(block)
                    channels = width
            glorot = nn.initializers.glorot_uniform
            self.head = nn.Dense("head", channels, classes, kernel_initializer=glorot)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            x = nn.relu(self.stem(x, training=training))
            for block in self.blocks:
                x = block(x, training=training)
            return self.head(x.mean((1, 2)))


class _Options(TypedDict, total=False):
    in_channels: int
    classes: int
    seed: int | None
    dtype: DTypeLike | None


class ResNet18(ResNet):
    """Four stages of two blocks, which start at `width` channels and double."""

    def __init__(
        self, name: str = "resnet18", *, width: int = 64, **options: Unpack[_Options]
    ) -> None:
        super().__init__(name, blocks=[2] * 4, widths=[width << i for i in range(4)], **options)


class ResNet20(ResNet):
    """Three stages of three blocks, which start at `width` channels and double."""

    def __init__(
        self, name: str = "resnet20", *, width: int = 16, **options: Unpack[_Options]
    ) -> None:
        super().__init__(name, blocks=[3] * 3, widths=[width << i for i in range(3)], **options)


class _NormalizedConv(nn.Layer):
    def __init__(self, name: str, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__(name)
        with self.building():
            self.conv = nn.Conv2d(
                "conv", inputs, outputs, size, strides=stride, padding=size // 2, use_bias=False
            )
            self.norm = nn.BatchNorm("norm", outputs, momentum=0.9, epsilon=1e-5)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            return self.norm(self.conv(x), training=training)


class _Block(nn.Layer):
    """Two 3x3 convolutions beside a shortcut, which is a 1x1 convolution if the shape changes."""

    def __init__(self, name: str, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(name)
        with self.building():
            self.first = _NormalizedConv("first", inputs, outputs, 3, stride)
            self.second = _NormalizedConv("second", outputs, outputs, 3, 1)
            self.shortcut = None
            if stride != 1 or inputs != outputs:
                self.shortcut = _NormalizedConv("shortcut", inputs, outputs, 1, stride)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            y = self.second(nn.relu(self.first(x, training=training)), training=training)
            skipped = x if self.shortcut is None else self.shortcut(x, training=training)
            return nn.relu(y + skipped)
