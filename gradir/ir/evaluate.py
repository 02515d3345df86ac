"""NumPy evaluation, for constant folding and gradient checks. It is not an execution engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir.binding import bind
from gradir.ir.leaves import placeholder
from gradir.ir.tensor import Node, Tensor
from gradir.ir.traversal import upstream
from gradir.ir.types import BFLOAT16, FLOAT32, Array, type_of_array

if TYPE_CHECKING:
    from gradir.ir.graph import Graph


def evaluate(graph: Graph, feeds: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
    """The outputs of `graph`. State is read, not updated."""
    arrays, sizes = bind(graph.inputs, feeds or {})
    known = {graph.inputs[name]: array for name, array in arrays.items()}
    values = evaluate_tensors(list(graph.outputs.values()), known, sizes)
    return dict(zip(graph.outputs, values, strict=True))


def evaluate_tensors(
    results: Sequence[Tensor], known: Mapping[Tensor, Array], sizes: Mapping[str, int] | None = None
) -> list[Array]:
    """The values of `results`, given those of any tensors upstream and of the named sizes."""
    nodes = upstream(results, stop=known)
    readers = Counter([*results, *(operand for node in nodes for operand in node.inputs)])
    values = dict(known)
    for node in nodes:
        outputs = evaluate_node(node, [values[operand] for operand in node.inputs], sizes)
        for tensor, value in zip(node.outputs, outputs, strict=True):
            values.setdefault(tensor, value)
        for operand in node.inputs:
            readers[operand] -= 1
            if not readers[operand]:
                del values[operand]
    return [values[tensor] for tensor in results]


def evaluate_node(
    node: Node, operands: Sequence[Array], sizes: Mapping[str, int] | None = None
) -> list[Array]:
    op = node.op.with_sizes(sizes) if sizes else node.op
    if not op.bodies:  # NumPy would round every partial sum to bfloat16
        operands = [x.astype(FLOAT32) if x.dtype == BFLOAT16 else x for x in operands]
    with np.errstate(all="ignore"):
        result = op.evaluate(*operands)
        values = result if isinstance(result, tuple) else (result,)
        return [np.asarray(v, t.dtype) for v, t in zip(values, node.outputs, strict=True)]


def evaluate_function(build: Callable[..., Tensor], *operands: Array) -> Array:
    """The value of the tensor that `build` makes from tensors standing for `operands`."""
    inputs = [placeholder(type_of_array(operand)) for operand in operands]
    return evaluate_tensors([build(*inputs)], dict(zip(inputs, operands, strict=True)))[0]
