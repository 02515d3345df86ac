"""Reversible residual units (Gomez et al., 2017).

Nothing here marks a unit: `training_step(memory="reversible")` finds couplings in the dataflow.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from numpy.typing import DTypeLike

from gradir import ops
from gradir.ir import OptionError, ShapeError, Tensor, TensorLike, scope
from gradir.ir.options import require_count
from gradir.nn.activations import relu
from gradir.nn.formats import Format, PerAxis
from gradir.nn.layers.base import Layer
from gradir.nn.layers.linear import Conv2d
from gradir.nn.layers.regularizing import BatchNorm, Dropout
from gradir.nn.pooling import avg_pool
from gradir.ops.slicing import replace_at

_FORMATS = {1: "NCHW", 3: "NHWC", -1: "NHWC"}


def downsample(x: TensorLike, filters: int, strides: PerAxis, axis: int = 3) -> Tensor:
    """Average images over windows the size of `strides`, and add zero channels up to `filters`.

    `axis` is that of the channels, 1 or 3. The zeros go on both sides, and an odd one goes last.
    """
    x = ops.as_tensor(x)
    if axis not in _FORMATS:
        raise OptionError(f"the channel axis must be 1 or 3, not {axis!r}")
    form = Format.of(x, _FORMATS[axis], ranks=[4])
    steps = form.per_axis("strides", strides)
    missing = require_count("filters", filters) - int(x.shape[axis])
    if missing < 0:
        raise ShapeError(f"cannot downsample {x.type} to {filters} channels: it has more")
    if max(steps) > 1:
        x = avg_pool(x, steps, steps, "VALID", _FORMATS[axis])
    zeros = (missing // 2, missing - missing // 2)
    return ops.pad(x, replace_at([(0, 0)] * 4, form.channel_axis, zeros))


class Branch(Protocol):
    def __call__(self, x: Tensor, /, *, training: bool) -> Tensor: ...


class Coupling(Layer):
    """`y1 = x1 + f(x2)` and `y2 = x2 + g(y1)`, for any layers `f` and `g` that keep the shape."""

    def __init__(self, name: str, f: Branch, g: Branch) -> None:
        super().__init__(name)
        self.f, self.g = f, g

    def __call__(self, x1: Tensor, x2: Tensor, *, training: bool) -> tuple[Tensor, Tensor]:
        with scope(self.name):
            y1 = self._join(self._shortcut(0, x1), self.f(x2, training=training))
            return y1, self._join(self._shortcut(1, x2), self.g(y1, training=training))

    def inverse(self, y1: Tensor, y2: Tensor) -> tuple[Tensor, Tensor]:
        """The halves that give `y1` and `y2` in inference."""
        with scope(self.name):
            x2 = y2 - self.g(y1, training=False)
            return y1 - self.f(x2, training=False), x2

    def _shortcut(self, half: int, x: Tensor) -> Tensor:
        return x

    def _join(self, skipped: Tensor, branch: Tensor) -> Tensor:
        if skipped.shape != branch.shape:
            raise ShapeError(
                f"the shortcut gives {skipped.type}, but the branch beside it {branch.type}",
                hint="a branch must keep its half's shape, and a stride must divide the size",
            )
        return skipped + branch


class ReversibleUnit(Coupling):
    """RevNet's unit for NHWC halves, of which both together have `in_channels`.

    Each branch is two 3x3 convolutions or, with `bottleneck`, a 1x1, a 3x3 at a quarter of the
    width, and a 1x1. Batch norm and ReLU precede each, except the first without `preactivate`.
    `dropout_rate` applies before a branch's last convolution. A unit that changes the shape cannot
    be inverted: its shortcuts are `downsample`, or 1x1 convolutions in a bottleneck.
    """

    def __init__(
        self,
        name: str,
        in_channels: int,
        out_channels: int,
        *,
        strides: PerAxis = 1,
        bottleneck: bool = False,
        preactivate: bool = True,
        dropout_rate: float = 0,
        momentum: float = 0.99,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        Layer.__init__(self, name, seed=seed, dtype=dtype)
        old = _share("in_channels", in_channels, 2)
        self._half = new = _share("out_channels", out_channels, 2)
        self._strides = Format.named("NHWC", 4).per_axis("strides", strides)
        self._keeps_shape = old == new and max(self._strides) == 1
        convolutions = [(new, 3), (new, 3)]
        if bottleneck:
            narrow = _share("a bottleneck's out_channels", out_channels, 8)
            convolutions = [(narrow, 1), (narrow, 3), (new, 1)]
        with self.building():
            self.f = _Branch(
                "f", old, convolutions, self._strides, preactivate, dropout_rate, momentum
            )
            self.g = _Branch("g", new, convolutions, 1, True, dropout_rate, momentum)
            self.projections = [
                Conv2d(f"shortcut_{half}", old, new, 1, strides=strides, use_bias=False)
                for half in ((1, 2) if bottleneck and not self._keeps_shape else ())
            ]

    def inverse(self, y1: Tensor, y2: Tensor) -> tuple[Tensor, Tensor]:
        if not self._keeps_shape:
            raise ShapeError(f"{self.name!r} changes the shape, so it cannot be inverted")
        return super().inverse(y1, y2)

    def _shortcut(self, half: int, x: Tensor) -> Tensor:
        if self.projections:
            return self.projections[half](x)
        return x if self._keeps_shape else downsample(x, self._half, self._strides)


class ReversibleSequence(Layer):
    """Splits `axis` into halves, sends them through the `units` in turn, and joins them again."""

    def __init__(self, name: str, units: Iterable[Coupling], *, axis: int = -1) -> None:
        super().__init__(name)
        self.units, self.axis = list(units), axis

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            x1, x2 = ops.split(x, 2, self.axis)
            for unit in self.units:
                x1, x2 = unit(x1, x2, training=training)
            return ops.concatenate([x1, x2], self.axis)

    def inverse(self, y: Tensor) -> Tensor:
        """The tensor that gives `y` in inference."""
        with scope(self.name):
            y1, y2 = ops.split(y, 2, self.axis)
            for unit in reversed(self.units):
                y1, y2 = unit.inverse(y1, y2)
            return ops.concatenate([y1, y2], self.axis)


class _Branch(Layer):
    """Convolutions, given as (channels, kernel size), of which the first has the strides."""

    def __init__(
        self,
        name: str,
        channels: int,
        convolutions: Sequence[tuple[int, int]],
        strides: PerAxis,
        preactivate: bool,
        dropout_rate: float,
        momentum: float,
    ) -> None:
        super().__init__(name)
        self.stages: list[tuple[BatchNorm | None, Conv2d]] = []
        with self.building():
            self.dropout = Dropout("dropout", dropout_rate)
            for index, (width, size) in enumerate(convolutions, 1):
                norm = BatchNorm(f"norm_{index}", channels, momentum=momentum)
                conv = Conv2d(
                    f"conv_{index}", channels, width, size, strides=strides, use_bias=False
                )
                self.stages.append((norm if preactivate or index > 1 else None, conv))
                channels, strides = width, 1

    def __call__(self, x: Tensor, *, training: bool) -> Tensor:
        with scope(self.name):
            for index, (norm, conv) in enumerate(self.stages, 1):
                if norm:
                    x = relu(norm(x, training=training))
                x = conv(self.dropout(x, training=training) if index == len(self.stages) else x)
            return x


def _share(what: str, channels: int, parts: int) -> int:
    if require_count(what, channels) % parts:
        raise OptionError(f"{what} must be a multiple of {parts}, not {channels}")
    return channels // parts
