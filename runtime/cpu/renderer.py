"""The C renderer: the loop IR in the vector extensions that GCC and Clang share."""

from __future__ import annotations

from typing import NamedTuple

from gradir.ir import BOOL, FLOAT32, FLOAT64, DType, Index, Scalar, Symbolic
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
from gradir.runtime.codegen.loops import AnyLane, Buffer, FirstLane, Function, Load, Shuffle, Store
from gradir.runtime.codegen.rendering import (
    LANE,
    Renderer,
    literal_text,
    register_name,
    storage_name,
)

NAME = "KERNEL"
"""Stands for the function's name in its text."""
_VECTORIZED = {"exp", "log", "log1p", "tanh", "erf", "sqrt", "fabs", "fma"}
"""The prelude has these for float32. The others call the math library for each lane."""


class Source(NamedTuple):
    text: str
    buffers: list[Buffer]
    """The arrays that the caller passes, in order."""
    locals: list[Buffer]
    sizes: list[Symbolic]


def render(function: Function, lanes: int) -> Source:
    """Two functions: the bridge calls one, and the other's arguments are known not to overlap."""
    renderer = _CRenderer(lanes)
    renderer.names[function.task] = "task"
    renderer.statements(function.body)
    names = renderer.buffers
    local = [buffer for buffer in names if buffer in function.locals]
    given = [buffer for buffer in names if buffer.values is None and buffer not in local]
    tables = [
        f"  static const {storage_name(b.dtype)} {name}[] = "
        f"{{{', '.join(literal_text(value, b.dtype) for value in b.values.tolist())}}};"
        for b, name in names.items()
        if b.values is not None
    ]
    parameters = "".join(f"{storage_name(b.dtype)} *restrict {names[b]}, " for b in given + local)
    arguments = [f"buffers[{i}]" for i in range(len(given))] + [
        f"locals[{i}]" for i in range(len(local))
    ]
    parameters += "".join(f"idx {name}, " for name in renderer.sizes.values())
    arguments += [f"sizes[{i}]" for i in range(len(renderer.sizes))]
    lines = [
        f"static NOINLINE void {NAME}_body({parameters}idx task) {{",
        *tables,
        *renderer.lines,
        "}",
        f"void {NAME}(void *const *buffers, void *const *locals, const idx *sizes, idx task) {{",
        f"  {NAME}_body({', '.join([*arguments, 'task'])});",
        "}\n",
    ]
    return Source("\n".join(lines), given, local, list(renderer.sizes))


