"""The batching driver, which turns the nodes of one example into nodes for all of them.

A *mapped* tensor has the examples along an added first axis. A *shared* one is the same for all,
and keeps its shape. So the rank of a new tensor, beside that of the old, says which it is.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

from gradir.ir import (
    Assign,
    Check,
    Composite,
    Dim,
    Graph,
    GraphError,
    Node,
    Op,
    ShapeError,
    Tensor,
    Trait,
    register_batching,
)
from gradir.ir.batching import BatchingRule, registered_batching
from gradir.ir.errors import FallbackWarning
from gradir.ir.leaves import placeholder
from gradir.ir.origin import current_origin
from gradir.ir.rewrite import substitute_tensors
from gradir.ops import reduction
from gradir.ops.batch_axis import (
    aligned,
    all_mapped,
    along_next_axes,
    count_examples,
    first_mapped,
    repeat_for_each,
)
from gradir.ops.looping import scan


def batch_tensors(
    results: Sequence[Tensor], replacements: Mapping[Tensor, Tensor], count: Dim
) -> list[Tensor]:
    """`results`, computed from the replacements, of which the mapped ones hold `count` examples."""

    def batch_node(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        mapped = tuple(map(is_mapped, operands, node.inputs))
        if not any(mapped):
            return None
        rule = batching_rule(node.op) or _LOOP
        if rule is _LOOP:
            _announce_missing_rule(node)
        if rule.takes_mapped:
            built = rule.build(node.op, *operands, mapped=mapped)
        else:
            built = rule.build(node.op, *all_mapped(operands, mapped))
        return _checked(node, [built] if isinstance(built, Tensor) else built, count)

    return substitute_tensors(results, replacements, batch_node)


def batch_body(body: Graph, operands: Sequence[Tensor], count: Dim) -> list[Tensor]:
    """The results of `body`, computed by ordinary nodes from operands that may be mapped."""
    actual = dict(zip(body.inputs.values(), operands, strict=True))
    return batch_tensors(list(body.outputs.values()), actual, count)


def is_mapped(new: Tensor, old: Tensor) -> bool:
    """Whether `new`, which stands for one example's `old`, has the examples' axis."""
    return new.ndim > old.ndim


def as_mapped(new: Tensor, old: Tensor, count: Dim) -> Tensor:
    """`new`, which stands for one example's `old`, repeated `count` times if it is shared."""
    return new if is_mapped(new, old) else repeat_for_each(new, count)


def batching_rule(op: Op) -> BatchingRule | None:
    """The rule that is registered, else one that follows from the op's traits or its expansion."""
    if rule := registered_batching(type(op)):
        return rule
    by_trait = (rule for traits, rule in _RULES_BY_TRAIT.items() if op.traits & traits)
    return next(by_trait, _EXPANSION if isinstance(op, Composite) else None)


def _batch_elementwise(op: Op, *operands: Tensor, mapped: Sequence[bool]) -> Sequence[Tensor]:
    return op.apply(*aligned(operands, mapped))


def _batch_along_axes(op: Op, *operands: Tensor) -> Sequence[Tensor]:
    return along_next_axes(op).apply(*operands)


def _batch_normalization(op: Op, *operands: Tensor, mapped: Sequence[bool]) -> Sequence[Tensor]:
    return along_next_axes(op).apply(*first_mapped(operands, mapped))


def _batch_expansion(op: Composite, *operands: Tensor, mapped: Sequence[bool]) -> Sequence[Tensor]:
    pairs = zip(operands, mapped, strict=True)
    examples = [placeholder(x.type.with_shape(x.shape[m:])) for x, m in pairs]
    actual = dict(zip(examples, operands, strict=True))
    return batch_tensors(op.expansion(*examples), actual, count_examples(operands, mapped))


def batch_by_loop(op: Op, *operands: Tensor, mapped: Sequence[bool]) -> Sequence[Tensor]:
    def step(_: None, elements: Mapping[int, Tensor]) -> tuple[None, Sequence[Tensor]]:
        return None, op.apply(*(elements.get(index, x) for index, x in enumerate(operands)))

    sequences = {index: x for index, x in enumerate(operands) if mapped[index]}
    stacked: Sequence[Tensor] = scan(step, None, sequences)[1]
    return stacked


_RULES_BY_TRAIT = {
    Trait.ELEMENTWISE: BatchingRule.of(_batch_elementwise),
    Trait.REDUCES | Trait.ALONG_AXES: BatchingRule.of(_batch_along_axes),
    Trait.NORMALIZES: BatchingRule.of(_batch_normalization),
}
_EXPANSION, _LOOP = BatchingRule.of(_batch_expansion), BatchingRule.of(batch_by_loop)


@register_batching(Assign)
def _batch_assign(
    op: Assign, carrier: Tensor, state: Tensor, value: Tensor, *, mapped: Sequence[bool]
) -> Tensor:
    if mapped[2]:
        raise GraphError(
            f"{state.describe()} cannot take a different value for each example of vmap",
            hint="return the value, and assign its mean outside; "
            "a layer with moving averages needs training=False",
            origin=current_origin(),
        )
    return op(carrier, state, value)


@register_batching(Check)
def _batch_check(
    op: Check, carrier: Tensor, condition: Tensor, *, mapped: Sequence[bool]
) -> Tensor:
    return op(carrier, reduction.all(condition) if mapped[1] else condition)


def _announce_missing_rule(node: Node) -> None:
    if sizes := node.bound_sizes():
        raise ShapeError(
            f"cannot vmap {node.op.kind}: the size {next(iter(sizes))} of its result "
            "is known only at run time, and may differ from one example to the next"
        )
    warn_of_loop(f"{node.op.kind}, which has no batching rule", "gr.register_batching adds one")


def warn_of_loop(subject: str, remedy: str) -> None:
    """Say that the node which is being batched is looped over the examples instead."""
    warnings.warn(
        f"vmap loops over the examples for {subject} ({current_origin()}); {remedy}",
        FallbackWarning,
        stacklevel=2,
    )


def _checked(node: Node, results: Sequence[Tensor], count: Dim) -> Sequence[Tensor]:
    wanted = [y.type.with_shape((count, *y.shape)) for y in node.outputs]
    if len(results) != len(wanted) or any(
        new.type not in (old.type, whole)
        for new, old, whole in zip(results, node.outputs, wanted, strict=True)
    ):
        given = [result.type for result in results]
        raise ShapeError(f"the batching rule of {node.op.kind} must give {wanted}, not {given}")
    return results
