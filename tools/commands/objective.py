"""Finds what to differentiate in a model, and adds the standard losses to it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from gradir import nn, ops
from gradir.autodiff.reverse import require_differentiable
from gradir.ir import (
    FLOAT32,
    INT64,
    DType,
    Graph,
    GraphError,
    OptionError,
    Shape,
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
from gradir.ops.quantization import before_quantization
from gradir.ops.shape import Reshape, Transpose
from gradir.ops.stabilized import Stabilized
from gradir.ops.statistics import widened
from gradir.tools.datasets.token_inputs import TokenInputs

LOSS, ACCURACY, LABELS, TARGET = "loss", "accuracy", "labels", "target"
LOSSES = CROSS_ENTROPY, MSE, NEXT_TOKEN = "cross-entropy", "mse", "next-token"
NO_LABEL = -100
"""The label that next-token ignores by default, as PyTorch does."""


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


def with_loss(
    model: Graph,
    loss: str,
    of: str | None,
    class_axis: int | None,
    *,
    ignore_label: int | None = None,
    has_labels: bool = False,
) -> Graph:
    """`model` with the output `loss` in place of its own, and `accuracy` if it has classes.

    With `has_labels`, the tokens that next-token predicts are an input of their own.
    """
    if class_axis is not None and loss != CROSS_ENTROPY:
        raise OptionError("--class-axis applies only to --loss cross-entropy")
    if loss not in LOSSES:
        for flag, value in {"--of": of, "--ignore-label": ignore_label}.items():
            if value is not None:
                raise OptionError(f"{flag} applies only to --loss {', '.join(LOSSES)}")
        return model.replace(outputs={LOSS: _named_loss(model, loss)})
    y = prediction(model, loss, of)
    with scope(LOSS):
        if loss == MSE:
            outputs = _mse(model, y, ignore_label)
        elif loss == CROSS_ENTROPY:
            outputs = _cross_entropy(model, y, _class_axis(y, class_axis), ignore_label)
        else:
            outputs = _next_token(model, y, ignore_label, has_labels)
    return model.replace(outputs=outputs)


def prediction(model: Graph, loss: str, of: str | None) -> Tensor:
    """The tensor that a standard loss compares with the data."""
    if loss == NEXT_TOKEN and of is None and "logits" in model.outputs:
        of = "logits"  # and not the keys and values that are cached
    y = model.tensor(chosen_output(model, of))
    if not y.type.is_float:
        raise GraphError(f"{y.describe()} is not floating-point, so it cannot be trained")
    return y


def count_classes(model: Graph, loss: str, of: str | None, class_axis: int | None) -> int | None:
    """None if the loss or the model leaves their number open."""
    if loss != CROSS_ENTROPY:
        return None
    y = prediction(model, loss, of)
    return size if isinstance(size := y.shape[_class_axis(y, class_axis)], int) else None


def _named_loss(model: Graph, name: str) -> Tensor:
    if name not in model.named_tensors:
        hint = suggest(name, [*LOSSES, *model.outputs, *model.named_tensors])
        raise OptionError(f"{name!r} is neither a known loss nor a tensor of the model", hint=hint)
    if (loss := model.tensor(name)).size != 1:
        hint = f"to compare it with data, use --loss cross-entropy or mse, with --of {name}"
        raise GraphError(f"a loss must be a scalar, and {loss.describe()} is not", hint=hint)
    return loss


def _added_input(model: Graph, name: str, shape: Shape, dtype: DType) -> Tensor:
    if name in model.inputs or name in model.variables:
        hint = "if the model computes its own loss, give that tensor's name to --loss"
        raise GraphError(f"the loss adds the input {name!r}, but that name is taken", hint=hint)
    return ops.input(name, shape, dtype)


def _mse(model: Graph, y: Tensor, ignored: int | None) -> dict[str, Tensor]:
    target = _added_input(model, TARGET, y.shape, y.dtype)
    return {LOSS: nn.mean_squared_error(target, y, ignore_label=ignored)}


def _cross_entropy(model: Graph, y: Tensor, axis: int, ignored: int | None) -> dict[str, Tensor]:
    logits = ops.moveaxis(widened(_logits(y, axis)), axis, -1)
    labels = _added_input(model, LABELS, logits.shape[:-1], INT64)
    is_right = ops.equal(ops.argmax(logits, -1), labels).astype(FLOAT32)
    if ignored is None:
        loss = ops.mean(nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return {LOSS: loss, ACCURACY: ops.mean(is_right)}
    counts = ops.not_equal(labels, ignored).astype(FLOAT32)
    return {
        LOSS: nn.cross_entropy(labels, logits, ignore_label=ignored),
        ACCURACY: ops.sum(is_right * counts) / ops.maximum(ops.sum(counts), 1),
    }


def _next_token(model: Graph, y: Tensor, given: int | None, has_labels: bool) -> dict[str, Tensor]:
    """The labels are shifted and not the logits, which are many thousand times as large."""
    names, ignored = TokenInputs.among(model.inputs), NO_LABEL if given is None else given
    ids = model.inputs[names.ids]
    if y.ndim != 3 or (y.shape[1] == 1 and ids.shape[1] != 1):
        cause = (
            f"next-token needs scores of shape (batch, sequence, vocabulary), not {y.describe()}"
        )
        raise GraphError(cause, hint="export the model with its language-modelling head")
    tokens = _added_input(model, LABELS, ids.shape, INT64) if has_labels else ids.astype(INT64)
    labels = _shifted(tokens, ignored)
    if names.mask:  # padding is not predicted, and predicts nothing
        mask = model.inputs[names.mask].astype(INT64).reshape(ids.shape)
        labels = ops.where(ops.equal(mask * _shifted(mask, 0), 0), ignored, labels)
    elif given is None and (others := [name for name in model.inputs if "mask" in name.lower()]):
        cause = f"{others[0]!r} is not clearly an attention mask, so padding counts in the loss"
        warnings.warn(f"{cause}; give its token to --ignore-label", stacklevel=2)
    labels = labels.reshape(y.shape[:2])
    return {LOSS: nn.cross_entropy(labels, _logits(y, 2), ignore_label=ignored)}


def _shifted(tokens: Tensor, filling: int) -> Tensor:
    return ops.pad(tokens, [(0, 0), (0, 1)], constant_values=filling)[:, 1:]


def _class_axis(y: Tensor, given: int | None) -> int:
    if given is None and y.ndim > 2:
        hint = "give --class-axis: 1 for (batch, classes, ...), -1 for (batch, ..., classes)"
        raise OptionError(f"which axis of {y.describe()} holds the classes?", hint=hint)
    if y.ndim < 2 or y.shape[axis := normalize_axis(-1 if given is None else given, y.ndim)] == 1:
        cause = f"cross-entropy needs a batch of scores for two or more classes, not {y.describe()}"
        raise GraphError(cause, hint="use --loss mse for a single number")
    return axis


def _logits(y: Tensor, axis: int) -> Tensor:
    """`y` without the softmax that it may end in, even behind ops that rearrange or quantise it."""
    end = unrounded = _without_final_rounding(y)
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
    return substitute_tensors([unrounded], {end: logits})[0]


def _without_final_rounding(y: Tensor) -> Tensor:
    if (source := before_quantization(y)) is not y:
        return _without_final_rounding(source)
    if not isinstance(y.op, Identity | Cast | Reshape | Transpose):
        return y
    x = _without_final_rounding(y.inputs[0])
    return y if x is y.inputs[0] else substitute_tensors([y], {y.inputs[0]: x})[0]


def _operand_axis(y: Tensor, axis: int) -> int | None:
    """The operand's axis that becomes `axis` of `y`, unless a reshape splits or merges it."""
    if isinstance(y.op, Transpose):
        return y.op.order[axis]
    shape, stride = y.inputs[0].shape, product(y.shape[axis + 1 :])
    fitting = (
        i for i, n in enumerate(shape) if n == y.shape[axis] and product(shape[i + 1 :]) == stride
    )
    return next(fitting, None)
