"""Values for the named sizes, where a command needs numbers and the user gave none."""

from __future__ import annotations

from collections.abc import Mapping

from gradir.ir import Graph
from gradir.ir.dims import names_in
from gradir.passes.pipeline import fix_sizes

_OTHER_SIZE = 32  # survives five halvings, as an image's side must in most networks


def example_sizes(graph: Graph, given: Mapping[str, int], *, batch: int) -> dict[str, int]:
    """`given`, with `batch` for the other names on first axes, and a small size for the rest."""
    shapes = [tensor.shape for tensor in fix_sizes(graph, given).inputs.values()]
    first = names_in(dim for shape in shapes for dim in shape[:1])
    names = sorted(names_in(dim for shape in shapes for dim in shape), key=str)
    return {**given, **{name.text: batch if name in first else _OTHER_SIZE for name in names}}
