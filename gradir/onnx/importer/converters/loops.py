"""Loop. It becomes a scan if its steps can be counted at import, and otherwise a while loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import count, starmap

from onnx import GraphProto

from gradir import ops
from gradir.ir import INT64, Dim, Symbolic, Tensor, as_dim, upstream
from gradir.ir.dims import names_in, substitute
from gradir.ir.rewrite import substitute_tensors
from gradir.ir.tensor import next_serial
from gradir.onnx import limits
from gradir.onnx.importer.converters.control import as_carry, step_results, tensors_only
from gradir.onnx.importer.counting import Counters, find_counters, scalar_dim
from gradir.onnx.importer.matching import always_agree
from gradir.onnx.importer.node import OnnxNode, Value
from gradir.onnx.importer.stacked import StackedSequence, stacked
from gradir.onnx.importer.structure import reads
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.ops.gather import Take
from gradir.ops.looping import at_position
from gradir.ops.while_loops import NO_LIMIT, LoopTrace

Tensors = list[Tensor]


@imports("Loop")
def _loop(
    node: OnnxNode, limit: Tensor | None = None, starts: Tensor | None = None, *initial: Value
) -> tuple[Value, ...]:
    limit = ops.constant(NO_LIMIT) if limit is None else limit.reshape(())
    starts = ops.constant(True) if starts is None else starts.reshape(())
    sizes = node.frame.source.fresh_sizes
    known_sizes = len(sizes)
    try:
        return _rolled(node, limit, starts, initial)
    except UntranslatableError:
        del sizes[known_sizes:]
        if (results := _unrolled(node, limit, starts, initial)) is None:
            raise
        return results


def _rolled(
    node: OnnxNode, limit: Tensor, starts: Tensor, initial: Sequence[Value]
) -> tuple[Value, ...]:
    """Only tensors that change are carried, since a gradient stores the carry of every step."""
    appended = _appended_items(node["body"], len(initial))
    varying = [i for i in range(len(initial)) if appended[i] != 0]
    lists = [i for i in varying if appended[i] and not isinstance(initial[i], Tensor)]
    carried = [i for i in varying if i not in lists]
    first = tensors_only([initial[i] for i in carried])

    loop = LoopTrace(first)
    values: dict[int, Value] = dict(enumerate(initial))
    given = values | dict(zip(carried, loop.carry, strict=True))
    given.update((index, []) for index in lists)
    source = node.frame.source
    most = scalar_dim(source.tracker, limit)
    with at_position(loop.position), source.loops.enter(loop.position, loop.carry, most):
        # onnxruntime heeds the body's condition even if the Loop has none.
        test, *results = step_results(node, [loop.position, ops.constant(True), *given.values()])
    goes_on, *following = tensors_only([test, *(results[i] for i in carried)])
    rows = [*tensors_only(results[len(initial) :]), *(stacked(results[i]) for i in lists)]

    outputs = _run(node, loop, limit, starts, goes_on.reshape(()), first, following, rows)
    values |= zip(carried, outputs, strict=False)
    for index, items in zip(lists, outputs[len(outputs) - len(lists) :], strict=True):
        sequence = StackedSequence(items.reshape(items.shape[0] * items.shape[1], *items.shape[2:]))
        values[index] = sequence.after(initial[index])
    return (*values.values(), *outputs[len(carried) : len(outputs) - len(lists)])


def _run(
    node: OnnxNode,
    loop: LoopTrace,
    limit: Tensor,
    starts: Tensor,
    goes_on: Tensor,
    first: Tensors,
    following: Tensors,
    rows: Tensors,
) -> Tensors:
    """The last carry and the stacked rows."""
    source = node.frame.source
    fitted = as_carry(following, first)
    counters = Counters(loop.position, find_counters(first, loop.carry, fitted, source.tracker))
    most, begins = (scalar_dim(source.tracker, x) for x in (limit, starts))
    steps = None if most is None or begins is None else counters.count_steps(most, begins, goes_on)
    # A scan of a dynamic length has no other form, so there a run checks what is assumed here.
    pairs = (
        pair
        for x, y in zip(first, following, strict=True)
        for pair in zip(x.shape, y.shape, strict=True)
    )
    if not isinstance(steps, Symbolic) and not all(starmap(_is_same_size, pairs)):
        raise UntranslatableError("what it carries changes shape from step to step")
    if steps is not None:
        return _scan(loop, counters, steps, first, [*fitted, *rows])
    length = source.new_size("Loop") if rows else 0
    return loop.close(limit, starts, goes_on, fitted, rows, length)


def _is_same_size(before: Dim, after: Dim) -> bool:
    """Files give one size several names, and may fix it in one place only. But a 1 broadcasts."""
    alike = {name.text: as_dim("size") for name in names_in([before, after])}
    if isinstance(before, int) != isinstance(after, int):
        return 1 not in (before, after)
    return always_agree(substitute(before, alike), substitute(after, alike))


def _scan(
    loop: LoopTrace, counters: Counters, steps: Dim, first: Tensors, results: Tensors
) -> Tensors:
    """What a step reads as `x[counter]` is scanned, lest its gradient fill all of x each time."""
    sequences = {loop.position: ops.arange(steps)}
    varying = {loop.position, *loop.carry}
    for node in upstream(results, stop=set(varying)):
        if varying.isdisjoint(node.inputs):
            continue
        match node.op, node.inputs:
            case Take(axis), [x, index] if x not in varying:
                if positions := counters.progression(index):
                    indices = positions.over(steps).reshape(steps, *index.shape)
                    sequences[node.outputs[0]] = ops.moveaxis(Take(axis)(x, indices), axis, 0)
        varying.update(node.outputs)

    def step(carry: Tensors, elements: Tensors) -> tuple[Tensors, Tensors]:
        actual = dict(zip([*loop.carry, *sequences], [*carry, *elements], strict=True))
        found = substitute_tensors(results, actual)
        return found[: len(carry)], found[len(carry) :]

    last, stacks = ops.scan(step, first, list(sequences.values()))
    return [*last, *stacks]


def _appended_items(body: GraphProto, carried: int) -> list[int | None]:
    """For each carried value, how many items a step appends to it, if it does nothing else.

    0 is for a value that the body hands on unchanged.
    """
    producers = {name: node for node in body.node for name in node.output}
    uses = Counter(name for node in body.node for name in reads(node))
    uses.update(output.name for output in body.output)

    def follow(name: str, start: str) -> int | None:
        chain, items = [name], 0
        while (node := producers.get(chain[-1])) and len(chain) <= len(producers):
            is_append = node.op_type == "SequenceInsert" and not any(node.input[2:])
            if node.domain or not (is_append or node.op_type == "Identity"):
                return None
            chain.append(node.input[0])
            items += is_append
        is_private = all(uses[link] == 1 for link in chain)
        return items if chain[-1] == start and (is_private or not items) else None

    return [follow(body.output[i + 1].name, body.input[i + 2].name) for i in range(carried)]


def _unrolled(
    node: OnnxNode, limit: Tensor, goes_on: Tensor, initial: Sequence[Value]
) -> tuple[Value, ...] | None:
    """A loop of a few known steps, written out. Each step may then have shapes of its own."""
    source = node.frame.source
    most, start, known_sizes = (
        scalar_dim(source.tracker, limit),
        next_serial(),
        len(source.fresh_sizes),
    )
    carry = list(initial)
    rows: list[Tensors] = []
    for step in count():
        holds = scalar_dim(source.tracker, goes_on)
        is_cheap = (
            step <= limits.MAX_UNROLLED_STEPS and next_serial() - start < limits.MAX_UNROLLED_NODES
        )
        if not (isinstance(most, int) and isinstance(holds, int) and is_cheap):
            break
        if not holds or step >= most:
            if not rows:
                break
            return (*carry, *map(stacked, zip(*rows, strict=True)))
        try:
            test, *results = step_results(node, [ops.constant(step, INT64), goes_on, *carry])
        except UntranslatableError:
            break
        (goes_on,), carry = tensors_only([test]), results[: len(carry)]
        rows.append(tensors_only(results[len(carry) :]))
    del source.fresh_sizes[known_sizes:]
    return None
