"""A reverse sweep in which each gradient g has a scale a, and stands for g / a.

A gradient rule that is declared linear in g need not know. Any other is given the true gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias, TypeVar, cast

from gradir import ops
from gradir.autodiff.sweep import Sweep
from gradir.ir import FLOAT16, Masked, Node, Role, Tensor, Trait, derived_from
from gradir.ir.registry import Contribution, gradient_rule
from gradir.ops.statistics import widened

Part: TypeAlias = Tensor | Masked
AnyPart = TypeVar("AnyPart", bound=Contribution)


class ScaledSweep(Sweep):
    """The seed is multiplied by `scale`. The results are unscaled, and at least float32."""

    def __init__(self, y: Tensor, seed: Tensor, xs: Sequence[Tensor], scale: Tensor) -> None:
        with derived_from(y.origin.as_role(Role.GRADIENT)):
            seed = times(seed, scale)
        super().__init__([(y, seed)], xs)
        self._scales = {seed: scale}
        self.layers: dict[Node, Tensor] = {}
        """The float16 products, last first, with the scale of the gradient that reaches each."""

    def scale_of(self, part: Part) -> Tensor:
        return self._scales[_value(part)]

    def with_scale(self, part: AnyPart, scale: Tensor) -> AnyPart:
        if part is not None:
            self._scales[_value(part)] = scale
        return part

    def common_scale(self, parts: Sequence[Part]) -> Tensor:
        """The scale at which gradients of unequal scales are summed."""
        return self._least_scale(parts)

    def total(self, parts: Sequence[Part]) -> Contribution:
        if len(set(map(self.scale_of, parts))) > 1:
            scale = self.common_scale(parts)
            parts = [self._at_scale(part, scale) for part in parts]
        return self.with_scale(super().total(parts), self.scale_of(parts[0])) if parts else None

    def finish(self, total: Part) -> Tensor:
        g = widened(super().finish(total))
        return g / self.scale_of(total).astype(g.dtype)

    def propagate(self, node: Node, totals: Sequence[Contribution]) -> None:
        is_layer = Trait.CONTRACTS in node.op.traits and node.outputs[0].dtype == FLOAT16
        if is_layer and totals[0] is not None:
            self.layers[node] = self.scale_of(totals[0])
        super().propagate(node, totals)

    def contributions(self, node: Node, totals: Sequence[Contribution]) -> list[Contribution]:
        scale = self._least_scale([total for total in totals if total is not None])
        rule = gradient_rule(type(node.op))
        if rule and not rule.linear:
            unscaled = [None if t is None else times(t, 1 / self.scale_of(t)) for t in totals]
            parts = [times(part, scale) for part in super().contributions(node, unscaled)]
        else:
            parts = super().contributions(node, [self._at_scale(t, scale) for t in totals])
        return [self.with_scale(part, scale) for part in parts]

    def _least_scale(self, parts: Sequence[Part]) -> Tensor:
        return reduce(ops.minimum, dict.fromkeys(map(self.scale_of, parts)))

    def _at_scale(self, part: AnyPart, scale: Tensor) -> AnyPart:
        if part is None or self.scale_of(part) is scale:
            return part
        return self.with_scale(times(part, scale / self.scale_of(part)), scale)


def times(part: AnyPart, factor: Tensor) -> AnyPart:
    """The product is formed in float32, since the factor need not fit float16."""
    if part is None:
        return part
    g = _value(part)
    wide = widened(g)
    scaled = (wide * factor.astype(wide.dtype)).astype(g.dtype)
    return cast("AnyPart", replace(part, value=scaled) if isinstance(part, Masked) else scaled)


def _value(part: Part) -> Tensor:
    return part.value if isinstance(part, Masked) else part
