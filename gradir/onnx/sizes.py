"""Computes symbolic sizes inside an ONNX graph, from the shapes of the tensors that bind them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from itertools import groupby

from gradir.ir import INT64, Dim, Emitter, GraphError, Symbolic
from gradir.ir.dims import Atom, Name, PositivePart, Quotient, Scaled, never_negative


class SizeWriter:
    """Every value here is an int64 vector, and each is emitted once."""

    def __init__(self, emit: Emitter, outer: SizeWriter | None) -> None:
        self._emit, self._outer = emit, outer
        self._axes: dict[Name, tuple[str, int]] = {}
        self._values: dict[object, str] = {}

    def bind(self, name: Name, value: str, axis: int) -> None:
        self._axes.setdefault(name, (value, axis))

    def vector(self, dims: Iterable[Dim]) -> str:
        key = tuple(dims)
        if key not in self._values:
            parts: list[str] = []
            for is_symbolic, group in groupby(key, lambda dim: isinstance(dim, Symbolic)):
                run = list(group)
                parts += map(self._dim, run) if is_symbolic else [self._fixed(*run)]
            self._values[key] = self._join(parts)
        return self._values[key]

    def _join(self, parts: list[str]) -> str:
        if len(parts) > 1:
            return self._emit.node("Concat", *parts, axis=0)
        return parts[0] if parts else self._fixed()

    def _fixed(self, *dims: Dim) -> str:
        values = [int(dim) for dim in dims]
        if not all(-(2**63) <= value < 2**63 for value in values):
            raise GraphError("a size, or a term of its formula, does not fit into 64 bits")
        return self._emit.constant(values, INT64)

    def _dim(self, dim: Dim) -> str:
        if not isinstance(dim, Symbolic):
            return self._fixed(dim)
        if dim not in self._values:
            terms = []
            for monomial, factor in dim.terms:
                factors = [self._atom(atom) for atom in monomial]
                factors += [self._fixed(factor)] if factor != 1 or not factors else []
                terms.append(reduce(partial(self._emit.node, "Mul"), factors))
            self._values[dim] = reduce(partial(self._emit.node, "Add"), terms)
        return self._values[dim]

    def _atom(self, atom: Atom) -> str:
        if atom not in self._values:
            self._values[atom] = self._compute(atom)
        return self._values[atom]

    def _compute(self, atom: Atom) -> str:
        match atom:
            case Quotient(numerator, denominator):
                dividend, divisor = self._dim(numerator), self._nonzero(denominator)
                if not atom.is_unsigned:  # Div rounds towards 0, but Mod has the divisor's sign
                    remainder = self._emit.node("Mod", dividend, divisor)
                    dividend = self._emit.node("Sub", dividend, remainder)
                return self._emit.node("Div", dividend, divisor)
            case Scaled(operand, factor):
                size = self._emit.node("Cast", self._dim(operand), to=factor.dtype)
                scaled = self._emit.node("Mul", size, self._emit.constant(factor))
                return self._emit.node("Cast", scaled, to=INT64)
            case PositivePart(operand):
                return self._emit.node("Max", self._dim(operand), self._fixed(0))
            case Name() if atom in self._axes:
                value, axis = self._axes[atom]
                return self._emit.node("Shape", value, start=axis, end=axis + 1)
        if self._outer is None:
            raise GraphError(f"no input has an axis of size {str(atom)!r}")
        return self._outer._atom(atom)

    def _nonzero(self, divisor: Dim) -> str:
        """1 in place of the 0 that an empty tensor gives."""
        value = self._dim(divisor)
        if isinstance(divisor, int):
            return value
        if never_negative(divisor):
            return self._emit.node("Max", value, self._fixed(1))
        is_zero = self._emit.node("Equal", value, self._fixed(0))
        return self._emit.node("Where", is_zero, self._fixed(1), value)
