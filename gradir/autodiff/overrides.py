"""Ways to replace or forbid the gradient of a part of a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradir import ops
from gradir.autodiff.control import per_output
from gradir.ir import (
    Array,
    Emitter,
    Graph,
    Op,
    Tensor,
    TensorLike,
    TensorType,
    register_batching,
    register_gradient,
)
from gradir.ir.errors import GradientError
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ir.origin import current_origin
from gradir.ops.batch_axis import count_examples, repeat_for_each
from gradir.ops.batching import as_mapped, batch_body
from gradir.ops.bodies import Argument, Trace, inline
from gradir.ops.elementwise import Identity
from gradir.ops.nesting import flatten, map_nested, unflatten


@dataclass(frozen=True)
class PreventGradient(Op):
    message: str

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return x


@register_gradient(PreventGradient, linear=True)
def _prevented_gradient(op: PreventGradient, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    raise GradientError(f"cannot differentiate {x.describe()}: {op.message}", origin=y.origin)


@register_batching(PreventGradient)
def _batch_prevented(op: PreventGradient, x: Tensor) -> Tensor:
    return op(x)


@dataclass(frozen=True)
class CustomGradient(Op):
    """Passes on its first `count` operands, a function's results.

    After them come the function's arguments that have gradients, the other float tensors that it
    read, and the captures of `backward`. That body takes the results' gradients, the results and
    its captures, and gives the arguments' gradients. It is a graph, not a Python function, so
    that it follows the model through every pass.
    """

    name: str
    count: int
    backward: Graph
    closed_over: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[: self.count]

    def evaluate(self, *operands: Array) -> tuple[Array, ...]:
        return operands[: self.count]

    def to_onnx(self, emit: Emitter, *operands: str) -> tuple[str, ...]:
        return operands[: self.count]


@register_gradient(CustomGradient)
def _custom_gradient(
    op: CustomGradient, g: Any, y: Any, *operands: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    results = per_output(y)
    first_other = op.count + len(op.backward.outputs)
    first_capture = first_other + op.closed_over
    for index in range(first_other, first_capture):
        if wanted[index]:
            raise GradientError(
                f"{op.name} has a custom gradient, but none for {operands[index].describe()}",
                hint="make it a positional argument, and return its gradient too",
                origin=results[0].origin,
            )
    pairs = zip(per_output(g), results, strict=True)
    gs = [ops.zeros_like(result) if given is None else given for given, result in pairs]
    found = inline(op.backward, [*gs, *results, *operands[first_capture:]])
    return [*[None] * op.count, *found, *[None] * (len(operands) - first_other)]


@register_batching(CustomGradient)
def _batch_custom(
    op: CustomGradient, *operands: Tensor, mapped: Sequence[bool]
) -> Sequence[Tensor]:
    """Each example gets its own gradient, and a shared argument gets the sum of them."""
    count, first_other = count_examples(operands, mapped), op.count + len(op.backward.outputs)
    pairs = zip(operands[: op.count], mapped, strict=False)
    results = [y if m else repeat_for_each(y, count) for y, m in pairs]
    captures = operands[first_other + op.closed_over :]
    inputs = placeholders(x.type for x in (*results, *results, *captures))
    found = zip(batch_body(op.backward, inputs, count), op.backward.outputs.values(), strict=True)
    each = [as_mapped(new, old, count) for new, old in found]
    gradients = [dx if m else dx.sum(0) for dx, m in zip(each, mapped[op.count :], strict=False)]
    batched = replace(op, backward=body_graph(inputs, gradients))
    return batched.apply(*results, *operands[op.count :])


def prevent_gradient(x: TensorLike, message: str) -> Tensor:
    """The value of `x`. Differentiating through it raises a `GradientError` with `message`."""
    return PreventGradient(str(message))(ops.as_tensor(x))


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorates a function that returns its result and a function for its gradient.

    That one takes the gradient of each result, and returns the gradient of each tensor among the
    positional arguments, or None for zero. It is called once, when the result is built.
    """
    name = getattr(function, "__name__", "the function")

    @functools.wraps(function)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        # Copies tell a use as an argument from any other use of the same tensor.
        copies = map_nested(lambda x: Identity()(x) if isinstance(x, Tensor) else x, args)
        arguments = [x for x in flatten(copies) if isinstance(x, Tensor)]
        forward = Trace()
        returned = function(*copies, **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise _misuse(f"{name} must return a pair: its result, and a function for the gradient")
        results = [ops.as_tensor(y) for y in flatten(returned[0])]
        forward.close(results)
        others = [t for t in forward.captures if t.type.is_float and t not in arguments]
        results = [y if y in forward else Identity()(y) for y in results]

        backward = Trace(map(Argument(), results))
        found = _argument_gradients(name, returned[1](*backward.arguments), arguments)
        backward.close(found.values())
        captures = [tensor for tensor in backward.captures if tensor not in results]
        body = backward.body([*backward.arguments, *results, *captures], list(found.values()))
        op = CustomGradient(name, len(results), body, len(others))
        return unflatten(returned[0], op.apply(*results, *found, *others, *captures))

    return decorated


def _argument_gradients(
    name: str, returned: Any, arguments: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    listed = returned if isinstance(returned, tuple | list) else [returned]
    given = [leaf for item in listed for leaf in flatten(item) or [None]]
    if len(given) != len(arguments):
        raise _misuse(
            f"the gradient of {name} must give one value for each of its "
            f"{len(arguments)} tensor arguments, not {len(given)}"
        )
    found = {}
    for x, value in zip(arguments, given, strict=True):
        if value is not None and x.type.is_float:
            found[x] = ops.as_tensor(value, x.dtype)
            if found[x].type != x.type:
                raise _misuse(f"the gradient of {name} gave {found[x].type} for {x.type}")
    return found


def _misuse(cause: str) -> GradientError:
    return GradientError(cause, origin=current_origin())
