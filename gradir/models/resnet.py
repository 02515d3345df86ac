"""Residual networks for small images (He et al., 2016)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict, Unpack

from numpy.typing import DTypeLike

from gradir import nn
from gradir.ir import OptionError, Tensor, scope
from gradir.models.blocks import BasicBlock, NormalizedConv, residual_stages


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
            self.stem = NormalizedConv("stem", in_channels, widths[0], 3)
            self.blocks = residual_stages(BasicBlock, blocks, widths)
            glorot = nn.initializers.glorot_uniform
            self.head = nn.Dense("head", widths[-1], classes, kernel_initializer=glorot)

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
