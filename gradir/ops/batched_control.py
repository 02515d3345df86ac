"""The batching rules of control flow, which is control flow over batched bodies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradir.ir import Dim, Graph, ShapeError, Tensor, TensorType, register_batching
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops import reduction
from gradir.ops.batch_axis import count_examples, repeat_for_each, with_example_rank
from gradir.ops.batching import as_mapped, batch_body, batch_by_loop, is_mapped, warn_of_loop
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

    def skip() -> list[Tensor]:
        return [zeros((*chosen.shape, *y.shape), y.dtype) for y in body.outputs.values()]

    found: list[Tensor] = cond(
        reduction.any(chosen), lambda: _results_for(chosen, body, captures), skip
    )
    return found


def _results_for(chosen: Tensor, body: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    """The mapped results of `body`, with a chosen example standing in for those that are not.

    On their own values the body might give NaN, which would reach the gradients of shared tensors,
    or read out of range.
    """
    (count,), first = chosen.shape, reduction.argmax(chosen.astype("float32"))
    safe = [
        _select(chosen, x, stop_gradient(take(x, first, 0))) if is_mapped(x, formal) else x
        for x, formal in zip(operands, body.inputs.values(), strict=True)
    ]
    return _with_example_axes(batch_body(body, safe, count), body.outputs.values(), count)


def _select(chosen: Tensor, mapped: Tensor, other: Tensor) -> Tensor:
    return where(with_example_rank(chosen, mapped.ndim - 1), mapped, other)


@register_batching(Scan)
def _batch_scan(op: Scan, *operands: Tensor, mapped: Sequence[bool]) -> Sequence[Tensor]:
    count = count_examples(operands, mapped)
    first, sequences, captures = op.split(operands)
    pairs = zip(sequences, op.split(mapped)[1], strict=True)
    sequences = [swapaxes(x, 0, 1) if m else x for x, m in pairs]
    others = [*(x.type.with_shape(x.shape[1:]) for x in sequences), *(x.type for x in captures)]
    first, body = _settle_carry(op.body, first, others, count)
    return _examples_first(op, body, replace(op, body=body).apply(*first, *sequences, *captures))


@register_batching(While)
def _batch_while(
    op: While, limit: Tensor, going: Tensor, *operands: Tensor, mapped: Sequence[bool]
) -> Sequence[Tensor]:
    count = count_examples([limit, going, *operands], mapped)
    first, captures = operands[: op.carried], operands[op.carried :]
    if not (mapped[0] or mapped[1]):
        carry, body = _settle_carry(op.body, first, [x.type for x in captures], count)
        if not types_of(body.outputs)[-1].shape:  # all examples go on, or none
            outputs = replace(op, body=body).apply(limit, going, *carry, *captures)
            return _examples_first(op, body, outputs)
    return _until_all_stop(op, limit, going, operands, count)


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
        *results, goes_on = _results_for(running, op.body, [*carry, *operands[op.carried :]])
        carry = [_select(running, new, old) for new, old in zip(results, carry, strict=True)]
        return [running & goes_on & (carry[0] < limit), *carry]

    first = _with_example_axes(operands[: op.carried], op.body.inputs.values(), count)
    starts = going & (first[0] < limit)
    last: list[Tensor] = while_loop(lambda state: reduction.any(state[0]), step, [starts, *first])
    return last[1:]


def _with_example_axes(new: Iterable[Tensor], old: Iterable[Tensor], count: Dim) -> list[Tensor]:
    return [as_mapped(x, example, count) for x, example in zip(new, old, strict=False)]


def _examples_first(op: Scan | While, body: Graph, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a loop over the batched `body`, which stacks the steps before the examples."""
    mapped = _mapped_results(op.body, list(body.outputs.values()))
    stacks = list(zip(outputs, mapped, strict=False))[op.carried :]
    return [*outputs[: op.carried], *(swapaxes(y, 0, 1) if m else y for y, m in stacks)]


@register_batching(BindSize)
def _batch_bind_size(
    op: BindSize, n: Tensor, *captures: Tensor, mapped: Sequence[bool]
) -> Sequence[Tensor]:
    """Examples whose sizes differ cannot be stacked, so they are looped over."""
    if mapped[0]:
        warn_of_loop(
            "the gradient of a while loop that they may leave at different steps",
            "a gradient that is taken outside of vmap is batched",
        )
        return batch_by_loop(op, n, *captures, mapped=mapped)
    count = count_examples([n, *captures], mapped)
    inputs = placeholders([types_of(op.body.inputs)[0], *(x.type for x in captures)])
    return BindSize(body_graph(inputs, batch_body(op.body, inputs, count))).apply(n, *captures)


def _settle_carry(
    body: Graph, first: Sequence[Tensor], others: Sequence[TensorType], count: Dim
) -> tuple[list[Tensor], Graph]:
    """The first carry, and the batched body, which keeps the types of that carry.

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
    return carry, body_graph(inputs, results)


def _mapped_results(body: Graph, results: Sequence[Tensor]) -> list[bool]:
    return list(map(is_mapped, results, body.outputs.values()))


def _mapped_where(
    wanted: Sequence[bool], body: Graph, results: Sequence[Tensor], count: Dim
) -> list[Tensor]:
    """The batched results of `body`, with shared ones repeated where mapped ones are wanted."""
    triples = zip(results, wanted, _mapped_results(body, results), strict=True)
    return [repeat_for_each(y, count) if w and not m else y for y, w, m in triples]
