"""SegNet-Basic, for semantic segmentation (Badrinarayanan, Kendall and Cipolla, 2017)."""

from __future__ import annotations

from numpy.typing import DTypeLike

from gradir import nn
from gradir.ir import Tensor, scope

_STAGES = range(1, 5)


class SegNetBasic(nn.Layer):
    """NHWC images of any size to logits for each pixel.

    Four encoder stages halve the size. Four decoder stages undo that, by putting each value back
    where the encoder's maximum was.
    """

    def __init__(
        self,
        name: str = "segnet",
        *,
        in_channels: int = 3,
        classes: int = 11,
        width: int = 64,
        kernel_size: int = 7,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        with self.building():
            self.encoder = [
                _Stage(f"encoder_{i}", width if i > 1 else in_channels, width, kernel_size)
                for i in _STAGES
            ]
            self.decoder = [_Stage(f"decoder_{i}", width, width, kernel_size) for i in _STAGES]
            self.classifier = nn.Conv2d("classifier", width, classes, 1)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            x = nn.local_response_normalization(x, 2, bias=1, alpha=2e-5, beta=0.75)
            pools = []
            for stage in self.encoder:
                with scope(stage.name):
                    features = nn.relu(stage(x, training=training))
                    x, argmax = nn.max_pool_with_argmax(features, 2, 2, "SAME")
                pools.append((argmax, features.shape))
            for stage in reversed(self.decoder):
                with scope(stage.name):
                    x = stage(nn.max_unpool(x, *pools.pop()), training=training)
            return self.classifier(x)


class _Stage(nn.Layer):
    """A convolution and batch normalisation. The caller opens the scope, to pool in it too."""

    def __init__(self, name: str, inputs: int, outputs: int, kernel_size: int) -> None:
        super().__init__(name)
        with self.building():
            self.conv = nn.Conv2d("conv", inputs, outputs, kernel_size, use_bias=False)
            self.norm = nn.BatchNorm("norm", outputs, momentum=0.9, epsilon=2e-5)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        return self.norm(self.conv(x), training=training)
