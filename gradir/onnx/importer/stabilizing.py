"""Recognises functions that exporters write out in pieces, and gives their stable forms.

The pieces overflow, lose small values or have NaN gradients where the whole function does not.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gradir import ops
from gradir.ir import Op, Tensor, product
from gradir.onnx.importer.patterns import (
    are_same,
    as_written,
    is_fixed_number,
    is_float_cast,
    lines_up,
    operand_orders,
    plain,
    quotients,
    reduction_of,
    scalar,
    skip,
)
from gradir.ops.activation import LogSoftmax, Relu, Softmax
from gradir.ops.arithmetic import Abs, Add, Div, Maximum, Minimum, Mul, Neg, Pow, Square, Sub
from gradir.ops.creation import DimValue, scalar_value
from gradir.ops.elementwise import Cast, Identity
from gradir.ops.gather import Take, TakeAlongAxis
from gradir.ops.nonlinear import Softplus, softplus
from gradir.ops.normalization import standardize
from gradir.ops.reduction import Max, Sum
from gradir.ops.shape import Broadcast, Reshape, Transpose
from gradir.ops.slicing import Slice
from gradir.ops.stabilized import Stabilized
from gradir.ops.statistics import widened
from gradir.ops.transcendental import Exp, Log, Sigmoid, Sqrt

_LARGEST_EPSILON = 2e-3
_PICKING = Identity | Reshape | Transpose | Slice | Take | TakeAlongAxis
"""Ops whose elements are those of their first operand."""


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]


def stabilize(written: Tensor, *, keep_pieces: bool) -> Tensor:
    """The same values in a stable form, if `written` is the last piece of a known function."""
    for recognize in _RECOGNIZERS.get(type(written.op), ()):
        call = recognize(written)
        if call and (stable := call.function(*call.arguments)).shape == written.shape:
            stable = stable.astype(written.dtype)
            return Stabilized()(stable, written, *call.arguments) if keep_pieces else stable
    return written


def _call(function: Callable[..., Tensor], *arguments: Tensor) -> _Call:
    return _Call(function, arguments)


# Softmax and log-sum-exp


def _softmax(y: Tensor) -> _Call | None:
    """exp(x) / sum(exp(x))."""
    return next(filter(None, (_softmax_of(*parts) for parts in quotients(y))), None)


def _softmax_of(powers: Tensor, total: Tensor) -> _Call | None:
    match plain(powers), reduction_of(total, Sum):
        case Tensor(Exp(), [x]), (summed, axes) if are_same(summed, powers):
            return _along(Softmax, x, axes)
    return None


def guarded_softmax(y: Tensor) -> tuple[Tensor, int] | None:
    """The operand and the axis, if `y` is a softmax but for an epsilon on its sum or its result.

    Its values are not quite those of a softmax, so only a loss may go by this.
    """
    inner = _without_epsilon(y)
    if isinstance(inner.op, Softmax):
        return inner.inputs[0], inner.op.axis
    for powers, total in quotients(inner):
        match _softmax_of(powers, _without_epsilon(total)):
            case _Call(Softmax(axis), [x]) if x.shape == y.shape:
                return x, axis
    return None


def _without_epsilon(y: Tensor) -> Tensor:
    """x, if `y` is x + epsilon, or x clipped to at least epsilon or to at most 1 - epsilon."""
    for kind, limit in ((Add, 0), (Maximum, 0), (Minimum, 1)):
        for x, operand in operand_orders(y, kind):
            number = scalar(operand)
            if number is not None and abs(number - limit) <= _LARGEST_EPSILON:
                return _without_epsilon(x)
    return plain(y)


def _log_softmax(y: Tensor) -> _Call | None:
    """x - log(sum(exp(x)))."""
    x, subtracted = y.inputs
    match _log_sum_exp_of(subtracted):
        case operand, axes if are_same(operand, x):
            return _along(LogSoftmax, x, axes)
    return None


def _exp_of_log_softmax(y: Tensor) -> _Call | None:
    match plain(y.inputs[0]):
        case Tensor(LogSoftmax(axis), [x]):
            return _call(Softmax(axis), x)
    return None


def _log_sum_exp(y: Tensor) -> _Call | None:
    """log(sum(exp(x))), or log(exp(a) + exp(b))."""
    match skip(y.inputs[0], Identity | Reshape):
        case Tensor(Sum(axes), [powers]) if isinstance((powers := plain(powers)).op, Exp):
            return _call(lambda x: ops.logsumexp(x, axes).reshape(y.shape), *powers.inputs)
    match plain(y.inputs[0]):
        case Tensor(Add(), terms) if all(isinstance(plain(t).op, Exp) for t in terms):
            exponents = [plain(term).inputs[0] for term in terms]
            return _call(partial(_log_add_exp, y), *exponents)
    return None


def _log_add_exp(like: Tensor, *exponents: Tensor) -> Tensor:
    return ops.logsumexp(ops.stack([ops.broadcast_to(x, like.shape) for x in exponents]), 0)


def _log_sum_exp_of(y: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    """x and the axes, if `y` is what `ops.logsumexp` builds, with the rank of x."""
    match skip(y, Identity | Stabilized | Reshape | Broadcast | Cast):
        case Tensor(
            Add(),
            [Tensor(Log(), [Tensor(Sum(axes), [Tensor(Exp(), [Tensor(Sub(), [x, a])])])]), b],
        ) as result if a is b and lines_up(y, result):
            return _before_widening(x, y), axes
    return None


def _along(kind: type[Softmax | LogSoftmax], x: Tensor, axes: tuple[int, ...]) -> _Call | None:
    """The op subtracts the maximum itself, and without a gradient for it."""
    if len(axes) != 1:
        return None
    match plain(x):
        case Tensor(Sub(), [unshifted, peak]) if unshifted.shape == x.shape:
            match reduction_of(peak, Max):
                case operand, over if over == axes and are_same(operand, unshifted):
                    x = unshifted
    return _call(kind(axes[0]), x)


# Sigmoid and softplus


def _log_of_probability(y: Tensor) -> _Call | None:
    """The logarithm of a softmax, a sigmoid or 1 - sigmoid, or of elements picked from one."""
    picks, p = [], y.inputs[0]
    while isinstance(p.op, _PICKING | Stabilized) or is_float_cast(p):
        picks += [] if isinstance(p.op, Stabilized) else [p]
        p = p.inputs[0]
    if not (logarithm := _log_of(p)):
        return None

    def picked(x: Tensor, *indices: Tensor) -> Tensor:
        result = logarithm.function(x)
        for pick in reversed(picks):
            result = pick.op(result, *pick.inputs[1:])
        return result

    return _call(picked, *logarithm.arguments, *(i for pick in picks for i in pick.inputs[1:]))


def _log_of(p: Tensor) -> _Call | None:
    match p:
        case Tensor(Softmax(axis), [x]):
            return _call(LogSoftmax(axis), x)
        case Tensor(Sub(), [one, q]) if scalar(one) == 1 and q.shape == p.shape:
            return _log_of_sigmoid(q, complement=True)
    return _log_of_sigmoid(p, complement=False)


def _log_of_sigmoid(p: Tensor, complement: bool) -> _Call | None:
    """log(p), or log(1 - p), if `p` is a sigmoid: the op, or a form that was found here."""
    match plain(p):
        case Tensor(Sigmoid(), [x]):
            is_falling = False
        case Tensor(Exp(), [Tensor(Neg(), [Tensor(Softplus(), [Tensor(Neg(), [x])])])]):
            is_falling = False
        case Tensor(Exp(), [Tensor(Neg(), [Tensor(Softplus(), [x])])]):
            is_falling = True
        case _:
            return None
    return _call(_log_sigmoid if is_falling == complement else _log_falling_sigmoid, x)


def _log_falling_sigmoid(x: Tensor) -> Tensor:
    return -softplus(x)


def _log_sigmoid(x: Tensor) -> Tensor:
    return -softplus(-x)


def _softplus(y: Tensor) -> _Call | None:
    """log(1 + exp(x))."""
    x = _exponent_beside_one(y.inputs[0])
    return None if x is None else _call(softplus, x)


def _sigmoid(y: Tensor) -> _Call | None:
    """a / (1 + exp(x)), where a may be exp(x).

    It goes by the logarithm, as onnxruntime's Sigmoid has no relative precision near 0.
    """
    top, bottom = y.inputs
    if (x := _exponent_beside_one(bottom)) is None:
        return None
    match plain(top):
        case Tensor(Exp(), [exponent]) if are_same(exponent, x):
            return _call(lambda x: ops.exp(_log_sigmoid(x)), x)
    if scalar(top) == 1:
        return _call(lambda x: ops.exp(_log_falling_sigmoid(x)), x)
    return _call(lambda x, top: top * ops.exp(_log_falling_sigmoid(x)), x, top)


def _exponent_beside_one(total: Tensor) -> Tensor | None:
    for one, power in operand_orders(total, Add):
        match plain(power):
            case Tensor(Exp(), [x]) if scalar(one) == 1:
                return x
    return None


def _folded_softplus(y: Tensor) -> _Call | None:
    """max(x, 0) + softplus(-abs(x)), also with a term between them, as in binary cross-entropy.

    The kinks of the two cancel, but their chosen slopes at 0 do not add up to the right one.
    """
    for ramp, tail in operand_orders(y, Add):
        if (x := _folded(tail)) is None:
            continue
        if _is_clipped(ramp, x, Maximum):
            return _call(softplus, x)
        match plain(ramp):
            case Tensor(Sub(), [first, term]) if _is_clipped(first, x, Maximum):
                return _call(lambda x, term: softplus(x) - term, x, term)
    return None


def _folded_log_sigmoid(y: Tensor) -> _Call | None:
    """min(x, 0) - softplus(-abs(x))."""
    ramp, tail = y.inputs
    x = _folded(tail)
    return _call(_log_sigmoid, x) if x is not None and _is_clipped(ramp, x, Minimum) else None


def _folded(y: Tensor) -> Tensor | None:
    """x, if `y` is softplus(-abs(x))."""
    for kind in (Softplus, Neg, Abs):
        if not isinstance((y := plain(y)).op, kind):
            return None
        (y,) = y.inputs
    return y


def _is_clipped(y: Tensor, x: Tensor, kind: type[Maximum | Minimum]) -> bool:
    """Whether `y` is the maximum, or the minimum, of `x` and 0."""
    if kind is Maximum and isinstance(plain(y).op, Relu):
        return are_same(plain(y).inputs[0], x)
    return any(are_same(a, x) and scalar(b) == 0 for a, b in operand_orders(y, kind))


# Norms and standard deviations


def _layer_norm(y: Tensor) -> _Call | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon)."""
    for top, bottom in quotients(y):
        match _centered(top), _root_mean_square(as_written(bottom)):
            case (x, axes), (deviations, over, epsilon) if over == axes and epsilon > 0:
                match _centered(deviations):
                    case again, over if over == axes and are_same(again, x):
                        return _call(partial(standardize, axes=axes, epsilon=epsilon), x)
    return None


