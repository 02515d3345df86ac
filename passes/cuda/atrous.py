"""Chooses between cuDNN's dilated convolutions and its plain ones in space-to-batch form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from gradir import ops
from gradir.ir import DType, Graph, Node, rewrite
from gradir.passes import simplification
from gradir.passes.cuda.convolutions import convolve_in_cudnn
from gradir.passes.cuda.ops import channels_first, channels_last
from gradir.passes.forms.choice import Timer
from gradir.passes.forms.geometry import Geometry, Part, result_part
from gradir.passes.report import note
from gradir.passes.typical import TypicalSizes

_LEAST_GAIN = 0.9
"""The kernels around a convolution move its pixels almost for free, but not quite."""


@dataclass(frozen=True)
class TimedBlocking:
    """Blocks the convolutions that are measured to gain. Without a timer, all stay dilated."""

    timer: Timer | None

    def worth_blocking(self, graph: Graph, dilated: Collection[Node]) -> list[Node]:
        if self.timer is None:
            note("left dilated: cuDNN runs that form, and only tuning tries the other")
            return []
        sizes, chosen = TypicalSizes(graph), []
        alike: dict[tuple[Geometry, DType], list[Node]] = defaultdict(list)
        for node in dilated:
            alike[Geometry.of(node).at_typical_sizes(sizes), node.outputs[0].dtype].append(node)
        for (geometry, dtype), nodes in alike.items():
            results = [part for part in Part if part in map(result_part, nodes)]
            forms = geometry.blocked(geometry.blocking), geometry
            blocked, plain = (self.timer(_probe(form, dtype, results)) for form in forms)
            note(f"{geometry}: space-to-batch takes {blocked / plain:.2f} of the time, measured")
            chosen += nodes if blocked < _LEAST_GAIN * plain else []
        return chosen


def _probe(geometry: Geometry, dtype: DType, results: Collection[Part]) -> Graph:
    """These ops of the trio alone, in cuDNN's layout."""
    known = {}
    for part in Part:
        first, channels, *space = geometry.shape(part)
        known[part] = channels_first(ops.input(part.value, (first, *space, channels), dtype))
    outputs = {f"new {part.value}": channels_last(geometry.apply(part, known)) for part in results}
    return rewrite(Graph(outputs), (convolve_in_cudnn, *simplification.RULES))
