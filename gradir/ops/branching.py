"""A choice between two computations, of which only one runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

from gradir.ir import (
    BOOL,
    FLOAT32,
    INT64,
    Array,
    Assign,
    Dim,
    DTypeError,
    Emitter,
    Graph,
    GraphError,
    Node,
    Op,
    ShapeError,
    Tensor,
    TensorLike,
    TensorType,
)
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops.bodies import Trace, evaluate_body, types_of
from gradir.ops.creation import as_operands, as_tensor, constant
from gradir.ops.nesting import flatten, outline, unflatten


@dataclass(frozen=True)
class Cond(Op):
    """The operands are a boolean scalar and the captures, all of which both bodies take."""

    if_true: Graph
    if_false: Graph

    def infer(self, condition: TensorType, *captures: TensorType) -> tuple[TensorType, ...]:
        if not captures == types_of(self.if_true.inputs) == types_of(self.if_false.inputs):
            raise ShapeError(f"the branches of cond do not take {captures}")
        results = types_of(self.if_true.outputs)
        for a, b in zip(results, types_of(self.if_false.outputs), strict=True):
            if a != b:
                error = ShapeError if a.dtype == b.dtype else DTypeError
                raise error(f"the branches of cond must give the same types, not {a} and {b}")
        return results

    def with_sizes(self, sizes: Mapping[str, Dim]) -> Self:
        """The sizes need only fit one branch, since the other may not be taken."""
        errors: list[ShapeError] = []

        def sized(branch: Graph) -> Graph:
            try:
                return branch.with_sizes(sizes)
            except ShapeError as error:
                errors.append(error)
                inputs = placeholders(x.with_sizes(sizes) for x in types_of(branch.inputs))
                results = tuple(y.with_sizes(sizes) for y in types_of(branch.outputs))
                return body_graph(inputs, Misfit(error.cause, results).apply())

        op = self.map_bodies(sized)
        if len(errors) > 1:
            raise errors[0]
        return op

    def evaluate(self, condition: Array, *captures: Array) -> tuple[Array, ...]:
        return tuple(evaluate_body(self.if_true if condition else self.if_false, captures))

    def to_onnx(self, emit: Emitter, condition: str, *captures: str) -> tuple[str, ...]:
        return emit.multi_node(
            "If",
            len(self.if_true.outputs),
            condition,
            then_branch=emit.body(self.if_true, captures),
            else_branch=emit.body(self.if_false, captures),
        )


@dataclass(frozen=True)
class Misfit(Op):
    """Stands for a branch whose shapes do not fit the graph's sizes. A run that takes it fails."""

    foldable: ClassVar[bool] = False
    cause: str
    results: tuple[TensorType, ...]

    def infer(self) -> tuple[TensorType, ...]:
        return self.results

    def evaluate(self) -> NoReturn:
        raise ShapeError(self.cause)

    def to_onnx(self, emit: Emitter) -> tuple[str, ...]:
        """A reshape that cannot work. Its size is drawn, or the file would not even load."""
        size = emit.node("Cast", emit.node("RandomUniform", shape=[1], low=2.0, high=2.0), to=INT64)
        reshaped = emit.node("Reshape", emit.constant([0], FLOAT32), size)
        zero = emit.node("ReduceSum", reshaped, keepdims=0)
        return tuple(
            emit.node("Expand", emit.node("Cast", zero, to=y.dtype), emit.sizes(y.shape))
            for y in self.results
        )


def cond(
    condition: TensorLike, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if the boolean scalar holds at run time, else `if_false(*operands)`.

    Both functions are called once, now. They may use any tensor, and must return the same types,
    alone or in tuples, lists or dicts. What they build runs only if their branch is taken.
    """
    condition = as_tensor(condition)
    if condition.dtype != BOOL or condition.size != 1:
        raise (DTypeError if condition.dtype != BOOL else ShapeError)(
            f"cond needs one boolean, not {condition.type}",
            hint="gr.where chooses element by element",
        )
    if not (callable(if_true) and callable(if_false)):
        raise DTypeError("the branches of cond must be functions", hint="write lambda: x for x")
    first, true_results = Trace(), if_true(*operands)
    second, false_results = Trace(), if_false(*operands)
    if outline(true_results) != outline(false_results):
        raise ShapeError(
            "the branches of cond must return the same structure, "
            f"not {outline(true_results)} and {outline(false_results)}"
        )
    pairs = [
        as_operands(*pair)
        for pair in zip(flatten(true_results), flatten(false_results), strict=True)
    ]
    if not pairs:
        return true_results
    traces, count = (first, second), len(pairs)
    for side, trace in enumerate(traces):
        trace.close(pair[side] for pair in pairs)
    effects = _lift_effects(traces)
    pairs += effects.values()
    states = [node.inputs[1] for node in effects if isinstance(node.op, Assign)]
    captures = list(dict.fromkeys([*first.captures, *second.captures, *states]))
    bodies = [
        trace.body(captures, [pair[side] for pair in pairs]) for side, trace in enumerate(traces)
    ]
    outputs = Cond(*bodies).apply(condition.reshape(()), *captures)
    return unflatten(true_results, carry_effects(outputs[:count], list(effects), outputs[count:]))


def carry_effects(
    results: Sequence[Tensor], effects: Sequence[Node], values: Sequence[Tensor]
) -> list[Tensor]:
    """`results`, each carrying the effects, whose last operands are now `values`."""
    carriers = list(results)
    for node, value in zip(effects, values, strict=True):
        carriers = [node.op(carrier, *node.inputs[1:-1], value) for carrier in carriers]
    return carriers


def _lift_effects(traces: Sequence[Trace]) -> dict[Node, list[Tensor]]:
    """For each effect, its last operand in both branches. By default nothing happens."""
    lifted: dict[object, tuple[Node, list[Tensor]]] = {}
    for side, trace in enumerate(traces):
        for node in trace.effects:
            is_update, value = isinstance(node.op, Assign), node.inputs[-1]
            idle = node.inputs[1] if is_update else constant(True)
            _, pair = lifted.setdefault(idle, (node, [idle, idle]))
            if pair[side] not in (idle, value):
                raise GraphError(f"{idle.describe()} is updated twice", origin=node.origin)
            pair[side] = value
    return dict(lifted.values())
