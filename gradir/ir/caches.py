"""Key-value caches: inputs with an axis that may have the size 0, and that need not be fed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gradir.ir.dims import Dim, Symbolic, static_shape
from gradir.ir.op import Op
from gradir.ir.rewrite import substitute_tensors
from gradir.ir.tensor import Tensor
from gradir.ir.types import Array, TensorType

if TYPE_CHECKING:
    from gradir.ir.graph import Graph


@dataclass(frozen=True)
class Empty(Op):
    """A tensor without elements. Export writes every such tensor by itself."""

    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def evaluate(self) -> Array:
        return np.zeros(static_shape(self.type.shape), self.type.dtype)


def cache_inputs(inputs: Mapping[str, Tensor]) -> list[str]:
    """The names of the inputs that are caches."""
    return [name for name, x in inputs.items() if cache_lengths(x)]


def cache_lengths(*inputs: Tensor) -> list[str]:
    """Their named sizes that may be 0."""
    names = (dim.name for x in inputs for dim in x.shape if isinstance(dim, Symbolic))
    return [name.text for name in names if name and name.least == 0]


def without_caches(graph: Graph) -> Graph:
    """`graph` with its caches empty, and no longer among its inputs."""
    if not (caches := cache_inputs(graph.inputs)):
        return graph
    sizes: dict[str, Dim] = {
        text: 0 for name in caches for text in cache_lengths(graph.inputs[name])
    }
    sized = graph.with_sizes(sizes | _length_of_mask(graph.inputs))
    empty = {sized.inputs[name]: Empty(sized.inputs[name].type)() for name in caches}
    roots = [*sized.results, *sized.binders.values()]
    new = dict(zip(roots, substitute_tensors(roots, empty), strict=True))
    kept = [x for x in sized.inputs.values() if x not in empty]
    return sized.replace(mapping=lambda x: new.get(x, x), inputs=kept)


def _length_of_mask(inputs: Mapping[str, Tensor]) -> dict[str, Dim]:
    """A mask covers the past and the new tokens, and so has a size with a name of its own."""
    match inputs.get("attention_mask"), inputs.get("input_ids"):
        case Tensor(shape=[_, Symbolic(name=name)]), Tensor(shape=[_, length]) if name:
            return {name.text: length}
    return {}
