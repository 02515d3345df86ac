"""The public entry to the reverse sweep, with its checks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import overload

from gradir import ops
from gradir.autodiff.sweep import pull_back
from gradir.ir import (
    DTypeError,
    Role,
    ShapeError,
    Tensor,
    TensorLike,
    derived_from,
    require_choice,
    upstream,
)
from gradir.ir.errors import DisconnectedGradientError, IntegerGradientError


@overload
def gradients(  # type: ignore[overload-overlap]
    y: Tensor, xs: Tensor, cotangent: TensorLike | None = None, *, unconnected: str = "error"
) -> Tensor: ...
@overload
def gradients(
    y: Tensor,
    xs: Iterable[Tensor],
    cotangent: TensorLike | None = None,
    *,
    unconnected: str = "error",
) -> list[Tensor]: ...
def gradients(
    y: Tensor,
    xs: Tensor | Iterable[Tensor],
    cotangent: TensorLike | None = None,
    *,
    unconnected: str = "error",
) -> Tensor | list[Tensor]:
    """The gradient of `sum(y * cotangent)` by each of `xs`, which may be any tensors upstream.

    A tensor that `y` does not depend on is an error, unless `unconnected` is "zero". For one tensor
    in place of a list, the result is one tensor.
    """
    if isinstance(xs, Tensor):
        return gradients(y, [xs], cotangent, unconnected=unconnected)[0]
    require_choice("unconnected", unconnected, ["error", "zero"])
    xs = list(xs)
    require_differentiable([y, *xs])
    if unconnected == "error":
        require_connected(y, xs)
    return pull_back_or_zeros([(y, seed_for(y, cotangent))], xs)


def pull_back_or_zeros(
    seeds: Iterable[tuple[Tensor, Tensor]], xs: Sequence[Tensor]
) -> list[Tensor]:
    found = zip(xs, pull_back(seeds, xs), strict=True)
    return [ops.zeros_like(x) if dx is None else dx for x, dx in found]


def seed_for(y: Tensor, cotangent: TensorLike | None = None, *, noun: str = "cotangent") -> Tensor:
    """The gradient that a sweep from `y` starts with."""
    with derived_from(y.origin.as_role(Role.GRADIENT)):
        if cotangent is None:
            return ops.ones_like(y)
    seed = ops.as_tensor(cotangent, y.dtype)
    if seed.dtype != y.dtype:
        raise DTypeError(f"the {noun} {seed.type} does not have the element type of {y.type}")
    try:
        return ops.broadcast_to(seed, y.shape)
    except ShapeError:
        raise ShapeError(f"the {noun} {seed.type} does not fit {y.describe()}") from None


def require_differentiable(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise DTypeError(
                f"gradients are taken of and by tensors, not {tensor!r:.60}",
                hint="pass the function's result, as in gr.gradients(f(x), x)" * callable(tensor),
            )
        if not tensor.type.is_float:
            raise IntegerGradientError(
                f"{tensor.describe()} is not floating-point, so it has no gradient",
                origin=tensor.origin,
            )


def require_connected(y: Tensor, xs: Sequence[Tensor]) -> None:
    reached = {operand for node in upstream([y]) for operand in node.inputs} | {y}
    for x in xs:
        if x not in reached:
            raise DisconnectedGradientError(
                f"{y.describe()} does not depend on {x.describe()}",
                hint='pass unconnected="zero" to get zeros for it',
                origin=x.origin,
            )
