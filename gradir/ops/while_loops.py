"""A loop that runs until a condition fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gradir.ir import (
    BOOL,
    INT64,
    Array,
    Assign,
    Dim,
    DimLike,
    DTypeError,
    Emitter,
    Graph,
    GraphError,
    Op,
    ShapeError,
    Symbolic,
    Tensor,
    TensorType,
    as_dim,
)
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholder
from gradir.ir.options import require_count
from gradir.ir.types import require_kind
from gradir.ops.bodies import Argument, Trace, evaluate_body, types_of
from gradir.ops.branching import carry_effects
from gradir.ops.creation import as_tensor, constant
from gradir.ops.looping import Scan, at_position, require_same_carry
from gradir.ops.nesting import flatten, outline, unflatten

NO_LIMIT = 2**63 - 1
_COUNT, _FLAG = TensorType(INT64, ()), TensorType(BOOL, ())


@dataclass(frozen=True)
class While(Op):
    """The operands are the most steps to take, whether to take one, the carry and the captures.

    The body takes the `carried` values and the captures. It gives the next carried values, the
    step's outputs, and whether to go on. The op gives the last carried values and the outputs,
    stacked. The first carried value counts the steps from 0. If there are outputs, `length` is the
    size that the op binds to that count.
    """

    foldable: ClassVar[bool] = False  # it need not end
    binds_sizes: ClassVar[bool] = True
    body: Graph
    carried: int
    length: Dim = 0

    def infer(
        self, limit: TensorType, going: TensorType, *operands: TensorType
    ) -> tuple[TensorType, ...]:
        if (limit, going, operands) != (_COUNT, _FLAG, types_of(self.body.inputs)):
            raise ShapeError(f"the body of a while loop does not take {operands}")
        carry = operands[: self.carried]
        require_same_carry("while_loop's body", carry, types_of(self.body.outputs))
        return (*carry, *(y.with_shape((self.length, *y.shape)) for y in self._step_outputs))

    def evaluate(self, limit: Array, going: Array, *operands: Array) -> tuple[Array, ...]:
        carry, captures = operands[: self.carried], operands[self.carried :]
        rows = []
        while going and carry[0] < limit:
            *results, going = evaluate_body(self.body, [*carry, *captures])
            carry = tuple(results[: self.carried])
            rows.append(results[self.carried :])
        stacks = (
            np.reshape([row[index] for row in rows], (len(rows), *y.shape))
            for index, y in enumerate(self._step_outputs)
        )
        return (*carry, *stacks)

    def to_onnx(self, emit: Emitter, limit: str, going: str, *operands: str) -> tuple[str, ...]:
        *results, condition = self.body.outputs.items()
        unread = [placeholder(_COUNT, "iteration"), placeholder(_FLAG, "going")]
        body = self.body.replace(
            inputs=[*unread, *self.body.inputs.values()],
            outputs=dict([condition, *results]),
            order=[*(x.node for x in unread), *self.body.nodes],
        )
        carry, captures = operands[: self.carried], operands[self.carried :]
        values = emit.multi_node(
            "Loop", len(results), limit, going, *carry, body=emit.body(body, captures)
        )
        stacks = zip(values[self.carried :], self._step_outputs, strict=True)
        return (*values[: self.carried], *(_with_row_shape(emit, *pair) for pair in stacks))

    def as_scan(self, length: Dim) -> Scan:
        """The scan that takes `length` of these steps, over one int64 sequence that it ignores."""
        inputs, results = list(self.body.inputs.values()), list(self.body.outputs.values())
        inputs.insert(self.carried, placeholder(_COUNT, "iteration"))
        return Scan(body_graph(inputs, results[:-1]), self.carried, 1, length)

    @property
    def _step_outputs(self) -> Sequence[TensorType]:
        return types_of(self.body.outputs)[self.carried : -1]


def _with_row_shape(emit: Emitter, stack: str, row: TensorType) -> str:
    """After no step at all, onnxruntime takes each named size of a row to be 0."""
    if row.is_static:
        return stack
    shape = emit.node("Concat", emit.node("Shape", stack, end=1), emit.sizes(row.shape), axis=0)
    return emit.node("Reshape", stack, shape, allowzero=1)


class LoopTrace:
    """Create one, build a step on its `carry`, and then `close` it into a while loop."""

    def __init__(self, first: Sequence[Tensor]) -> None:
        self._first = [constant(0), *first]
        self._trace = Trace(map(Argument(), self._first))
        self.position, *self.carry = self._trace.arguments
        """The step's number, and the values that it starts with."""

    def close(
        self,
        limit: Tensor,
        starts: Tensor,
        goes_on: Tensor,
        following: Sequence[Tensor],
        outputs: Sequence[Tensor] = (),
        length: Dim = 0,
    ) -> list[Tensor]:
        """The last carry, and the `outputs` of all steps, stacked along the new size `length`.

        Nothing is hoisted out of the body: if no step runs, it must not fail or give a NaN.
        """
        trace, carry = self._trace, [self.position + 1, *following]
        trace.close([*carry, *outputs, goes_on])
        checks = trace.effects
        for node in checks:
            if isinstance(node.op, Assign):
                raise GraphError(
                    f"{node.inputs[1].describe()} cannot take a new value in a while loop",
                    hint="put the value in the carry, and assign it after the loop",
                    origin=node.origin,
                )
        # A check is carried as the flag that it has held in every step so far.
        true = [constant(True) for _ in checks]
        held = [placeholder(_FLAG) for _ in checks]
        trace.arguments += held
        carry += [flag & node.inputs[-1] for flag, node in zip(held, checks, strict=True)]
        results = [*carry, *outputs, goes_on]
        trace.close(results)
        body = trace.body([*trace.arguments, *trace.captures], results)
        found = While(body, len(carry), length).apply(
            limit, starts, *self._first, *true, *trace.captures
        )
        flags = found[len(self._first) : len(carry)]
        return carry_effects([*found[1 : len(self._first)], *found[len(carry) :]], checks, flags)


