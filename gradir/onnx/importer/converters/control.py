"""If, Scan, and the Loop that runs a known number of times."""

from __future__ import annotations

from collections.abc import Sequence

from gradir import ops
from gradir.ir import BOOL, Dim, ShapeError, Symbolic, Tensor
from gradir.ir.dims import max_dim, substitute
from gradir.onnx.importer.matching import always_agree, assume_sizes, simplest
from gradir.onnx.importer.node import OnnxNode, Value
from gradir.onnx.importer.structure import all_nodes
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.onnx.opaque import RANDOM_OPS

Tensors = list[Tensor]
_TYPICAL_SIZE = 64


class _RanksDifferError(UntranslatableError):
    pass


@imports("If")
def _if(node: OnnxNode, condition: Tensor) -> tuple[Value, ...]:
    def branch(holds: object) -> list[Value]:
        return node.call(node["then_branch" if holds else "else_branch"], [])

    known = node.tracked(condition)
    if known is not None and known.dtype == BOOL:
        return tuple(branch(known.item()))
    first: Tensors = []

    def if_true() -> Tensors:
        first.extend(_tensors(branch(True)))
        return first

    def if_false() -> Tensors:
        return [_as_branch_of(*pair) for pair in zip(first, _tensors(branch(False)), strict=True)]

    try:
        return tuple(ops.cond(condition, if_true, if_false))
    except _RanksDifferError:
        if known is None:
            raise
    # PyTorch squeezes a dynamic axis "if its size is 1". A rank must be fixed, so assume it is not.
    test: Symbolic = known.item()
    usual = bool(substitute(test, {name.text: _TYPICAL_SIZE for name in test.names}))
    holds = ops.equal(condition.reshape(()), ops.constant(usual))
    message = f"at these sizes the If {node.proto.name!r} would give a result of another rank"
    return tuple(ops.check(holds, message, carrier=y) for y in _tensors(branch(usual)))


def _as_branch_of(first: Tensor, second: Tensor) -> Tensor:
    if first.ndim != second.ndim:
        raise _RanksDifferError("its branches give different ranks")
    if not all(map(always_agree, first.shape, second.shape)):
        raise UntranslatableError("its branches give different shapes")
    return second.reshape(first.shape)


@imports("Scan")
def _scan(node: OnnxNode, *operands: Tensor) -> tuple[Tensor, ...]:
    if node.version > 8:
        return tuple(_scan_sequences(node, operands, node.get("scan_input_directions")))
    lengths, *batches = operands
    if lengths is not None:
        raise UntranslatableError("its sequences have different lengths")
    batches = _same_length(batches)
    _, ys = ops.scan(
        lambda _, xs: (None, _scan_sequences(node, xs, node.get("directions"))), None, batches
    )
    return tuple(ys)


def _scan_sequences(
    node: OnnxNode, operands: Sequence[Tensor], backwards: list[int] | None
) -> Tensors:
    carried = len(operands) - node["num_scan_inputs"]
    scanned, stacked = len(operands) - carried, len(node["body"].output) - carried
    backwards = backwards or [0] * scanned
    prepends = node.get("scan_output_directions") or [0] * stacked
    reverse = all(backwards)
    axes = node.get("scan_input_axes") or [0] * scanned
    xs = [ops.moveaxis(x, axis, 0) for x, axis in zip(operands[carried:], axes, strict=True)]
    xs = [x if bool(b) == reverse else ops.flip(x, 0) for x, b in zip(xs, backwards, strict=True)]

    def step(carry: Tensors, elements: Tensors) -> tuple[Tensors, Tensors]:
        results = _step_results(node, [*carry, *elements])
        return _as_carry(results[:carried], carry), results[carried:]

    last, ys = ops.scan(step, list(operands[:carried]), _same_length(xs), reverse=reverse)
    ys = [y if bool(p) == reverse else ops.flip(y, 0) for y, p in zip(ys, prepends, strict=True)]
    axes = node.get("scan_output_axes") or [0] * stacked
    return [*last, *(ops.moveaxis(y, 0, axis) for y, axis in zip(ys, axes, strict=True))]


@imports("Loop")
def _loop(
    node: OnnxNode, count: Tensor | None = None, condition: Tensor | None = None, *initial: Value
) -> tuple[Tensor, ...]:
    def require_true(tensor: Tensor | None) -> None:
        if tensor is not None and node.tracked(tensor) != True:  # noqa: E712 - an array, or None
            raise UntranslatableError("it may stop early, and only counted loops have a rule")

    if count is None:
        raise UntranslatableError("it has no trip count, and only counted loops have a rule")
    require_true(condition)
    (steps,) = node.dims(count, "trip count")

    def step(carry: Tensors, index: Tensor) -> tuple[Tensors, Tensors]:
        going_on, *results = _step_results(node, [index, ops.constant(True), *carry])
        require_true(going_on)  # onnxruntime heeds it even if the Loop has no condition
        return _as_carry(results[: len(carry)], carry), results[len(carry) :]

    last, ys = ops.scan(step, _tensors(initial), ops.arange(max_dim(steps, 0)))
    return (*last, *ys)


def _step_results(node: OnnxNode, inputs: Tensors) -> Tensors:
    draws = any(part.op_type.startswith(RANDOM_OPS) for part in all_nodes(node["body"].node))
    if draws and not node.frame.source.counts_noise:
        raise UntranslatableError("it draws new random numbers in each step")
    fresh = node.frame.source.fresh_sizes
    before = len(fresh)
    results = _tensors(node.call(node["body"], inputs))
    if len(fresh) > before:
        raise UntranslatableError("its body has sizes that depend on data")
    return results


def _tensors(values: Sequence[Value]) -> Tensors:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise UntranslatableError("it passes a sequence on")
    return tensors


def _same_length(sequences: Sequence[Tensor]) -> Tensors:
    length: Dim = simplest(x.shape[0] for x in sequences)
    return [assume_sizes(x, {0: length}) for x in sequences]


def _as_carry(results: Tensors, carry: Tensors) -> Tensors:
    try:
        pairs = list(zip(results, carry, strict=True))
        fitted = [assume_sizes(y, dict(enumerate(x.shape[: y.ndim]))) for y, x in pairs]
        if [y.type for y in fitted] == [x.type for x in carry]:
            return fitted
    except ShapeError:
        pass
    raise UntranslatableError("what it carries changes shape from step to step")
