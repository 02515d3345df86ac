"""The sizes that cost estimates assume for dims that are still dynamic."""

from __future__ import annotations

from gradir.ir import Dim, Graph, Symbolic, Tensor
from gradir.ir.dims import names_in, substitute

TYPICAL_BATCH = 16
TYPICAL_SIZE = 64


class TypicalSizes:
    """A name on the first axis of an input is taken for a batch size."""

    def __init__(self, graph: Graph) -> None:
        self._batches = names_in(dim for x in graph.inputs.values() for dim in x.shape[:1])

    def of(self, dim: Dim) -> int:
        if not isinstance(dim, Symbolic):
            return dim
        sizes = {n.text: TYPICAL_BATCH if n in self._batches else TYPICAL_SIZE for n in dim.names}
        return int(substitute(dim, sizes))

    def elements(self, tensor: Tensor) -> int:
        return self.of(tensor.size)