def while_loop(
    condition: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    max_steps: DimLike | Tensor | None = None,
) -> Any:
    """Repeat `carry = body(carry)` from `init` while `condition(carry)` holds; the last carry.

    The carry may be a tensor, or a tuple, list or dict of them. Both functions are called now, and
    may use any tensor. After `max_steps` steps the loop ends without an error, even if the
    condition still holds. Gradients are those of the steps that ran.
    """
    if not (callable(condition) and callable(body)):
        raise DTypeError("the condition and the body of while_loop must be functions")
    limit, first = _limit(max_steps), [as_tensor(leaf) for leaf in flatten(init)]
    starts = _checked_flag(condition(unflatten(init, first)))
    loop = LoopTrace(first)
    with at_position(loop.position):
        returned = body(unflatten(init, loop.carry))
        if outline(returned) != outline(init):
            raise ShapeError(
                f"while_loop's body must keep the carry's structure, "
                f"but turns {outline(init)} into {outline(returned)}"
            )
        pairs = zip(flatten(returned), first, strict=True)
        following = [as_tensor(new, old.dtype) for new, old in pairs]
        types = ([x.type for x in carry] for carry in (first, following))
        require_same_carry("while_loop's body", *types)
        goes_on = _checked_flag(condition(unflatten(init, following)))
    return unflatten(init, loop.close(limit, starts, goes_on, following))


def _limit(max_steps: DimLike | Tensor | None) -> Tensor:
    if isinstance(max_steps, Tensor):
        require_kind("count steps with", max_steps.type, "iu")
        if max_steps.size != 1:
            raise ShapeError(f"max_steps must be one integer, not {max_steps.type}")
        return max_steps.reshape(()).astype(INT64)
    if isinstance(max_steps, Symbolic | str):
        return constant(as_dim(max_steps))
    steps = NO_LIMIT if max_steps is None else require_count("max_steps", max_steps, 0)
    return constant(min(steps, NO_LIMIT))


def _checked_flag(returned: Any) -> Tensor:
    flag = as_tensor(returned)
    if flag.dtype != BOOL or flag.size != 1:
        raise (DTypeError if flag.dtype != BOOL else ShapeError)(
            f"the condition of while_loop must give one boolean, not {flag.type}",
            hint="gr.any and gr.all make one of many",
        )
    return flag.reshape(())
