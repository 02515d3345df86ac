"""A convolution as the cost model and the tuner see it: alone, and with all its sizes fixed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir import ops
from gradir.ir import FLOAT32, DType, Graph, Shape, Tensor, Variable
from gradir.ir.types import io_dtype
from gradir.ops.blocking import Blocking, Reblock
from gradir.passes.forms.forms import (
    Form,
    from_pixel_major,
    from_taps_first,
    to_pixel_major,
    to_taps_first,
)
from gradir.passes.forms.geometry import Geometry, Part
from gradir.passes.simplification import simplify


@dataclass(frozen=True)
class Problem:
    geometry: Geometry
    results: tuple[Part, ...]
    """Which ops of the trio the graph has."""
    has_fixed_filter: bool
    dtype: DType = FLOAT32

    def probe(self, form: Form) -> Graph:
        """These ops in `form`, with the images in the layout that it likes."""
        known = {part: self._operand(part, form) for part in Part}
        outputs = {}
        for result in self.results:
            others = {part: x for part, x in known.items() if part is not result}
            y = form.build(self.geometry, result, others)
            if result is Part.FILTER:
                y = to_taps_first(y)
            elif form.is_pixel_major:
                y = to_pixel_major(y)
            outputs[f"new {result.value}"] = y.astype(io_dtype(self.dtype))
        return simplify(Graph(outputs))

    def blocking_probe(self, part: Part) -> Graph:
        """The conversion of one image of a dilated convolution into space-to-batch form."""
        x, blocking = self._input(part, self.geometry.shape(part)), self.geometry.blocking(part)
        plain, space = Blocking.plain(x.ndim - 2), tuple(range(2, x.ndim))
        return Graph(
            {
                "blocked": Reblock(plain, blocking, x.shape[2:], space, 0)(x).astype(
                    io_dtype(self.dtype)
                )
            }
        )

    def _input(self, part: Part, shape: Shape) -> Tensor:
        return ops.input(part.value, shape, io_dtype(self.dtype)).astype(self.dtype)

    def _operand(self, part: Part, form: Form) -> Tensor:
        first, second, *space = shape = self.geometry.shape(part)
        if part is not Part.FILTER:
            if form.is_pixel_major:
                return from_pixel_major(self._input(part, (*space, first, second)))
            return self._input(part, shape)
        if self.has_fixed_filter:
            ones = np.broadcast_to(np.ones((), self.dtype), tuple(map(int, shape)))
            return Variable(part.value, ones, trainable=False)()
        return from_taps_first(self._input(part, (*space, second, first)))
