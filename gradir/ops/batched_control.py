"""The batching rules of control flow, which is control flow over batched bodies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradir.ir import Dim, Graph, ShapeError, Tensor, TensorType, register_batching
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops import reduction
from gradir.ops.batch_axis import count_examples, repeat_for_each, with_example_rank
from gradir.ops.batching import batch_body, batch_by_loop, is_mapped
from gradir.ops.bodies import types_of
from gradir.ops.branching import Cond, cond
from gradir.ops.elementwise import stop_gradient, where
from gradir.ops.gather import take
from gradir.ops.looping import Scan
from gradir.ops.shape import swapaxes, zeros
from gradir.ops.sizing import BindSize
from gradir.ops.while_loops import While, while_loop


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


@register_batching(While)
def _batch_while(
    op: While, limit: Tensor, going: Tensor, *operands: Tensor, mapped: Sequence[bool]
) -> Sequence[Tensor]:
    count = count_examples([limit, going, *operands], mapped)
    first, captures = operands[: op.carried], operands[op.carried :]
    carry, inputs, results = _settle_carry(op.body, first, [x.type for x in captures], count)
    if limit.ndim or going.ndim or results[-1].ndim:
        return _until_all_stop(op, limit, going, operands, count)
    outputs = replace(op, body=body_graph(inputs, results)).apply(limit, going, *carry, *captures)
    stacks = list(zip(outputs, _mapped_results(op.body, results), strict=False))[op.carried :]
    return [*outputs[: op.carried], *(swapaxes(y, 0, 1) if m else y for y, m in stacks)]


def _until_all_stop(
    op: While, limit: Tensor, going: Tensor, operands: Sequence[Tensor], count: Dim
) -> list[Tensor]:
    """One loop for examples that stop at different steps. Each keeps its carry from then on."""
    if len(op.body.outputs) > op.carried + 1:
        raise ShapeError(
            f"cannot vmap a loop whose number of rows, {op.length}, may differ between examples"
        )

    def step(state: Sequence[Tensor]) -> list[Tensor]:
        running, *carry = state
        safe = _operands_for(running, op.body, [*carry, *operands[op.carried :]])
        *results, goes_on = _mapped_where(
            [True] * (op.carried + 1), op.body, batch_body(op.body, safe, count), count
        )
        carry = [_select(running, new, old) for new, old in zip(results, carry, strict=True)]
        return [running & goes_on & (carry[0] < limit), *carry]

    formal = list(op.body.inputs.values())
    first = _all_examples(operands[: op.carried], formal, count)
    starts = going & (first[0] < limit)
    last: list[Tensor] = while_loop(lambda state: reduction.any(state[0]), step, [starts, *first])
    return last[1:]


def _all_examples(tensors: Sequence[Tensor], formal: Sequence[Tensor], count: Dim) -> list[Tensor]:
    pairs = zip(tensors, formal, strict=False)
    return [x if is_mapped(x, old) else repeat_for_each(x, count) for x, old in pairs]


@register_batching(BindSize)
def _batch_bind_size(
    op: BindSize, n: Tensor, *captures: Tensor, mapped: Sequence[bool]
) -> Sequence[Tensor]:
    """Examples whose sizes differ share no tensor, so they take their turns."""
    if mapped[0]:
        return batch_by_loop(op, n, *captures, mapped=mapped)
    count = count_examples([n, *captures], mapped)
    inputs = placeholders([types_of(op.body.inputs)[0], *(x.type for x in captures)])
    return BindSize(body_graph(inputs, batch_body(op.body, inputs, count))).apply(n, *captures)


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
