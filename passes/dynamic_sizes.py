"""Prepares a graph for a dynamic plan, in which each size that varies is known to lie in a span."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

from gradir.ir import Dim, Graph, ShapeError, Symbolic
from gradir.ir.dims import Name, PositivePart, Span, atoms_in, dim_of, evaluate_dim, substitute
from gradir.ir.traversal import nested_nodes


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
            for node in graph.nodes
            if node.op.size_names or not all(x.type.is_static for x in node.inputs)
        }

    def fit(self, sizes: Mapping[str, int]) -> bool:
        """Whether `with_sizes` would accept them. This is faster, as layers repeat each other."""
        try:
            for op, types in self._applications:
                fixed = (t.with_shape(substitute(dim, sizes) for dim in t.shape) for t in types)
                op.with_sizes(sizes).infer(*fixed)
        except ShapeError:
            return False
        return True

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
            own = [dim for dim in conditions if dim.names == {Name(name)}]
            least, most = _same_signs(own, name, sizes[name], limit)
            if least < most:
                span = Span(least, min(max(typical, least), most), most)
                dims[name] = dim_of(Name(name, least, span=span))
        return dims | {name: dims[first] for name, first in tied.items()}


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
