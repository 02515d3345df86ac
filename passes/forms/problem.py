"""A convolution as the cost model and the tuner see it: alone, and with all its sizes fixed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir import ops
from gradir.ir import Graph, Tensor, Variable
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
            outputs[f"new {result.value}"] = y
        return simplify(Graph(outputs))

    def _operand(self, part: Part, form: Form) -> Tensor:
        first, second, *space = shape = self.geometry.shape(part)
        if part is not Part.FILTER:
            if form.is_pixel_major:
                return from_pixel_major(ops.input(part.value, (*space, first, second)))
            return ops.input(part.value, shape)
        if self.has_fixed_filter:
            ones = np.broadcast_to(np.float32(1), tuple(map(int, shape)))
            return Variable(part.value, ones, trainable=False)()
        return from_taps_first(ops.input(part.value, (*space, second, first)))