def _wide_root_mean_square(y: Tensor) -> _Call | None:
    """The divisor of an RMS norm fits a half type where the squares, or epsilon, do not."""
    match _root_mean_square(y):
        case x, axes, epsilon if y.type.is_half and epsilon > 0:

            def root(x: Tensor) -> Tensor:
                return ops.sqrt(ops.square(widened(x)).mean(axes, keepdims=True) + epsilon)

            return _call(root, x)
    return None


def _root_of_squares(y: Tensor) -> _Call | None:
    """A standard deviation or a length. As in `ops.std`, its gradient is 0 where it is 0."""
    if (total := _radicand(y)) is None:
        return None
    factors = []
    while not isinstance(total.op, Sum):
        if isinstance(total.op, Mul | Div) and is_fixed_number(total.inputs[1]):
            factors.append(total)
        elif not (isinstance(total.op, Identity | Reshape) or is_float_cast(total)):
            return None
        total = total.inputs[0]
    if (x := _squared(total.inputs[0])) is None:
        return None

    def root(x: Tensor, *numbers: Tensor) -> Tensor:
        result = total.op(ops.square(widened(x.astype(total.dtype))))
        for factor, number in zip(factors, numbers, strict=True):
            result = factor.op(result, number.reshape(()).astype(result.dtype))
        return ops.where(ops.equal(result, 0), 0, ops.sqrt(result)).reshape(y.shape)

    return _call(root, x, *(factor.inputs[1] for factor in factors))


