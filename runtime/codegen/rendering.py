"""What the renderers for C and CUDA share: statements, indices, and naming each value once."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from gradir.ir import BFLOAT16, BOOL, FLOAT64, Dim, DType, Index, Scalar, Symbolic
from gradir.ir.indices import (
    Assumed,
    Atom,
    Clamped,
    Computed,
    Lane,
    PartialLane,
    Quotient,
    Remainder,
)
from gradir.ir.scalars import Literal
from gradir.ir.spans import content
from gradir.ir.types import is_float, is_half
from gradir.runtime.codegen.loops import (
    Address,
    Assign,
    Buffer,
    Declare,
    Intrinsic,
    Loop,
    Statement,
    Store,
    When,
)

LANE = "@"
"""Stands for the number of a lane in the text of an index."""


class Renderer:
    """The text of one function's body. A subclass says how values are spelled.

    Names are numbers, so nothing that a user wrote reaches the source.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.buffers: dict[Buffer, str] = {}
        """Those that the text mentions, in that order."""
        self.sizes: dict[Symbolic, str] = {}
        """The sizes that the caller passes, in a dynamic plan."""
        self.written: set[Buffer] = set()
        self.names: ChainMap[Hashable, str] = ChainMap()
        """Of the values, atoms and texts that are in scope."""
        self._numbers = itertools.count()

    def expression(self, value: Scalar) -> str:
        """The text of one operation, on the names of its operands."""
        raise NotImplementedError

    def type_name(self, dtype: DType, is_vector: bool) -> str:
        raise NotImplementedError

    def broadcast(self, name: str, dtype: DType) -> str:
        """A vector with that scalar in every lane."""
        raise NotImplementedError

    def store(self, statement: Store) -> None:
        raise NotImplementedError

    def lane_of(self, name: str, value: Scalar) -> str:
        """The element of a value in lane `LANE`."""
        return f"{name}[{LANE}]" if value.lanes > 1 else name

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self.names.maps) + text)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def buffer(self, buffer: Buffer) -> str:
        return self.buffers.setdefault(buffer, f"b{len(self.buffers)}")

    def size(self, dim: Dim) -> str:
        if isinstance(dim, Symbolic):
            return self.sizes.setdefault(dim, f"s{len(self.sizes)}")
        return str(dim)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self.line("}")

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Declare(variable, value):
                is_vector = variable.lanes > 1
                is_direct = value not in self.names and (value.lanes > 1) == is_vector
                text = self.expression(value) if is_direct else self.value(value, is_vector)
                self.names[variable] = name = self.fresh("r")
                self.line(f"{self.type_name(variable.dtype, is_vector)} {name} = {text};")
            case Assign(variable, value):
                self.line(f"{self.names[variable]} = {self.value(value, variable.lanes > 1)};")
            case Store(buffer):
                self.written.add(buffer)
                self.store(statement)
            case Loop(counter, count, body):
                name = self.fresh("k")
                with self.block(f"for (idx {name} = 0; {name} < {self.index(count)}; {name}++)"):
                    self.names[counter] = name
                    self.statements(body)
            case When(condition, body):
                with self.block(f"if ({self.value(condition)})"):
                    self.statements(body)
            case Intrinsic(name, arguments):
                texts = (
                    f"{self.buffer(x.buffer)} + {self.index(x.index)}"
                    if isinstance(x, Address)
                    else self.index(Index.of(x))
                    for x in arguments
                )
                self.line(f"{name}({', '.join(texts)});")
            case _:
                raise NotImplementedError(statement)

    def value(self, value: Scalar, as_vector: bool = False) -> str:
        """The name of a value. What is not in scope is computed here, without recursion."""
        pending = [value]
        while pending:
            current = pending[-1]
            if missing := [x for x in current.operands if x not in self.names]:
                pending += reversed(missing)
            elif pending.pop() not in self.names:
                text, kind = (
                    self.expression(current),
                    self.type_name(current.dtype, current.lanes > 1),
                )
                self.names[current] = (
                    text if isinstance(current, Literal) else self.named(kind, text)
                )
            while pending and pending[-1] in self.names:
                pending.pop()
        name = self.names[value]
        return self.broadcast(name, value.dtype) if as_vector and value.lanes == 1 else name

    def named(self, kind: str, text: str, suffix: str = "") -> str:
        """A constant with this value. Equal texts in scope share one."""
        if (kind, text) not in self.names:
            self.names[kind, text] = name = self.fresh("v")
            self.line(f"const {kind} {name}{suffix} = {text};")
        return self.names[kind, text]

    def index(self, index: Index) -> str:
        # A lane's number is a literal, and C would multiply two literals in 32 bits.
        reach = index.high - index.low + content(index.constant)
        suffix = "" if _fits_32_bits(reach) else "ll"
        terms = []
        for atom, factor in index.terms.items():
            scale = f" * {self.size(factor)}{suffix * isinstance(factor, int)}"
            terms.append(self._atom(atom) + (scale if factor != 1 or suffix else ""))
        constant = [self.size(index.constant)] if index.constant or not terms else []
        return " + ".join(terms + constant)

    def per_lane(self, text: str, lanes: int) -> str:
        """A list of `text` for each lane."""
        return ", ".join(text.replace(LANE, str(lane)) for lane in range(lanes))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Lane):
            return LANE
        if atom not in self.names:
            text = self._atom_text(atom)
            if atom.lanes == 1:
                self.names[atom] = self.named("idx", text)
            else:
                table = self.named("idx", f"{{{self.per_lane(text, atom.lanes)}}}", "[]")
                self.names[atom] = f"{table}[{LANE}]"
        return self.names[atom]

    def _atom_text(self, atom: Atom) -> str:
        match atom:  # unsigned division is faster, and these operands are never negative
            case Quotient(operand, _, divisor):
                return f"(idx)({self._unsigned(operand)} / {self.size(divisor)})"
            case Remainder(operand, divisor):
                return f"(idx)({self._unsigned(operand)} % {self.size(divisor)})"
            case Clamped(operand, extent):
                return f"clamp({self.index(operand)}, {self.size(extent - 1)})"
            case PartialLane(extent):
                return f"clamp({LANE}, {self.size(extent - 1)})"
            case Assumed(operand):
                return self.index(operand)
            case Computed(value, extent):
                return f"clamp({self.lane_of(self.value(value), value)}, {self.size(extent - 1)})"
        raise NotImplementedError(atom)

    def _unsigned(self, index: Index) -> str:
        return f"({'u32' if _fits_32_bits(index.high) else 'u64'})({self.index(index)})"


def _fits_32_bits(value: Dim) -> bool:
    return isinstance(value, int) and value < 2**31


def storage_name(dtype: DType) -> str:
    """The type of an array's elements, as the preludes define it."""
    return {BOOL: "u8", BFLOAT16: "bf16"}.get(dtype) or f"{dtype.kind}{dtype.itemsize * 8}"


def register_name(dtype: DType) -> str:
    """The type in which a value is computed."""
    return "i32" if dtype == BOOL else "f32" if is_half(dtype) else storage_name(dtype)


def literal_text(value: float, dtype: DType) -> str:
    kind = register_name(dtype)
    if not is_float(dtype):
        return (
            f"(({kind}){int(value) % 2**64}ull)"
            if not 0 <= value < 2**31
            else f"(({kind}){int(value)})"
        )
    if math.isfinite(value):
        return f"({float(value).hex()}{'' if dtype == FLOAT64 else 'f'})"
    return f"(({kind}){'NOT_A_NUMBER' if math.isnan(value) else '-' * (value < 0) + 'INFINITE'})"
