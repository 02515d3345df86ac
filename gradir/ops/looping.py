"""A loop over the first axis of sequences, which carries values from one step to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gradir.ir import (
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
    Tensor,
    TensorType,
    as_dim,
)
from gradir.ir.dims import is_negative
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops import reduction
from gradir.ops.bodies import Argument, Trace, evaluate_body, types_of
from gradir.ops.branching import Cond, carry_effects
from gradir.ops.creation import DimValue, arange, as_tensor
from gradir.ops.nesting import flatten, outline, unflatten
from gradir.ops.shape import zeros

Item = TypeVar("Item")

_positions: ContextVar[tuple[Tensor, ...]] = ContextVar("positions", default=())


@dataclass(frozen=True)
class Scan(Op):
    """The operands are `carried` first values, `scanned` sequences, and the captures.

    The body takes one of each, a sequence's element for the sequence. It gives the next carried
    values and the step's outputs; the op gives the last carried values and the outputs, stacked.
    With `reverse` the steps run from the end, and each output stays at its element's position.
    """

    body: Graph
    carried: int
    scanned: int
    length: Dim
    reverse: bool = False

    def split(self, operands: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """Anything that is listed per operand: for the carry, the sequences and the captures."""
        items, end = list(operands), self.carried + self.scanned
        return items[: self.carried], items[self.carried : end], items[end:]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        carry, elements, captures = self.split(types_of(self.body.inputs))
        if list(operands) != [*carry, *map(self._stacked, elements), *captures]:
            raise ShapeError(f"the body of a scan of {self.length} steps does not take {operands}")
        results = types_of(self.body.outputs)
        require_same_carry("scan's step", carry, results)
        return (*carry, *map(self._stacked, results[self.carried :]))

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        carry, sequences, captures = self.split(operands)
        types = map(self._stacked, types_of(self.body.outputs)[self.carried :])
        stacks = [np.empty([int(dim) for dim in type.shape], type.dtype) for type in types]
        for index in range(self.length)[:: -1 if self.reverse else 1]:
            results = evaluate_body(self.body, [*carry, *(x[index] for x in sequences), *captures])
            carry = results[: self.carried]
            for stack, value in zip(stacks, results[self.carried :], strict=True):
                stack[index] = value
        return (*carry, *stacks)

    def to_onnx(self, emit: Emitter, *operands: str) -> tuple[str, ...]:
        """onnxruntime's Scan fails on an empty sequence, so a length that may be 0 is tested."""
        if isinstance(self.length, int) and self.length > 0:
            return _NonEmptyScan(**self.attributes()).to_onnx(emit, *operands)
        inputs = placeholders(map(emit.type_of, operands))
        results = _NonEmptyScan(**self.attributes()).apply(*inputs)
        empty = [zeros(y.shape, y.dtype) for y in results[self.carried :]]
        skip = body_graph(inputs, [*inputs[: self.carried], *empty])
        run = skip if self.length == 0 else body_graph(inputs, results)
        length = DimValue(self.length, INT64).to_onnx(emit)
        has_steps = emit.node("Greater", length, emit.constant(0, INT64))
        return Cond(run, skip).to_onnx(emit, has_steps, *operands)

    def _stacked(self, element: TensorType) -> TensorType:
        return element.with_shape((self.length, *element.shape))


