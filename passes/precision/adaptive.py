"""The sweep of adaptive scaling, which changes the scale at products, norms, casts and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradir import ops
from gradir.autodiff.masks import apply_mask
from gradir.ir import FLOAT16, Input, Node, Tensor, Trait
from gradir.ir.origin import current_origin
from gradir.ir.registry import Contribution
from gradir.ops.activation import LogSoftmax, Softmax
from gradir.ops.attention import Attention
from gradir.ops.elementwise import Cast
from gradir.ops.statistics import widened
from gradir.passes.precision import factors
from gradir.passes.precision.casting import require_scopes
from gradir.passes.precision.norms import gain
from gradir.passes.precision.options import AdaptiveScale
from gradir.passes.precision.products import contraction
from gradir.passes.precision.sweep import Part, ScaledSweep, times

_PROJECTION_GROWTH = 4
"""Room for the elements of a gradient that grow when a norm projects it."""


class AdaptiveSweep(ScaledSweep):
    """With a boolean `refresh`, each choice is state, and is only made anew where that holds."""

    def __init__(
        self,
        y: Tensor,
        seed: Tensor,
        xs: Sequence[Tensor],
        options: AdaptiveScale,
        refresh: Tensor | None = None,
        room: Tensor | float = 1,
    ) -> None:
        super().__init__(y, seed, xs, ops.constant(float(options.scale)))
        require_scopes(options.overrides, self.nodes)
        self._options, self._refresh, self._room = options, refresh, room
        self._weights = _weights(self.nodes)
        self._logits = _logits(self.nodes)
        self.updates: dict[Tensor, Tensor] = {}

    def common_scale(self, parts: Sequence[Part]) -> Tensor:
        gs = [apply_mask(part) for part in parts]
        if gs[0].dtype != FLOAT16:
            return super().common_scale(parts)
        options = self._options.in_scope(current_origin().scope)
        scales = [*map(self.scale_of, parts)]
        return self._choose(lambda: factors.common_scale(gs, scales, options, self._room))

    def contributions(self, node: Node, totals: Sequence[Contribution]) -> list[Contribution]:
        if Trait.NORMALIZES in node.op.traits and node.inputs[0].dtype == FLOAT16:
            return super().contributions(node, self._rescaled_for_norm(node, totals))
        if isinstance(node.op, Attention) and node.inputs[0].dtype == FLOAT16:
            return super().contributions(node, self._rescaled_for_attention(node, totals))
        g = totals[0]
        may_enter = isinstance(node.op, Cast) or Trait.CONTRACTS in node.op.traits
        enters_float16 = may_enter and node.inputs[0].dtype == FLOAT16
        if g is None or not enters_float16:
            return super().contributions(node, totals)
        parts: list[Contribution] = [None] * len(node.inputs)
        for index, operand in enumerate(node.inputs):
            if operand in self.active:
                factor = self._factor(node, index, apply_mask(g), self.scale_of(g))
                scaled = self.with_scale(times(g, factor), self.scale_of(g) * factor)
                parts[index] = super().contributions(node, [scaled])[index]
        return parts

    def _rescaled_for_norm(self, node: Node, totals: Sequence[Contribution]) -> list[Contribution]:
        """The gradients of a norm's results, wide, and scaled for that of x to fit halves."""
        options = self._options.in_scope(node.origin.scope)
        if totals[0] is None or options.method == "fixed" or node.inputs[0] not in self.active:
            return list(totals)
        g, scale = apply_mask(totals[0]), self.scale_of(totals[0])
        room, lognormal = self._room / _PROJECTION_GROWTH, options.cast == "lognormal"
        factor = self._choose(
            lambda: factors.cast_factor(
                widened(g) * gain(node), scale, options, room, lognormal=lognormal
            )
        )
        return [self.with_scale(widened(g) * factor, scale * factor), *totals[1:]]

    def _rescaled_for_attention(
        self, node: Node, totals: Sequence[Contribution]
    ) -> list[Contribution]:
        """The gradients of attention's results. One factor serves those of q, k and v."""
        assert isinstance(node.op, Attention)
        if totals[0] is None:
            return list(totals)
        options, (q, k, v) = self._options.in_scope(node.origin.scope), node.inputs[:3]
        g, scale, score_scale = apply_mask(totals[0]), self.scale_of(totals[0]), node.op.scale
        if options.method == "fixed":
            factor = _fixed(options.factor, scale, options)
        else:
            factor = self._choose(
                lambda: factors.attention_factor(
                    g, q, k, v, score_scale, scale, options, self._room
                )
            )
        return [self.with_scale(times(g, factor), scale * factor), *totals[1:]]

    def _factor(self, node: Node, index: int, g: Tensor, scale: Tensor) -> Tensor:
        """What `g` is multiplied by on its way to one operand."""
        options = self._options.in_scope(node.origin.scope)
        is_cast, is_weight = isinstance(node.op, Cast), node.inputs[index] in self._weights
        if options.method == "fixed":
            return _fixed(1 if is_cast or is_weight else options.factor, scale, options)
        if is_cast:
            is_logits = options.cast == "auto" and node.outputs[0] in self._logits
            lognormal = is_logits or options.cast == "lognormal"
            return self._choose(
                lambda: factors.cast_factor(g, scale, options, self._room, lognormal=lognormal)
            )
        other, sums = node.inputs[1 - index], contraction(node, index)
        if is_weight:
            return self._choose(lambda: factors.weight_factor(g, other, options))
        return self._choose(
            lambda: factors.product_factor(g, other, sums, scale, options, self._room)
        )

    def _choose(self, compute: Callable[[], Tensor]) -> Tensor:
        if self._refresh is None:
            return compute()
        last = ops.state(f"loss_scale.factor_{len(self.updates)}", 1.0)
        self.updates[last] = ops.cond(self._refresh, compute, lambda: last)
        return self.updates[last]


def _fixed(factor: float, scale: Tensor, options: AdaptiveScale) -> Tensor:
    return factors.capped(ops.constant(float(factor)), scale, replace(options, power_of_two=False))


def _weights(nodes: Sequence[Node]) -> set[Tensor]:
    """What comes from state and constants through no product, so that its gradient ends there."""
    weights: set[Tensor] = set()
    for node in nodes:
        ends = isinstance(node.op, Input) or Trait.CONTRACTS in node.op.traits
        if not ends and weights.issuperset(node.inputs):
            weights.update(node.outputs)
    return weights


def _logits(nodes: Sequence[Node]) -> set[Tensor]:
    """What reaches a softmax behind which no float16 follows, without passing through float16."""
    logits: set[Tensor] = set()
    before_float16: set[Tensor] = set()
    for node in reversed(nodes):
        if any(y.dtype == FLOAT16 or y in before_float16 for y in node.outputs):
            before_float16.update(node.inputs)
        elif isinstance(node.op, Softmax | LogSoftmax) or not logits.isdisjoint(node.outputs):
            logits.update(node.inputs)
    return logits
