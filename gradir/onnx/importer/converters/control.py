"""If and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from gradir import ops
from gradir.ir import BOOL, Dim, Op, ShapeError, Symbolic, Tensor, TensorType
from gradir.onnx.importer.matching import always_agree, assume_sizes, simplest
from gradir.onnx.importer.node import OnnxNode, Value
from gradir.onnx.importer.structure import all_nodes, reads
from gradir.onnx.importer.table import UntranslatableError, imports
from gradir.onnx.opaque import RANDOM_OPS
from gradir.ops.bodies import Trace
from gradir.ops.sizing import BindSize

Tensors = list[Tensor]


class _RanksDifferError(UntranslatableError):
    pass


@dataclass(frozen=True)
class Positions(Op):
    """Stands for the Range that `BindSize` writes, until the If that reads it is restored."""

    foldable: ClassVar[bool] = False
    size: Dim

    def infer(self, n: TensorType) -> TensorType:
        return n.with_shape((self.size,))


@imports("If")
def _if(node: OnnxNode, condition: Tensor) -> tuple[Value, ...]:
    def branch(holds: object) -> list[Value]:
        return node.call(node["then_branch" if holds else "else_branch"], [])

    if node.written_for == "BindSize":
        return _restore_bind_size(node)
    known = node.tracked(condition)
    if known is not None and known.dtype == BOOL:
        return tuple(branch(known.item()))
    first: Tensors = []

    def if_true() -> Tensors:
        first.extend(tensors_only(branch(True)))
        return first

    def if_false() -> Tensors:
        return [
            _as_branch_of(*pair) for pair in zip(first, tensors_only(branch(False)), strict=True)
        ]

    try:
        return tuple(ops.cond(condition, if_true, if_false))
    except _RanksDifferError:
        if known is None:
            raise
    # PyTorch squeezes a dynamic axis "if its size is 1". A rank must be fixed, so guess.
    test: Symbolic = known.item()
    usual = node.frame.source.guesses.holds(test)
    holds = ops.equal(condition.reshape(()), ops.constant(usual))
    message = f"at these sizes the If {node.proto.name!r} would give a result of another rank"
    return tuple(ops.check(holds, message, carrier=y) for y in tensors_only(branch(usual)))


def _restore_bind_size(node: OnnxNode) -> tuple[Tensor, ...]:
    """The gradient of a while loop, in a file of gradir's own."""
    outer = tensors_only([node.frame.lookup(name) for name in reads(node.proto)])
    positions = next(x for x in outer if isinstance(x.op, Positions))
    trace = Trace([positions])
    results = tensors_only(node.call(node["then_branch"], []))
    trace.close(results)
    if trace.effects:
        raise UntranslatableError("its branch has a check or a state update")
    body = trace.body([positions, *trace.captures], results)
    return BindSize(body).apply(*positions.inputs, *trace.captures)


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
        results = tensors_only(step_results(node, [*carry, *elements]))
        return as_carry(results[:carried], carry), results[carried:]

    last, ys = ops.scan(step, list(operands[:carried]), _same_length(xs), reverse=reverse)
    ys = [y if bool(p) == reverse else ops.flip(y, 0) for y, p in zip(ys, prepends, strict=True)]
    axes = node.get("scan_output_axes") or [0] * stacked
    return [*last, *(ops.moveaxis(y, 0, axis) for y, axis in zip(ys, axes, strict=True))]


def step_results(node: OnnxNode, inputs: Sequence[Value]) -> list[Value]:
    """One step of the body of a Scan or a Loop."""
    draws = any(part.op_type.startswith(RANDOM_OPS) for part in all_nodes(node["body"].node))
    if draws and not node.frame.source.counts_noise:
        raise UntranslatableError("it draws new random numbers in each step")
    fresh = node.frame.source.fresh_sizes
    before = len(fresh)
    results = node.call(node["body"], inputs)
    if len(fresh) > before:
        raise UntranslatableError("its body has sizes that depend on data")
    return results


def tensors_only(values: Sequence[Value]) -> Tensors:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise UntranslatableError("it passes a sequence on")
    return tensors


def _same_length(sequences: Sequence[Tensor]) -> Tensors:
    length: Dim = simplest(x.shape[0] for x in sequences)
    return [assume_sizes(x, {0: length}) for x in sequences]


def as_carry(results: Tensors, carry: Tensors) -> Tensors:
    try:
        pairs = list(zip(results, carry, strict=True))
        fitted = [assume_sizes(y, dict(enumerate(x.shape[: y.ndim]))) for y, x in pairs]
        if [y.type for y in fitted] == [x.type for x in carry]:
            return fitted
    except ShapeError:
        pass
    raise UntranslatableError("what it carries changes shape from step to step")
