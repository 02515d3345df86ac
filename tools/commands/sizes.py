"""Values for the named sizes, where a command needs numbers and the user gave none."""

from __future__ import annotations

from collections.abc import Mapping

from gradir.ir import Graph
from gradir.ir.binding import batch_names, size_names
from gradir.passes.pipeline import fix_sizes

_OTHER_SIZE = 32  # survives five halvings, as an image's side must in most networks


def example_sizes(graph: Graph, given: Mapping[str, int], *, batch: int) -> dict[str, int]:
    """`given`, with `batch` for the other names on first axes, and a small size for the rest."""
    inputs = fix_sizes(graph, given).inputs
    defaults = dict.fromkeys(size_names(inputs), _OTHER_SIZE)
    return {**given, **defaults, **dict.fromkeys(batch_names(inputs), batch)}
