"""Values for the named sizes, where a command needs numbers and the user gave none."""

from __future__ import annotations

from collections.abc import Mapping

from gradir.ir import Graph, ShapeError
from gradir.ir.binding import batch_names, size_names
from gradir.ir.caches import cache_lengths
from gradir.ir.errors import FeedError
from gradir.passes.pipeline import fix_sizes

OTHER_SIZE = 32  # survives five halvings, as an image's side must in most networks


def example_sizes(
    graph: Graph, given: Mapping[str, int], *, batch: int, takes_data: bool = False
) -> dict[str, int]:
    """`given`, with `batch` for the other names on first axes, and a small size for the rest.

    Key-value caches are empty.
    """
    graph = fix_sizes(graph, given)
    assumed = dict.fromkeys(size_names(graph.inputs), OTHER_SIZE)
    assumed |= dict.fromkeys(batch_names(graph.inputs), batch)
    assumed |= dict.fromkeys(cache_lengths(*graph.inputs.values()), 0)
    try:
        graph.with_sizes(assumed)
    except ShapeError as error:
        listed = " ".join(f"{name}={size}" for name, size in assumed.items())
        hint = "give the real sizes with --size NAME=N" + ", or inputs with --data" * takes_data
        cause = f"with the assumed sizes {listed}, {error.cause}"
        raise FeedError(cause, hint=hint, origin=error.origin) from None
    return {**given, **assumed}