class _CRenderer(Renderer):
    """Every vector has all the processor's lanes. Those that are not in use hold any value.

    A condition is 0 or 1 as a scalar, and 0 or -1 in a lane.
    """

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self._lanes = lanes

    def type_name(self, dtype: DType, is_vector: bool) -> str:
        return register_name(dtype) + "v" * is_vector

    def broadcast(self, name: str, dtype: DType) -> str:
        return f"{register_name(dtype)}_all({'-' * (dtype == BOOL)}{name})"

    def expression(self, value: Scalar) -> str:
        is_vector = value.lanes > 1
        kind = self.type_name(value.dtype, is_vector)
        match value:
            case Literal(dtype, _, number):
                return literal_text(number, dtype)
            case Load(_, _, index, buffer):
                return self._load(buffer, index)
            case IndexValue(_, _, index):
                return self._listed(kind, self.index(index), index.lanes)
            case NotNegative(_, _, index):
                return self._listed(
                    kind, f"{'-' * is_vector}({self.index(index)} >= 0)", index.lanes
                )
            case Select(dtype, (condition, a, b)):
                chosen = self.value(a, is_vector), self.value(b, is_vector)
                if condition.lanes == 1:
                    return f"{self.value(condition)} ? {chosen[0]} : {chosen[1]}"
                return (
                    f"{register_name(dtype)}_select({self.value(condition)}, {', '.join(chosen)})"
                )
            case Convert(dtype, (x,)):
                return self._convert(x, dtype)
            case Call(_, operands, function):
                return self._call(function, operands, value)
            case AnyLane(_, (x,)):
                return f"any_lane({self.value(x, True)})"
            case FirstLane(_, (x,)):
                return f"{self.value(x, True)}[0]"
            case Shuffle(dtype, (a, b), picks):
                vectors = f"{self.value(a, True)}, {self.value(b, True)}"
                return f"SHUFFLE({register_name(dtype)}, {vectors}, {', '.join(map(str, picks))})"
            case Negate(_, (x,)):
                return f"-{self.value(x)}"
            case Binary(dtype, (a, b), symbol):
                text = f"{self.value(a, is_vector)} {symbol} {self.value(b, is_vector)}"
                return f"CONVERT({text}, i32v)" if is_vector and dtype == BOOL != a.dtype else text
        raise NotImplementedError(value)

    def store(self, statement: Store) -> None:
        buffer, index, value = statement.buffer, statement.index, statement.value
        array, kind, lanes = self.buffer(buffer), storage_name(buffer.dtype), index.lanes
        if lanes == 1:
            scalar = self.value(FirstLane(value.dtype, (value,)) if value.lanes > 1 else value)
            text = f"{kind}_pack(f32_all({scalar}))[0]" if is_half(buffer.dtype) else scalar
            return self.line(f"{array}[{self.index(index)}] = {text};")
        text = self.value(value, True)
        if buffer.dtype == BOOL or is_half(buffer.dtype):
            text = f"{kind}_pack({text})" if buffer.dtype != BOOL else f"CONVERT(-{text}, u8v)"
        if index.lane_stride == 1:
            start = f"{array} + {self.index(index.uniform_part)}"
            return self.line(f"{kind}_store({start}, {text}, {lanes});")
        stores = f"{array}[{self.index(index)}] = {self.named(kind + 'v', text)}[{LANE}]"
        # From the last lane down, since those that are not in use may repeat the last one's index.
        backwards = (stores.replace(LANE, str(lane)) for lane in reversed(range(lanes)))
        return self.line(f"{', '.join(backwards)};")

    def _listed(self, kind: str, text: str, lanes: int) -> str:
        return text if lanes == 1 else f"({kind}){{{self.per_lane(text, lanes)}}}"

    def _load(self, buffer: Buffer, index: Index) -> str:
        array, kind, lanes = self.buffer(buffer), storage_name(buffer.dtype), index.lanes
        if lanes == self._lanes and index.lane_stride == 1:
            text = f"*({kind}v *)({array} + {self.index(index.uniform_part)})"
        else:
            text = self._listed(f"{kind}v", f"{array}[{self.index(index)}]", lanes)
        if buffer.dtype == BOOL:
            return f"{text} != 0" if lanes == 1 else f"CONVERT(({text}), i32v) != 0"
        if is_half(buffer.dtype):
            return f"{kind}_unpack({text})" if lanes > 1 else f"{kind}_unpack(u16_all({text}))[0]"
        return text

    def _convert(self, x: Scalar, dtype: DType) -> str:
        text, is_vector = self.value(x), x.lanes > 1
        if dtype == BOOL:
            return f"CONVERT({text} != 0, i32v)" if is_vector else f"{text} != 0"
        kind = self.type_name(dtype, is_vector)
        text = (
            f"CONVERT({'-' * (x.dtype == BOOL)}{text}, {kind})" if is_vector else f"({kind}){text}"
        )
        if not is_half(dtype):
            return text
        half = storage_name(dtype)
        rounded = f"{half}_unpack({half}_pack({text if is_vector else f'f32_all({text})'}))"
        return rounded if is_vector else f"{rounded}[0]"

    def _call(self, function: str, operands: tuple[Scalar, ...], value: Scalar) -> str:
        if function in _VECTORIZED and register_name(value.dtype) == register_name(FLOAT32):
            # A scalar takes the same code, so that a value does not depend on where it is computed.
            text = f"f32_{function}({', '.join(self.value(x, True) for x in operands)})"
            return text if value.lanes > 1 else f"{text}[0]"
        arguments = ", ".join(self.lane_of(self.value(x), x) for x in operands)
        text = f"__builtin_{function}{'' if value.dtype == FLOAT64 else 'f'}({arguments})"
        return self._listed(self.type_name(value.dtype, True), text, value.lanes)
