"""Forward-mode and whole derivatives, all built from the reverse sweep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from gradir import ops
from gradir.autodiff.basis import map_basis
from gradir.autodiff.reverse import gradients, pull_back_or_zeros, require_differentiable, seed_for
from gradir.autodiff.sweep import pull_back
from gradir.ir import Dim, Role, ShapeError, Tensor, TensorLike, derived_from
from gradir.ir.dims import never_negative
from gradir.ir.errors import GradientError
from gradir.ops.elementwise import Identity

_LARGEST_SQUARE = 1 << 14
"""A Jacobian with more rows and more columns than this would take over a gigabyte."""


def jvp(
    y: Tensor, xs: Tensor | Iterable[Tensor], tangents: TensorLike | Iterable[TensorLike]
) -> Tensor:
    """The rate at which `y` changes when each of `xs` moves along its tangent."""
    inputs, directions = _with_tangents(y, xs, tangents)
    return _push_forward(y, inputs)(directions)


@overload
def hvp(y: Tensor, xs: Tensor, tangents: TensorLike) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def hvp(y: Tensor, xs: Iterable[Tensor], tangents: Iterable[TensorLike]) -> list[Tensor]: ...
def hvp(y: Tensor, xs: Tensor | Iterable[Tensor], tangents: Any) -> Tensor | list[Tensor]:
    """The Hessian of `sum(y)` by `xs`, times `tangents`. The Hessian itself is never formed."""
    inputs, directions = _with_tangents(y, xs, tangents)
    slopes = gradients(y, inputs, unconnected="zero")
    products = pull_back_or_zeros(zip(slopes, directions, strict=True), inputs)
    return products[0] if isinstance(xs, Tensor) else products


@overload
def jacobian(y: Tensor, xs: Tensor) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def jacobian(y: Tensor, xs: Iterable[Tensor]) -> list[Tensor]: ...
def jacobian(y: Tensor, xs: Tensor | Iterable[Tensor]) -> Tensor | list[Tensor]:
    """For each x, the derivative of every element of `y` by every one of x: `y.shape + x.shape`.

    It takes a backward pass for each element of `y`, or a forward pass for each element of `xs` if
    those are fewer. The passes are batched, in chunks of bounded memory.
    """
    if isinstance(xs, Tensor):
        return jacobian(y, [xs])[0]
    xs = list(xs)
    require_differentiable([y, *xs])
    with derived_from(y.origin.as_role(Role.GRADIENT)):
        return _in_cheaper_direction(y, xs) if xs else []


@overload
def hessian(y: Tensor, xs: Tensor) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def hessian(y: Tensor, xs: Iterable[Tensor]) -> list[list[Tensor]]: ...
def hessian(y: Tensor, xs: Tensor | Iterable[Tensor]) -> Tensor | list[list[Tensor]]:
    """The second derivatives, `y.shape + x.shape + x.shape`. A list gives a list of block rows."""
    if isinstance(xs, Tensor):
        return hessian(y, [xs])[0][0]
    xs = list(xs)
    return [jacobian(first, xs) for first in jacobian(y, xs)]


def _push_forward(y: Tensor, xs: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Tensor]:
    """Gradients are linear in the cotangent, so sweeping back to it transposes them."""
    with derived_from(y.origin.as_role(Role.GRADIENT)):
        cotangent = Identity()(ops.zeros_like(y))
    found = pull_back([(y, cotangent)], xs)

    def push(tangents: Sequence[Tensor]) -> Tensor:
        seeds = [(dx, v) for dx, v in zip(found, tangents, strict=True) if dx is not None]
        return pull_back_or_zeros(seeds, [cotangent])[0]

    return push


def _in_cheaper_direction(y: Tensor, xs: Sequence[Tensor]) -> list[Tensor]:
    rows, columns = y.size, sum(x.size for x in xs)
    if never_negative(columns - rows) or _is_surely_larger(columns, rows):
        return _by_rows(y, xs)
    try:
        if never_negative(rows - columns) or _is_surely_larger(rows, columns):
            return _by_columns(y, xs)
        has_more_rows = ops.constant(rows - columns) > 0
        return list(ops.cond(has_more_rows, _by_columns, _by_rows, y, xs))
    except GradientError:  # columns need the gradients of gradients, which an op may lack
        return _by_rows(y, xs)


def _is_surely_larger(fixed: Dim, named: Dim) -> bool:
    return isinstance(fixed, int) and not isinstance(named, int) and fixed > _LARGEST_SQUARE


def _by_rows(y: Tensor, xs: Sequence[Tensor]) -> list[Tensor]:
    blocks = map_basis(lambda g: pull_back_or_zeros([(y, g.reshape(y.shape))], xs), y.size, y.dtype)
    return [block.reshape(y.shape + x.shape) for block, x in zip(blocks, xs, strict=True)]


def _by_columns(y: Tensor, xs: Sequence[Tensor]) -> list[Tensor]:
    def block(x: Tensor) -> Tensor:
        push = _push_forward(y, [x])
        (columns,) = map_basis(lambda v: [push([v.reshape(x.shape)])], x.size, x.dtype)
        return ops.moveaxis(columns, 0, -1).reshape(y.shape + x.shape).astype(x.dtype)

    return list(map(block, xs))


def _with_tangents(
    y: Tensor, xs: Tensor | Iterable[Tensor], tangents: Any
) -> tuple[list[Tensor], list[Tensor]]:
    inputs = [xs] if isinstance(xs, Tensor) else list(xs)
    require_differentiable([y, *inputs])
    given = [tangents] if isinstance(xs, Tensor) else tangents
    if not isinstance(given, list | tuple) or len(given) != len(inputs):
        raise ShapeError(f"{len(inputs)} tensors need a list of {len(inputs)} tangents")
    if any(tangent is None for tangent in given):
        raise ShapeError("a tangent must be a tensor or an array, not None")
    return inputs, [seed_for(x, v, noun="tangent") for x, v in zip(inputs, given, strict=True)]
