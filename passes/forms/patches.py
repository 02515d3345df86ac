"""All the patches that a window meets, as one matrix."""

from __future__ import annotations

from dataclasses import dataclass

from gradir import ops
from gradir.ir import Composite, Tensor, TensorType, product
from gradir.ops.gather import Take
from gradir.ops.slicing import Slice, pad_or_crop
from gradir.ops.window import Window


@dataclass(frozen=True)
class Patches(Composite):
    """From (C, *space, N) to (C * taps, output pixels * N)."""

    window: Window

    def infer(self, x: TensorType) -> TensorType:
        channels, *size, batch = x.shape
        pixels = product(self.window.output_size(tuple(size)))
        return x.with_shape((channels * product(self.window.kernel), pixels * batch))

    def expand(self, x: Tensor) -> Tensor:
        window = self.window
        padded = pad_or_crop(x, [(0, 0), *window.pads, (0, 0)])
        channels, *size, batch = padded.shape
        shape, output_size = self.infer(x.type).shape, window.output_size(x.shape[1:-1])
        if max(window.kernel) == 1:
            cut = Slice((0,) * x.ndim, (channels, *output_size, batch), (1, *window.strides, 1))
            return cut(padded).reshape(shape)
        # The flat position of each tap, and of each output pixel's first tap, in the padded image.
        positions, origin = ops.arange(product(size)).reshape(size), (0,) * window.ndim
        taps = Slice(origin, window.kernel, window.dilations)(positions)
        corners = Slice(origin, output_size, window.strides)(positions)
        cells = taps.reshape(-1, 1) + corners.reshape(-1)
        patches = Take(1)(padded.reshape(channels, product(size), batch), cells)
        return patches.reshape(shape)
