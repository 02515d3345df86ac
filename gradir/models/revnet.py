"""Reversible residual networks for small images (Gomez et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict, Unpack

from numpy.typing import DTypeLike

from gradir import nn
from gradir.ir import OptionError, Tensor, scope

_STEM_WIDTH = 32


class RevNet(nn.Layer):
    """NHWC images to logits, through a 3x3 stem and `units[i]` reversible units of `widths[i]`.

    Each stage after the first halves the size. `momentum` is that of the batch norms. Train it
    with `memory="reversible"`.
    """

    def __init__(
        self,
        name: str = "revnet",
        *,
        units: Sequence[int],
        widths: Sequence[int],
        bottleneck: bool = False,
        in_channels: int = 3,
        classes: int = 10,
        dropout_rate: float = 0,
        momentum: float = 0.99,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, seed=seed, dtype=dtype)
        if not units or len(units) != len(widths) or min(units) < 1:
            raise OptionError(f"each stage needs a width and some units, not {widths} and {units}")
        with self.building():
            channels = min(_STEM_WIDTH, widths[0])
            self.stem = nn.Conv2d("stem", in_channels, channels, 3, use_bias=False)
            self.stem_norm = nn.BatchNorm("stem_norm", channels, momentum=momentum)
            layers: list[nn.ReversibleUnit] = []
            for stage, (count, width) in enumerate(zip(units, widths, strict=True), 1):
                for index in range(1, count + 1):
                    with scope("body"):
                        unit = nn.ReversibleUnit(
                            *(f"stage_{stage}/unit_{index}", channels, width),
                            strides=2 if stage > 1 and index == 1 else 1,
                            bottleneck=bottleneck,
                            preactivate=bool(layers),  # the stem ends in a batch norm and a ReLU
                            dropout_rate=dropout_rate,
                            momentum=momentum,
                        )
                    layers.append(unit)
                    channels = width
            self.body = nn.ReversibleSequence("body", layers)
            self.head_norm = nn.BatchNorm("head_norm", channels, momentum=momentum)
            glorot = nn.initializers.glorot_uniform
            self.head = nn.Dense("head", channels, classes, kernel_initializer=glorot)

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            x = nn.relu(self.stem_norm(self.stem(x), training=training))
            x = nn.relu(self.head_norm(self.body(x, training=training), training=training))
            return self.head(x.mean((1, 2)))


class _Options(TypedDict, total=False):
    in_channels: int
    classes: int
    dropout_rate: float
    momentum: float
    seed: int | None
    dtype: DTypeLike | None


class RevNet38(RevNet):
    """Three stages of three basic units."""

    def __init__(self, name: str = "revnet38", **options: Unpack[_Options]) -> None:
        super().__init__(name, units=[3] * 3, widths=[32, 64, 112], **options)


class RevNet110(RevNet):
    """Three stages of nine basic units."""

    def __init__(self, name: str = "revnet110", **options: Unpack[_Options]) -> None:
        super().__init__(name, units=[9] * 3, widths=[32, 64, 128], **options)


class RevNet164(RevNet):
    """Three stages of nine bottleneck units."""

    def __init__(self, name: str = "revnet164", **options: Unpack[_Options]) -> None:
        super().__init__(name, units=[9] * 3, widths=[128, 256, 512], bottleneck=True, **options)
