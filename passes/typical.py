"""The sizes that cost estimates assume for dims that are still dynamic."""

from __future__ import annotations

from gradir.ir import Dim, Graph, ShapeError, Symbolic, Tensor
from gradir.ir.binding import batch_names, size_names
from gradir.ir.dims import Name, substitute

TYPICAL_BATCH = 16
TYPICAL_SIZE = 64


class TypicalSizes:
    """A name on the first axis of an input is taken for a batch size."""

    def __init__(self, graph: Graph) -> None:
        self._batches = batch_names(graph.inputs)

    def of(self, dim: Dim) -> int:
        if not isinstance(dim, Symbolic):
            return dim
        return int(substitute(dim, {name.text: self._of_name(name) for name in dim.names}))

    def _of_name(self, name: Name) -> int:
        if name.span:
            return name.span.typical
        return TYPICAL_BATCH if name.text in self._batches else TYPICAL_SIZE

    def elements(self, tensor: Tensor) -> int:
        return self.of(tensor.size)


def typical_sizes(graph: Graph) -> dict[str, int]:
    """A value for each of the inputs' named sizes."""
    batches = batch_names(graph.inputs)
    return {k: TYPICAL_BATCH if k in batches else TYPICAL_SIZE for k in size_names(graph.inputs)}


def with_typical_sizes(graph: Graph) -> Graph:
    sizes = typical_sizes(graph)
    try:
        return graph.with_sizes(sizes)
    except ShapeError as error:
        cause = f"with the assumed sizes {sizes}, {error.cause}"
        raise ShapeError(cause, hint="give the real ones as sizes=", origin=error.origin) from None
