"""Finds what to differentiate in a model, and adds the standard losses to it."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import nn, ops
from gradir.autodiff.reverse import require_differentiable
from gradir.ir import (
    FLOAT32,
    Graph,
    GraphError,
    OptionError,
    Tensor,
    product,
    scope,
    upstream,
)
from gradir.ir.errors import DisconnectedGradientError, suggest
from gradir.ir.naming import select_tensors
from gradir.ir.rewrite import substitute_tensors
from gradir.ir.types import normalize_axis
from gradir.onnx.importer.stabilizing import guarded_softmax
from gradir.ops.activation import LogSoftmax
from gradir.ops.elementwise import Cast, Identity
from gradir.ops.shape import Reshape, Transpose
from gradir.ops.stabilized import Stabilized
from gradir.ops.statistics import widened

LOSS, LABELS, TARGET = "loss", "labels", "target"


def chosen_output(graph: Graph, of: str | None) -> str:
    """`of`, or else the only float output."""
    if of is not None:
        return of
    floats = [name for name, tensor in graph.outputs.items() if tensor.type.is_float]
    if len(floats) != 1:
        listed = f": {', '.join(map(repr, floats))}" if floats else ""
        cause = f"the model has {len(floats) or 'no'} float outputs{listed}"
        raise OptionError(cause, hint="name an output or an inner tensor with --of")
    return floats[0]


def float_sources(graph: Graph, y: Tensor) -> list[str]:
    """The names of the float tensors that `y` depends on."""
    reached = {tensor for node in upstream([y]) for tensor in node.outputs if tensor.type.is_float}
    return [name for name, tensor in graph.named_tensors.items() if tensor in reached]


def select_sources(graph: Graph, y: Tensor, patterns: Sequence[str]) -> list[str]:
    """What --wrt names. A glob leaves out the tensors that `y` does not depend on."""
    sources = float_sources(graph, y)
    for name in set(patterns).intersection(graph.named_tensors).difference(sources):
        require_differentiable([y, x := graph.tensor(name)])
        raise DisconnectedGradientError(f"{y.describe()} does not depend on {x.describe()}")
    tensors = {name: graph.tensor(name) for name in sources}
    return select_tensors(patterns, tensors, "tensor that the result depends on")


def with_loss(model: Graph, loss: str, of: str | None, class_axis: int | None) -> Graph:
    """`model` with the output `loss` in place of its own, and `accuracy` if it has classes."""
    if class_axis is not None and loss != "cross-entropy":
        raise OptionError("--class-axis applies only to --loss cross-entropy")
    if loss not in ("cross-entropy", "mse"):
        return model.replace(outputs={LOSS: _named_loss(model, loss, of)})
    y = model.tensor(chosen_output(model, of))
    if not y.type.is_float:
        raise GraphError(f"{y.describe()} is not floating-point, so it cannot be trained")
    added = TARGET if loss == "mse" else LABELS
    if added in model.inputs or added in model.variables:
        hint = "if the model computes its own loss, give that tensor's name to --loss"
        raise GraphError(
            f"--loss {loss} adds the input {added!r}, but that name is taken", hint=hint
        )
    with scope(LOSS):
        outputs = _mse(y) if loss == "mse" else _cross_entropy(y, _class_axis(y, class_axis))
    return model.replace(outputs=outputs)


def _named_loss(model: Graph, name: str, of: str | None) -> Tensor:
    if of is not None:
        raise OptionError("--of applies only to --loss cross-entropy and --loss mse")
    if name not in model.named_tensors:
        hint = suggest(name, ["cross-entropy", "mse", *model.outputs, *model.named_tensors])
        raise OptionError(f"{name!r} is neither a known loss nor a tensor of the model", hint=hint)
    if (loss := model.tensor(name)).size != 1:
        hint = f"to compare it with data, use --loss cross-entropy or mse, with --of {name}"
        raise GraphError(f"a loss must be a scalar, and {loss.describe()} is not", hint=hint)
    return loss


def _mse(y: Tensor) -> dict[str, Tensor]:
    error = widened(y) - widened(ops.input(TARGET, y.shape, y.dtype))
    return {LOSS: ops.mean(ops.square(error))}


def _cross_entropy(y: Tensor, axis: int) -> dict[str, Tensor]:
    logits = ops.moveaxis(widened(_logits(y, axis)), axis, -1)
    labels = ops.input(LABELS, logits.shape[:-1], "int64")
    return {
        LOSS: ops.mean(nn.sparse_softmax_cross_entropy_with_logits(labels, logits)),
        "accuracy": ops.mean(ops.equal(ops.argmax(logits, -1), labels).astype(FLOAT32)),
    }


def _class_axis(y: Tensor, given: int | None) -> int:
    if given is None and y.ndim > 2:
        hint = "give --class-axis: 1 for (batch, classes, ...), -1 for (batch, ..., classes)"
        raise OptionError(f"which axis of {y.describe()} holds the classes?", hint=hint)
    if y.ndim < 2 or y.shape[axis := normalize_axis(-1 if given is None else given, y.ndim)] == 1:
        cause = f"cross-entropy needs a batch of scores for two or more classes, not {y.describe()}"
        raise GraphError(cause, hint="use --loss mse for a single number")
    return axis


def _logits(y: Tensor, axis: int) -> Tensor:
    """`y` without the softmax that it may end in, even behind ops that only rearrange it."""
    end: Tensor = y
    place: int | None = axis
    while isinstance(end.op, Identity | Stabilized | Cast | Reshape | Transpose):
        place = None if place is None else _operand_axis(end, place)
        end = end.inputs[0]
    found = (end.inputs[0], end.op.axis) if isinstance(end.op, LogSoftmax) else guarded_softmax(end)
    if found is None:
        return y
    logits, softmax_axis = found
    if place != softmax_axis:
        hint = "give another --class-axis, or name the softmax's operand with --of"
        raise OptionError(f"{y.describe()} is a softmax, but not along axis {axis}", hint=hint)
    return substitute_tensors([y], {end: logits})[0]


def _operand_axis(y: Tensor, axis: int) -> int | None:
    """The operand's axis that becomes `axis` of `y`, unless a reshape splits or merges it."""
    if isinstance(y.op, Transpose):
        return y.op.order[axis]
    shape, stride = y.inputs[0].shape, product(y.shape[axis + 1 :])
    fitting = (
        i for i, n in enumerate(shape) if n == y.shape[axis] and product(shape[i + 1 :]) == stride
    )
    return next(fitting, None)
