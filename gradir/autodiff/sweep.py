"""The reverse sweep. It sums fan-out, undoes broadcasting and carries origins for the rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import reduce
from operator import add, or_

from gradir import ops
from gradir.autodiff.masks import add_mask, apply_mask, mask_for_operands, unbroadcast
from gradir.ir import (
    Composite,
    Masked,
    Node,
    Role,
    Tensor,
    derived_from,
    register_gradient,
    upstream,
)
from gradir.ir.effects import value_operands
from gradir.ir.errors import GradientError, ShapeError, UnimplementedGradientError
from gradir.ir.leaves import placeholder
from gradir.ir.registry import Contribution, gradient_rule
from gradir.ir.rewrite import substitute_tensors
from gradir.ops.elementwise import Not, StopGradient
from gradir.ops.stabilized import Stabilized, written_pieces


def pull_back(seeds: Iterable[tuple[Tensor, Tensor]], xs: Sequence[Tensor]) -> list[Tensor | None]:
    """For pairs (y, cotangent), the gradient of the sum of y * cotangent by each x, or None."""
    return Sweep(seeds, xs).run()


class Sweep:
    """One pass from the seeds back to `xs`. Only nodes that lie between them are visited."""

    def __init__(self, seeds: Iterable[tuple[Tensor, Tensor]], xs: Sequence[Tensor]) -> None:
        self.xs = xs
        self.pending: dict[Tensor, list[Tensor | Masked]] = defaultdict(list)
        for y, cotangent in seeds:
            self.pending[y].append(cotangent)
        self.nodes = upstream(self.pending)
        self.active = depending_on(xs, self.nodes)

    def run(self) -> list[Tensor | None]:
        found: dict[Tensor, Tensor | None] = dict.fromkeys(self.xs)
        missing: list[Node] = []
        for node in reversed(self.nodes):
            if not any(y in self.pending for y in node.outputs):
                continue
            with derived_from(node.origin.as_role(Role.GRADIENT)):
                totals = [self.total(self.pending.pop(y, [])) for y in node.outputs]
                for y, total in zip(node.outputs, totals, strict=True):
                    if y in found and total is not None:
                        found[y] = self.finish(total)
                if not any(operand in self.active for operand in node.inputs):
                    continue
                if gradient_rule(type(node.op)):
                    self.propagate(node, totals)
                else:
                    missing.append(node)
                    self._pretend_to_propagate(node)
        if missing:
            raise _unimplemented(missing[::-1])
        return [found[x] for x in self.xs]

    def total(self, parts: Sequence[Tensor | Masked]) -> Contribution:
        """The sum of a tensor's gradients from all its consumers."""
        if len(parts) < 2:
            return parts[0] if parts else None
        total: Tensor = reduce(add, map(apply_mask, parts))
        masks = [part.mask for part in parts if isinstance(part, Masked)]
        has_opposites = any(isinstance(m.op, Not) and m.inputs[0] in masks for m in masks)
        if len(masks) < len(parts) or has_opposites:
            return total
        return Masked(total, reduce(or_, dict.fromkeys(masks)))

    def finish(self, total: Tensor | Masked) -> Tensor:
        """A gradient that was asked for, as it is returned."""
        return apply_mask(total)

    def propagate(self, node: Node, totals: Sequence[Contribution]) -> None:
        """Hand the gradients of a node's results on to its operands."""
        for operand, part in zip(node.inputs, self.contributions(node, totals), strict=True):
            if part is not None:
                self.pending[operand].append(part)

    def contributions(self, node: Node, totals: Sequence[Contribution]) -> list[Contribution]:
        """What a node adds to the gradient of each operand."""
        mask = None
        if isinstance(first := totals[0], Masked):
            mask = mask_for_operands(node, first.mask)
            totals = totals if mask is None else [first.value]
        parts = self.apply_rule(node, [None if t is None else apply_mask(t) for t in totals])
        return [
            None if part is None or x not in self.active else _fit(add_mask(part, mask), x, node)
            for x, part in zip(node.inputs, parts, strict=True)
        ]

    def apply_rule(self, node: Node, gradients: Sequence[Tensor | None]) -> Sequence[Contribution]:
        if isinstance(node.op, Stabilized) and not written_pieces(node).isdisjoint(self.xs):
            return [None, *gradients, *[None] * (len(node.inputs) - 2)]
        rule = gradient_rule(type(node.op))
        assert rule is not None
        g, y = (
            (gradients[0], node.outputs[0])
            if len(gradients) == 1
            else (tuple(gradients), node.outputs)
        )
        wanted = tuple(operand in self.active for operand in node.inputs)
        parts = rule.build(
            node.op, g, y, *node.inputs, **({"wanted": wanted} if rule.takes_wanted else {})
        )
        if not isinstance(parts, tuple | list) or len(parts) != len(node.inputs):
            raise GradientError(
                f"the gradient rule of {node.op.kind} must return a tuple of {len(node.inputs)}",
                origin=node.origin,
            )
        return parts

    def _pretend_to_propagate(self, node: Node) -> None:
        """Carry on past an op without a rule, so that one error can list them all."""
        for operand in node.inputs:
            if operand in self.active:
                self.pending[operand].append(ops.zeros_like(operand))


