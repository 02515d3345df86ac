"""Forward-mode and whole derivatives, all built from the reverse sweep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, overload

from gradir import ops
from gradir.autodiff.reverse import gradients, pull_back_or_zeros, require_differentiable, seed_for
from gradir.autodiff.sweep import pull_back
from gradir.ir import Dim, Role, ShapeError, Tensor, TensorLike, derived_from
from gradir.ops.elementwise import Identity

LinearMap: TypeAlias = Callable[[Tensor], list[Tensor]]
MAX_UNROLLED_ROWS = 4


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

    A scan takes one step per element of `y`, or of `xs` if those are known to be fewer.
    """
    if isinstance(xs, Tensor):
        return jacobian(y, [xs])[0]
    xs = list(xs)
    require_differentiable([y, *xs])
    with derived_from(y.origin.as_role(Role.GRADIENT)):
        if _is_fewer(sum(x.size for x in xs), y.size):
            blocks = [_by_columns(y, x) for x in xs]
        else:
            blocks = _map_basis(y, lambda g: pull_back_or_zeros([(y, g)], xs))
        return [block.reshape(y.shape + x.shape) for block, x in zip(blocks, xs, strict=True)]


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


def _by_columns(y: Tensor, x: Tensor) -> Tensor:
    push = _push_forward(y, [x])
    return ops.moveaxis(_map_basis(x, lambda tangent: [push([tangent])])[0], 0, -1)


def _map_basis(like: Tensor, function: LinearMap) -> list[Tensor]:
    """The results of `function`, stacked, for each unit vector of the type of `like`."""
    positions = ops.arange(like.size)

    def row(index: TensorLike) -> list[Tensor]:
        return function(ops.equal(positions, index).astype(like.dtype).reshape(like.shape))

    if isinstance(like.size, int) and 0 < like.size <= MAX_UNROLLED_ROWS:
        return [ops.stack(rows) for rows in zip(*map(row, range(like.size)), strict=True)]
    return list(ops.scan(lambda _, index: (None, row(index)), None, positions)[1])


def _is_fewer(a: Dim, b: Dim) -> bool:
    """A fixed size counts as less than one that varies."""
    return isinstance(a, int) and (not isinstance(b, int) or a < b)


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