class _NonEmptyScan(Scan):
    def to_onnx(self, emit: Emitter, *operands: str) -> tuple[str, ...]:
        carry, sequences, captures = self.split(operands)
        count, direction = len(self.body.outputs), [int(self.reverse)]
        directions = {
            "scan_input_directions": direction * self.scanned,
            "scan_output_directions": direction * (count - self.carried),
        }
        return emit.multi_node(
            "Scan",
            count,
            *carry,
            *sequences,
            body=emit.body(self.body, captures),
            num_scan_inputs=self.scanned,
            **{name: values for name, values in directions.items() if any(values)},
        )


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: DimLike | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each `x` along the first axis of `xs`, from `init`.

    Returns the last carry and the stacked `y`. Each of these may be a tensor, None, or a tuple,
    list or dict of them. `step` is called once, now, and may use any tensor. Without `xs` the
    loop runs `length` times. With `reverse` it starts at the end.
    """
    first, sequences = ([as_tensor(leaf) for leaf in flatten(nest)] for nest in (init, xs))
    steps = _common_length(sequences, length)
    sequences.append(arange(steps))
    trace = Trace([*map(Argument(), first), *map(Argument(is_element=True), sequences)])
    carry, elements = trace.arguments[: len(first)], trace.arguments[len(first) :]
    with at_position(elements[-1]):
        following, ys = _checked_pair(step(unflatten(init, carry), unflatten(xs, elements)), init)
    results = [as_tensor(t, old.dtype) for t, old in zip(flatten(following), first, strict=True)]
    results += map(as_tensor, flatten(ys))
    if not results:
        return following, ys
    trace.close(results, hoist=True)

    effects, reads = trace.effects, trace.reads
    varying = [node.inputs[-1] for node in effects if trace.varies(node.inputs[-1])]
    for node in effects:
        if isinstance(node.op, Assign) and node.inputs[-1] in varying:
            raise GraphError(
                f"{node.inputs[1].describe()} cannot take a new value in each step of a scan",
                hint="put the value in the carry, and assign it after the loop",
                origin=node.origin,
            )
    used = {element: x for element, x in zip(elements, sequences, strict=True) if element in reads}
    used = used or {elements[-1]: sequences[-1]}  # ONNX needs a sequence
    body = trace.body([*carry, *used, *trace.captures], [*results, *varying])
    outputs = Scan(body, len(first), len(used), steps, bool(reverse)).apply(
        *first, *used.values(), *trace.captures
    )
    always = dict(zip(varying, map(reduction.all, outputs[len(results) :]), strict=True))
    values = [always.get(node.inputs[-1], node.inputs[-1]) for node in effects]
    final = carry_effects(outputs[: len(results)], effects, values)
    return unflatten(init, final), unflatten(ys, final[len(first) :])


def require_same_carry(
    step: str, carry: Sequence[TensorType], results: Sequence[TensorType]
) -> None:
    for before, after in zip(carry, results, strict=False):
        if before != after:
            raise (ShapeError if before.dtype == after.dtype else DTypeError)(
                f"{step} must keep the carry's type, but turns {before} into {after}",
                hint="give the first value the full shape and the element type",
            )


def loop_positions() -> tuple[Tensor, ...]:
    """The step's number in each loop whose step is being built, from the outermost inwards."""
    return _positions.get()


@contextmanager
def at_position(position: Tensor) -> Iterator[None]:
    """Random draws that are built inside differ for each value of the integer `position`."""
    token = _positions.set((*_positions.get(), position))
    try:
        yield
    finally:
        _positions.reset(token)


def _common_length(sequences: Sequence[Tensor], length: DimLike | None) -> Dim:
    for x in sequences:
        if not x.shape:
            raise ShapeError(
                f"cannot scan over the scalar {x.type}",
                hint="a list holds several sequences: pass one as an array",
            )
    given = [] if length is None else [as_dim(length)]
    lengths = list(dict.fromkeys([*(x.shape[0] for x in sequences), *given]))
    if len(lengths) > 1:
        raise ShapeError(f"scan needs one length, not {' and '.join(map(str, lengths))}")
    if not lengths or is_negative(lengths[0]):
        raise ShapeError("scan needs sequences to run over, or a length that is not negative")
    return lengths[0]


def _checked_pair(returned: Any, init: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ShapeError(
            f"scan's step must return a pair (carry, y), not {outline(returned)}",
            hint="return None for either if there is none",
        )
    if outline(returned[0]) != outline(init):
        raise ShapeError(
            f"scan's step must keep the carry's structure, "
            f"but turns {outline(init)} into {outline(returned[0])}"
        )
    return returned[0], returned[1]