@register_gradient(Composite, linear=True)
def _composite_gradient(
    op: Composite,
    g: Tensor | Sequence[Tensor | None],
    y: Tensor | Sequence[Tensor],
    *operands: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    return pull_back_through(op.expansion, operands, [g] if isinstance(g, Tensor) else g, wanted)


def pull_back_through(
    build: Callable[..., Sequence[Tensor]],
    operands: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The partial gradients of `build(*operands)`, even if operands repeat or feed each other."""
    stand_ins = [placeholder(operand.type) for operand in operands]
    xs = [x for x, is_wanted in zip(stand_ins, wanted, strict=True) if is_wanted]
    seeds = [(y, g) for y, g in zip(build(*stand_ins), cotangents, strict=True) if g is not None]
    found = {x: dx for x, dx in zip(xs, pull_back(seeds, xs), strict=True) if dx is not None}
    actual = {g: g for _, g in seeds} | dict(zip(stand_ins, operands, strict=True))
    gradients = dict(zip(found, substitute_tensors(list(found.values()), actual), strict=True))
    return [gradients.get(x) for x in stand_ins]


def depending_on(xs: Collection[Tensor], nodes: Sequence[Node]) -> set[Tensor]:
    """`xs` and the float tensors through which a gradient can flow back to them."""
    active = set(xs)
    for node in nodes:
        operands = node.inputs if isinstance(node.op, Stabilized) else value_operands(node)
        if not isinstance(node.op, StopGradient) and not active.isdisjoint(operands):
            active.update(y for y in node.outputs if y.type.is_float)
    return active


def _fit(part: Tensor | Masked, operand: Tensor, node: Node) -> Tensor | Masked:
    """Undo broadcasting, so that the gradient has its operand's type."""
    value = part.value if isinstance(part, Masked) else part
    if value.type == operand.type:
        return part
    if value.dtype == operand.dtype:
        with suppress(ShapeError):
            return unbroadcast(part, operand)
    raise GradientError(
        f"the gradient rule of {node.op.kind} gave {value.type} for an operand {operand.type}",
        origin=node.origin,
    )


def _unimplemented(nodes: Sequence[Node]) -> UnimplementedGradientError:
    places = [
        f"\n  {n.op.kind}, which gives {n.outputs[0].describe()}, {n.origin}"
        + (n.op.remark and f": {n.op.remark}")
        for n in nodes
    ]
    return UnimplementedGradientError(
        "no gradient is registered for these ops on the gradient's path:" + "".join(places),
        hint="register one with gr.register_gradient, or cut the path with gr.stop_gradient",
    )