def _root_mean_square(y: Tensor) -> tuple[Tensor, tuple[int, ...], float] | None:
    """x, the axes and epsilon, if `y` is sqrt(mean(x^2) + epsilon) with the rank of x."""
    if (total := _radicand(y)) is None:
        return None
    for mean, addend in operand_orders(total, Add):
        match _mean_of(mean), scalar(addend):
            case (squares, axes), float(epsilon) if (x := _squared(squares)) is not None:
                return (x, axes, epsilon) if y.ndim == x.ndim else None
    return None


def _centered(y: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    """x and the axes, if `y` is x - mean(x)."""
    match plain(y):
        case Tensor(Sub(), [x, mean]) if (found := _mean_of(mean)) and are_same(found[0], x):
            return x, found[1]
    return None


def _mean_of(y: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
    """x and the axes, if `y` is what `ops.mean` builds, with the rank of x."""
    match skip(y, Identity | Reshape | Broadcast | Cast):
        case Tensor(Div(), [Tensor(Sum(axes), [x]), count]) as mean if lines_up(y, mean):
            number = count.op.dim if isinstance(count.op, DimValue) else scalar_value(count)
            if number == product(x.shape[axis] for axis in axes):
                return _before_widening(x, y), axes
    return None


def _before_widening(x: Tensor, result: Tensor) -> Tensor:
    return x.inputs[0] if isinstance(x.op, Cast) and x.dtype != result.dtype else x


def _radicand(y: Tensor) -> Tensor | None:
    match y:
        case Tensor(Sqrt(), [x]):
            return x
        case Tensor(Pow(), [x, exponent]) if scalar(exponent) == 0.5:
            return x
    return None


def _squared(y: Tensor) -> Tensor | None:
    match skip(y, Identity | Cast):
        case Tensor(Square(), [x]):
            return x
        case Tensor(Mul(), [a, b]) if are_same(a, b):
            return a
    return None


_ROOTS = (_wide_root_mean_square, _root_of_squares)
_RECOGNIZERS: dict[type[Op], tuple[Callable[[Tensor], _Call | None], ...]] = {
    Add: (_folded_softplus,),
    Div: (_softmax, _sigmoid, _layer_norm),
    Exp: (_exp_of_log_softmax,),
    Log: (_log_of_probability, _softplus, _log_sum_exp),
    Mul: (_softmax, _layer_norm),
    Pow: _ROOTS,
    Sqrt: _ROOTS,
    Sub: (_log_softmax, _folded_log_sigmoid),
}
