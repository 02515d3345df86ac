"""Prepares a graph for a dynamic plan, in which each size that varies is known to lie in a span."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from gradir.ir import Dim, Graph, Op, ShapeError, Symbolic, TensorType
from gradir.ir.dims import Name, PositivePart, Span, atoms_in, dim_of, evaluate_dim, substitute
from gradir.ir.traversal import nested_nodes

_SIZES_TRIED = 1 << 13
Application: TypeAlias = tuple[Op, tuple[TensorType, ...]]
"""An op, and the types of its operands."""


class Formulas:
    """What a graph makes of its named sizes."""

    def __init__(self, graph: Graph) -> None:
        nodes = list(nested_nodes(graph.nodes))
        axes = _symbolic(dim for node in nodes for y in node.outputs for dim in y.shape)
        atoms = atoms_in(axes | _symbolic(dim for node in nodes for dim in node.op.dims))
        self._conditions = {dim - 1 for dim in axes}
        """A plan is for sizes at which each of these keeps its sign."""
        self._conditions |= {atom.operand for atom in atoms if isinstance(atom, PositivePart)}
        self._applications = {
            (node.op, tuple(x.type for x in node.inputs))
            for node in nodes
            if node.op.size_names or not all(x.type.is_static for x in node.inputs)
        }

    def misfits(self, sizes: Mapping[str, Dim]) -> set[Application]:
        """What refuses these sizes. It is faster than `with_sizes`, as layers repeat each other."""
        refusing = set()
        for op, types in self._applications:
            try:
                fixed = (t.with_shape(substitute(dim, sizes) for dim in t.shape) for t in types)
                op.with_sizes(sizes).infer(*fixed)
            except ShapeError:
                refusing.add((op, types))
        return refusing

    def with_spans(
        self,
        sizes: Mapping[str, int],
        tied: Mapping[str, str],
        bounds: Mapping[str, tuple[int, int]],
    ) -> dict[str, Dim]:
        """`sizes`, with each name of `tied` replaced by that name's span around its value.

        `bounds` has the typical value and the limit of each. A span also ends where an axis
        becomes empty, or a minimum or maximum takes its other operand, so a plan has neither case.
        """
        dims: dict[str, Dim] = dict(sizes)
        named = dims | {name: dim_of(Name(first)) for name, first in tied.items()}
        conditions = _symbolic(substitute(dim, named) for dim in self._conditions)
        for name, (typical, limit) in bounds.items():
            own = [dim for dim in conditions if dim.names == {Name(name)} and _is_threshold(dim)]
            least, most = _same_signs(own, name, sizes[name], limit)
            if least < most:
                span = Span(least, min(max(typical, least), most), most)
                dims[name] = dim_of(Name(name, least, span=span))
        return dims | {name: dims[first] for name, first in tied.items()}


@lru_cache(maxsize=1024)
def _is_threshold(dim: Symbolic) -> bool:
    """Whether its sign changes at most once. That of `t % 8 - 1` would cut out endless spans."""
    (name,) = dim.names
    signs = evaluate_dim(dim, {name.text: np.arange(1, _SIZES_TRIED)}) >= 0
    return bool(np.count_nonzero(np.diff(signs)) <= 1)


def _same_signs(dims: Sequence[Dim], name: str, size: int, limit: int) -> tuple[int, int]:
    """The least and the greatest value around `size`, from 1 to `limit`, with the same signs."""

    def differs(other: int) -> bool:
        values = ([evaluate_dim(dim, {name: n}) >= 0 for dim in dims] for n in (size, other))
        return next(values) != next(values)

    below = bisect_left(range(size, 0, -1), True, key=differs)
    above = bisect_left(range(size, limit + 1), True, key=differs)
    return size - below + 1, size + above - 1


def _symbolic(dims: Iterable[Dim]) -> set[Symbolic]:
    return {dim for dim in dims if isinstance(dim, Symbolic)}
