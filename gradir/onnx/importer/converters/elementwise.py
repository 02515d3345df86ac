"""Arithmetic, comparisons, conversions and functions of one element."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from onnx import TensorProto

from gradir import ops
from gradir.ir import FLOAT64, Tensor
from gradir.ir.streams import new_stream
from gradir.ir.types import is_float
from gradir.onnx.importer.codes import as_float
from gradir.onnx.importer.converters.quantized import restore_dequantize, scale_integer_product
from gradir.onnx.importer.matching import broadcastable
from gradir.onnx.importer.node import OnnxNode, Value
from gradir.onnx.importer.table import imports
from gradir.onnx.reading import element_type
from gradir.ops import trigonometry
from gradir.ops.activation import Relu, ReluGradient, Softmax
from gradir.ops.arithmetic import Div
from gradir.ops.creation import scalar_value
from gradir.ops.elementwise import Cast
from gradir.ops.fence import restore_fence
from gradir.ops.quantization import StraightThroughRound
from gradir.ops.remainder import Remainder
from gradir.ops.roundoff import ClearRoundoff
from gradir.ops.shape import with_rank
from gradir.ops.statistics import widened

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.abs,
    "Acos": trigonometry.Acos(),
    "Acosh": trigonometry.Acosh(),
    "Add": ops.add,
    "And": ops.logical_and,
    "Asin": trigonometry.Asin(),
    "Asinh": trigonometry.Asinh(),
    "Atan": trigonometry.Atan(),
    "Atanh": trigonometry.Atanh(),
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": trigonometry.Cosh(),
    "Div": Div(),
    "Equal": ops.equal,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Floor": ops.floor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "IsNaN": ops.isnan,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: Relu()(x) if x.type.is_float else ops.maximum(x, 0),
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": trigonometry.Sinh(),
    "Sqrt": ops.sqrt,
    "Sub": lambda a, b: restore_fence(a - b),
    "Tan": trigonometry.Tan(),
    "Tanh": ops.tanh,
    "Xor": lambda a, b: restore_fence(a ^ b),
}
_VARIADIC = {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add, "Mean": ops.add}


@imports(*_FUNCTIONS)
def _function(node: OnnxNode, *operands: Tensor) -> Tensor:
    return _FUNCTIONS[node.op_type](*broadcastable(*operands))


@imports(*_VARIADIC)
def _variadic(node: OnnxNode, *operands: Tensor) -> Tensor:
    result = reduce(_VARIADIC[node.op_type], broadcastable(*operands))
    return result / len(operands) if node.op_type == "Mean" else result


@imports("Mul")
def _multiply(node: OnnxNode, *operands: Tensor) -> Tensor:
    a, b = broadcastable(*operands)
    if node.written_for == "Dequantize":
        return restore_dequantize(a, b)
    if node.written_for == "ClearRoundoff":
        return ClearRoundoff()(a, b)
    scaled = scale_integer_product(a, b)
    return a * b if scaled is None else scaled


@imports("Round")
def _round(node: OnnxNode, x: Tensor) -> Tensor:
    return StraightThroughRound()(x) if node.written_for == "StraightThroughRound" else ops.round(x)


@imports("Where")
def _where(node: OnnxNode, *operands: Tensor) -> Tensor:
    condition, a, b = broadcastable(*operands)
    if node.written_for == "ReluGradient":
        return ReluGradient()(condition, a, b)
    # Attention blanks the rows that are masked throughout. Their softmax is NaN, and would make
    # the gradient so. A softmax with a name must stay, since its gradient may be asked for.
    match b.inputs[0] if isinstance(b.op, Cast) and not b.name else b:
        case Tensor(Softmax(axis) as softmax, [x], name=None) if _selects_rows(condition, x, axis):
            b = softmax(ops.where(condition, 0, x)).astype(b.dtype)
    return ops.where(condition, a, b)


def _selects_rows(condition: Tensor, x: Tensor, axis: int) -> bool:
    if condition.ndim > x.ndim:
        return False
    shape = with_rank(condition, x.ndim).shape
    return shape[axis] == 1 and all(n in (1, m) for n, m in zip(shape, x.shape, strict=True))


@imports("Identity")
def _identity(node: OnnxNode, x: Value) -> Value:
    if node.written_for == "Stream" and isinstance(x, Tensor):
        return new_stream(node.integer(x, "number"))
    if node.written_for == "StopGradient" and isinstance(x, Tensor):
        return ops.stop_gradient(x)
    return x


@imports("Cast")
def _cast(node: OnnxNode, x: Tensor) -> Tensor:
    dtype = element_type(node.get("to", TensorProto.UNDEFINED), "its result")
    return as_float(x, dtype) if is_float(dtype) else x.astype(dtype)


@imports("CastLike")
def _cast_like(node: OnnxNode, x: Tensor, like: Tensor) -> Tensor:
    return as_float(x, like.dtype) if like.type.is_float else x.astype(like.dtype)


@imports("Pow")
def _pow(node: OnnxNode, base: Tensor, exponent: Tensor) -> Tensor:
    if not base.type.is_float and exponent.type.is_float:
        return _pow(node, base.astype(FLOAT64), exponent).astype(base.dtype)
    fixed = node.tracked(exponent)
    if fixed is not None and fixed.dtype != object and fixed.size == 1 and fixed.ndim <= base.ndim:
        wide = base if _holds(base, fixed.item()) else _widened_for(base, exponent)
        # As a number, for which the gradient is simpler.
        return ops.power(wide, fixed.item()).astype(base.dtype)
    wide = _widened_for(base, exponent)
    return ops.power(*broadcastable(wide, exponent.astype(wide.dtype))).astype(base.dtype)


def _holds(base: Tensor, exponent: float) -> bool:
    """Whether the base's type has this exponent, and the one below it that the gradient needs."""
    if not base.type.is_float:
        return True
    numbers = [exponent, exponent - 1] if exponent % 1 == 0 else [exponent]
    return all(scalar_value(ops.constant(number, base.dtype)) == number for number in numbers)


def _widened_for(base: Tensor, exponent: Tensor) -> Tensor:
    """The base in a type that holds the exponent too. In float16, 2049 would become even."""
    if not base.type.is_float or base.dtype == exponent.dtype:
        return base
    is_float32_enough = exponent.dtype.itemsize <= (4 if exponent.type.is_float else 2)
    return widened(base) if is_float32_enough else base.astype(FLOAT64)


@imports("Mod")
def _mod(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    a, b = broadcastable(a, b)
    if not a.type.is_float:
        return a - Div()(a, b) * b if node["fmod"] else a % b
    rest = Remainder()(a, b)
    return rest if node["fmod"] else ops.where(ops.sign(rest) * ops.sign(b) < 0, rest + b, rest)


@imports("Clip")
def _clip(node: OnnxNode, x: Tensor, *limits: Tensor | None) -> Tensor:
    if node.version < 11:
        given = {attribute.name: attribute.f for attribute in node.proto.attribute}
        return ops.clip(x, given.get("min"), given.get("max"))
    return ops.clip(x, *[None if limit is None else limit.reshape(()) for limit in limits])


@imports("IsInf")
def _is_inf(node: OnnxNode, x: Tensor) -> Tensor:
    match node["detect_negative"], node["detect_positive"]:
        case 0, 0:
            return ops.zeros(x.shape, bool)
        case 0, _:
            return ops.isinf(x) & (x > 0)
        case _, 0:
            return ops.isinf(x) & (x < 0)
    return ops.isinf(x)
