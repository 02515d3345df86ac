"""The CUDA renderer: the loop IR as the code of one thread of a block."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from gradir.ir import BOOL, FLOAT64, DType, Index, Scalar
from gradir.ir.indices import Counter
from gradir.ir.scalars import (
    Binary,
    Call,
    Convert,
    IndexValue,
    Literal,
    Negate,
    NotNegative,
    Select,
)
from gradir.ir.types import is_half
from gradir.runtime.codegen.loops import Buffer, Function, Load, Loop, Statement, Store, Variable
from gradir.runtime.codegen.rendering import (
    LANE,
    Renderer,
    literal_text,
    register_name,
    storage_name,
)

THREADS = 256
"""Of every block, so that any nests can share a launch."""
THREAD = Counter(THREADS)
"""A thread's number in its block. A task of the loop IR is a block, and its locals are shared."""
ALIGNMENT = 16
"""The bytes of the widest access."""
_WRAPPING = ("+", "-", "*", "<<")


@dataclass(frozen=True, eq=False)
class OneLane(Scalar):
    """A lane of the operand."""

    lane: int

    @property
    def lanes(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class FromPartner(Scalar):
    """The operand in the thread whose number differs by this bit. The whole warp must ask."""

    bit: int


@dataclass
class Unrolled(Loop):
    """A loop whose body is repeated, so that the loads of several turns are in flight at once."""

    factor: int


class Source(NamedTuple):
    """A device function of the arrays, the block's number and its shared memory."""

    definition: str
    buffers: list[Buffer]
    written: set[Buffer]
    shared_bytes: int


def render(function: Function, lanes: int, is_large: bool) -> Source:
    """Every vector has these `lanes`. With `is_large`, offsets need 64 bits."""
    renderer = _CudaRenderer(lanes)
    renderer.names.update({function.task: "block", THREAD: "thread"})
    renderer.statements(function.body)
    head = [
        f"  typedef {'i64' if is_large else 'i32'} idx;",
        "  const idx block = task, thread = threadIdx.x;",
    ]
    given, parameters, shared_bytes = [], [], 0
    for buffer, name in renderer.buffers.items():
        kind = storage_name(buffer.dtype)
        if buffer in function.locals:
            head.append(f"  {kind} *const {name} = ({kind} *)(shared + {shared_bytes});")
            shared_bytes += -(-int(buffer.nbytes) // ALIGNMENT) * ALIGNMENT
        else:
            given.append(buffer)
            parameters.append(f"{'const ' * (buffer not in renderer.written)}{kind} *{name}, ")
    lines = [f"({''.join(parameters)}u32 task, char *shared) {{", *head, *renderer.lines, "}"]
    return Source("\n".join(lines), given, renderer.written, shared_bytes)


class _CudaRenderer(Renderer):
    """A vector is an array of registers, and each operation is spelled out for each lane."""

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self._lanes = lanes

    def type_name(self, dtype: DType, is_vector: bool) -> str:
        kind = "bool" if dtype == BOOL else register_name(dtype)
        return f"Vector<{kind}, {self._lanes}>" if is_vector else kind

    def broadcast(self, name: str, dtype: DType) -> str:
        return f"{self.type_name(dtype, True)}{self._listed(name)}"

    def lane_of(self, name: str, value: Scalar) -> str:
        return f"{name}.at[{LANE}]" if value.lanes > 1 else name

    def expression(self, value: Scalar) -> str:
        if isinstance(value, Variable):
            return self.names[value]
        text = self._in_lane(value)
        return self._listed(text) if value.lanes > 1 else text

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Unrolled):
            self.line(f"#pragma unroll {statement.factor}")
        super().statement(statement)

    def store(self, statement: Store) -> None:
        buffer, index, value = statement.buffer, statement.index, statement.value
        if is_half(buffer.dtype):  # narrowing rounds anyway
            text = self._as_float(value.operands[0] if isinstance(value, Convert) else value)
            text = f"narrow<{storage_name(buffer.dtype)}>({text})"
        else:
            text = self._lane(value)
        if place := self._vector_at(buffer, index):
            self.line(f"{place[1]} = {self._listed(text)};")
        else:
            assignment = f"{self.buffer(buffer)}[{self.index(index)}] = {text}"
            self.line(f"{self.per_lane(assignment, index.lanes)};")

    def _listed(self, text: str) -> str:
        return f"{{{{{self.per_lane(text, self._lanes)}}}}}"

    def _lane(self, value: Scalar) -> str:
        return self.lane_of(self.value(value), value)

    def _as_float(self, value: Scalar) -> str:
        return f"(f32){self._lane(value)}"

    def _in_lane(self, value: Scalar) -> str:
        kind = self.type_name(value.dtype, False)
        match value:
            case Literal(dtype, _, number):
                return str(bool(number)).lower() if dtype == BOOL else literal_text(number, dtype)
            case Load(dtype, _, index, buffer):
                if place := self._vector_at(buffer, index):
                    text = f"{self.named(*place)}.at[{LANE}]"
                else:
                    text = f"{self.buffer(buffer)}[{self.index(index)}]"
                return f"widen({text})" if is_half(dtype) else f"({kind}){text}"
            case IndexValue(_, _, index):
                return f"(i64)({self.index(index)})"
            case NotNegative(_, _, index):
                return f"{self.index(index)} >= 0"
            case Select(_, operands):
                return "{} ? {} : {}".format(*map(self._lane, operands))
            case Convert(dtype, (x,)) if is_half(dtype):
                return f"widen(narrow<{storage_name(dtype)}>({self._as_float(x)}))"
            case Convert(_, (x,)):
                return f"({kind}){self._lane(x)}"
            case Call(dtype, operands, function):
                suffix = "" if dtype == FLOAT64 else "f"
                return f"{function}{suffix}({', '.join(map(self._lane, operands))})"
            case Negate(dtype, (x,)):
                return f"({kind})-{_wrapping(dtype)}{self._lane(x)}"
            case Binary(dtype, (a, b), symbol):
                cast = _wrapping(dtype) if symbol in _WRAPPING else ""
                return f"({kind})({cast}{self._lane(a)} {symbol} {self._lane(b)})"
            case OneLane(_, (x,), lane):
                return self._lane(x).replace(LANE, str(lane))
            case FromPartner(_, (x,), bit):
                return f"({kind})__shfl_xor_sync(0xffffffff, {self._lane(x)}, {bit})"
        raise NotImplementedError(value)

    def _vector_at(self, buffer: Buffer, index: Index) -> tuple[str, str] | None:
        """The type and the text of the lanes' elements as one object, if they are adjacent."""
        if index.lanes == 1 or index.lane_stride != 1:
            return None
        # The size counts too, since a loop's body is given slices of a larger array.
        start = index.uniform_part
        elements = math.gcd(index.lanes, buffer.size, start.constant, *start.terms.values())
        alignment = min(elements * buffer.dtype.itemsize, ALIGNMENT)
        kind = f"Vector<{storage_name(buffer.dtype)}, {index.lanes}, {alignment}>"
        return kind, f"vector_at<{kind}>({self.buffer(buffer)} + ({self.index(start)}))"


def _wrapping(dtype: DType) -> str:
    """The cast that makes an integer's overflow defined."""
    return f"(u{max(dtype.itemsize * 8, 32)})" if dtype.kind in "iu" else ""
