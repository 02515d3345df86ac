"""DeepLabV3, for semantic segmentation (Chen, Papandreou, Schroff and Adam, 2017)."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import DTypeLike

from gradir import nn, ops
from gradir.ir import Tensor, require_choice, scope
from gradir.ir.options import require_count
from gradir.models.blocks import (
    BasicBlock,
    Bottleneck,
    NormalizedConv,
    ResidualBlock,
    residual_stages,
)

_BACKBONES: dict[int, tuple[type[ResidualBlock], list[int]]] = {
    18: (BasicBlock, [2, 2, 2, 2]),
    34: (BasicBlock, [3, 4, 6, 3]),
    50: (Bottleneck, [3, 4, 6, 3]),
    101: (Bottleneck, [3, 4, 23, 3]),
    152: (Bottleneck, [3, 8, 36, 3]),
}
_ATROUS_STAGES = {8: 2, 16: 1, 32: 0}  # by output stride
_REACHES = (96, 192, 288)  # of the pyramid's outer taps, in pixels of the image


class DeepLabV3(nn.Layer):
    """NHWC images of any size to logits for each pixel, by an atrous ResNet and pyramid pooling.

    The ResNet has `depth` layers, starts at `width` channels, and shrinks the image by
    `output_stride`. The head has 4 * `width` channels, and an atrous branch for each of `rates`:
    by default 12, 24 and 36 at an output stride of 8, and half of that at 16.
    """

    def __init__(
        self,
        name: str = "deeplab",
        *,
        depth: int = 50,
        output_stride: int = 8,
        rates: Sequence[int] | None = None,
        width: int = 64,
        in_channels: int = 3,
        classes: int = 21,
        dropout_rate: float = 0.5,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        require_choice("depth", depth, _BACKBONES)
        require_choice("output_stride", output_stride, _ATROUS_STAGES)
        head_width = 4 * require_count("width", width)
        if rates is None:
            rates = [reach // output_stride for reach in _REACHES]
        with self.building():
            self.backbone = _AtrousResNet("backbone", in_channels, width, depth, output_stride)
            self.aspp = _PyramidPooling("aspp", self.backbone.out_channels, head_width, rates)
            self.dropout = nn.Dropout("dropout", dropout_rate)
            self.refine = NormalizedConv("refine", head_width, head_width, 3)
            glorot = nn.initializers.glorot_uniform
            self.head = nn.Conv2d("head", head_width, classes, 1, kernel_initializer=glorot)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            y = self.aspp(self.backbone(x, training=training), training=training)
            y = nn.relu(self.refine(self.dropout(y, training=training), training=training))
            return nn.resize(self.head(y), x.shape[1:3])


class _AtrousResNet(nn.Layer):
    """A ResNet for large images without its classifier, whose last strides are atrous rates."""

    def __init__(self, name: str, inputs: int, width: int, depth: int, output_stride: int) -> None:
        super().__init__(name)
        kind, counts = _BACKBONES[depth]
        widths = [width << stage for stage in range(len(counts))]
        with self.building():
            self.stem = NormalizedConv("stem", inputs, width, 7, 2)
            self.blocks = residual_stages(kind, counts, widths, _ATROUS_STAGES[output_stride])
        self.out_channels = self.blocks[-1].out_channels

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            x = nn.relu(self.stem(x, training=training))
            x = nn.max_pool(x, 3, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])
            for block in self.blocks:
                x = block(x, training=training)
            return x


class _PyramidPooling(nn.Layer):
    """Atrous spatial pyramid pooling: a 1x1 branch, atrous ones and the image's mean, joined."""

    def __init__(self, name: str, inputs: int, width: int, rates: Sequence[int]) -> None:
        super().__init__(name)
        with self.building():
            self.branches = [NormalizedConv("point", inputs, width, 1)] + [
                NormalizedConv(f"atrous_{i}", inputs, width, 3, rate=require_count("a rate", rate))
                for i, rate in enumerate(rates, 1)
            ]
            self.image = NormalizedConv("image", inputs, width, 1)
            self.project = NormalizedConv("project", (len(self.branches) + 1) * width, width, 1)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            parts = [nn.relu(branch(x, training=training)) for branch in self.branches]
            pooled = nn.relu(self.image(x.mean((1, 2), keepdims=True), training=training))
            joined = ops.concatenate([*parts, ops.broadcast_to(pooled, parts[0].shape)], -1)
            return nn.relu(self.project(joined, training=training))
