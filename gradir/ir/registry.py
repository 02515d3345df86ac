"""The gradient registry: one vector-Jacobian rule per op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TypeAlias, TypeVar

from gradir.ir.op import Op
from gradir.ir.tensor import Tensor


@dataclass(frozen=True)
class Masked:
    """A gradient that is `value` where the forward condition `mask` holds, and 0 elsewhere.

    The sweep applies the mask as late as it can, so that what an unselected branch computes, even
    NaN, never reaches the result.
    """

    value: Tensor
    mask: Tensor


Contribution: TypeAlias = Tensor | Masked | None
VectorJacobianProduct: TypeAlias = Callable[..., Sequence[Contribution]]
AnyRule = TypeVar("AnyRule", bound=VectorJacobianProduct)


@dataclass(frozen=True)
class GradientRule:
    build: VectorJacobianProduct
    takes_wanted: bool
    linear: bool = False
    """Whether it is declared linear in its gradient, and so may be given a scaled one."""


_rules: dict[type[Op], GradientRule] = {}


def register_gradient(*kinds: type[Op], linear: bool = False) -> Callable[[AnyRule], AnyRule]:
    """Register `rule(op, g, y, *operands)` for op classes and their subclasses.

    `y` is the result and `g` its gradient; for an op with several outputs both are tuples, and an
    absent gradient is None. The rule returns one gradient per operand, or None for a zero one, and
    may leave broadcasting for the sweep to undo. A rule with the keyword parameter `wanted` is told
    which operands' gradients are needed.

    `jvp` and higher orders need a rule that is linear in `g`. Declaring that, with `linear`, lets
    loss scaling pass it a scaled `g`. Any other rule, such as one that clips, sees the true one.
    """

    def register(rule: AnyRule) -> AnyRule:
        entry = GradientRule(rule, "wanted" in inspect.signature(rule).parameters, linear)
        _rules.update(dict.fromkeys(kinds, entry))
        return rule

    return register


def register_zero_gradient(*kinds: type[Op]) -> None:
    """Declare ops to be piecewise constant."""
    register_gradient(*kinds, linear=True)(lambda op, g, y, *operands: (None,) * len(operands))


def gradient_rule(kind: type[Op]) -> GradientRule | None:
    return next((_rules[base] for base in kind.__mro__ if base in _rules), None)


def registered_gradients() -> Mapping[type[Op], GradientRule]:
    return MappingProxyType(_rules)
