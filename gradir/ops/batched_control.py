"""The batching rules of control flow, which is control flow over batched bodies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradir.ir import Dim, Graph, Tensor, TensorType, register_batching
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops import reduction
from gradir.ops.batch_axis import count_examples, repeat_for_each, with_example_rank
from gradir.ops.batching import batch_body, is_mapped
from gradir.ops.branching import Cond, cond
from gradir.ops.elementwise import stop_gradient, where
from gradir.ops.gather import take
from gradir.ops.looping import Scan
from gradir.ops.shape import swapaxes, zeros


@register_batching(Cond)
def _batch_cond(
    op: Cond, condition: Tensor, *captures: Tensor, mapped: Sequence[bool]
) -> Sequence[Tensor]:
    count = count_examples([condition, *captures], mapped)
    if mapped[0]:
        if_true = _branch_for(condition, op.if_true, captures)
        if_false = _branch_for(~condition, op.if_false, captures)
        return [_select(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]
    inputs = placeholders(x.type for x in captures)
    sides = [batch_body(body, inputs, count) for body in op.bodies]
    varies = [a or b for a, b in zip(*map(_mapped_results, op.bodies, sides), strict=True)]
    bodies = [
        body_graph(inputs, _mapped_where(varies, body, results, count))
        for body, results in zip(op.bodies, sides, strict=True)
    ]
    return Cond(*bodies).apply(condition, *captures)


def _branch_for(chosen: Tensor, body: Graph, captures: Sequence[Tensor]) -> Sequence[Tensor]:
    """The mapped results of `body`, right for the `chosen` examples. It runs if there is one."""
    (count,), results = chosen.shape, body.outputs.values()

    def run() -> list[Tensor]:
        found = batch_body(body, _operands_for(chosen, body, captures), count)
        return _mapped_where([True] * len(found), body, found, count)

    def skip() -> list[Tensor]:
        return [zeros((count, *y.shape), y.dtype) for y in results]

    found: list[Tensor] = cond(reduction.any(chosen), run, skip)
    return found


def _operands_for(chosen: Tensor, body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands of `body`, in which a chosen example stands in for those that are not.

    On their own values the body might give NaN, which would reach the gradients of shared tensors,
    or read out of range.
    """
    first = reduction.argmax(chosen.astype("float32"))
    return [
        _select(chosen, x, stop_gradient(take(x, first, 0))) if is_mapped(x, formal) else x
        for x, formal in zip(operands, body.inputs.values(), strict=True)
    ]


def _select(chosen: Tensor, mapped: Tensor, other: Tensor) -> Tensor:
    return where(with_example_rank(chosen, mapped.ndim - 1), mapped, other)


@register_batching(Scan)
def _batch_scan(op: Scan, *operands: Tensor, mapped: Sequence[bool]) -> Sequence[Tensor]:
    count = count_examples(operands, mapped)
    first, sequences, captures = op.split(operands)
    pairs = zip(sequences, op.split(mapped)[1], strict=True)
    sequences = [swapaxes(x, 0, 1) if m else x for x, m in pairs]
    others = [*(x.type.with_shape(x.shape[1:]) for x in sequences), *(x.type for x in captures)]
    first, inputs, results = _settle_carry(op.body, first, others, count)
    outputs = replace(op, body=body_graph(inputs, results)).apply(*first, *sequences, *captures)
    stacks = list(zip(outputs, _mapped_results(op.body, results), strict=True))[op.carried :]
    return [*outputs[: op.carried], *(swapaxes(y, 0, 1) if m else y for y, m in stacks)]


def _settle_carry(
    body: Graph, first: Sequence[Tensor], others: Sequence[TensorType], count: Dim
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The first carry, and the batched body's inputs and results, whose carries have its types.

    A value that starts out shared must be mapped from the start if any step makes it so.
    """
    carry = list(first)
    while True:
        inputs = placeholders([*(x.type for x in carry), *others])
        results = batch_body(body, inputs, count)
        grown = list(map(is_mapped, results, carry))
        if not any(grown):
            break
        carry = [repeat_for_each(x, count) if g else x for x, g in zip(carry, grown, strict=True)]
    for index, x in enumerate(carry):
        if is_mapped(x, results[index]):
            results[index] = repeat_for_each(results[index], count)
    return carry, inputs, results


def _mapped_results(body: Graph, results: Sequence[Tensor]) -> list[bool]:
    return list(map(is_mapped, results, body.outputs.values()))


def _mapped_where(
    wanted: Sequence[bool], body: Graph, results: Sequence[Tensor], count: Dim
) -> list[Tensor]:
    """The batched results of `body`, with shared ones repeated where mapped ones are wanted."""
    triples = zip(results, wanted, _mapped_results(body, results), strict=True)
    return [repeat_for_each(y, count) if w and not m else y for y, w, m in triples]
