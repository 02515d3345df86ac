"""State updates and run-time checks. Each returns a tensor that carries it into a graph."""

from __future__ import annotations

from gradir.ir import Assign, Check, GraphError, Tensor, TensorLike, Variable
from gradir.ops.creation import as_tensor


def assign(state: Tensor, value: TensorLike, *, carrier: Tensor) -> Tensor:
    """`carrier`, with the effect that `state` becomes `value` after any run that computes it."""
    if not isinstance(state.op, Variable):
        raise GraphError(f"only state can be updated, not {state.describe()}", origin=state.origin)
    return Assign()(carrier, state, as_tensor(value, state.dtype))


def check(condition: Tensor, message: str, *, carrier: Tensor, fatal: bool = True) -> Tensor:
    """`carrier`, with the effect that a session raises or warns if `condition` is false."""
    return Check(message, fatal)(carrier, condition)
