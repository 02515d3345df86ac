"""Turns the tensors of a nest's body into expressions of the loop IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from gradir.ir import FLOAT32, Constant, Dim, DType, Index, Indices, Operand, Scalar, Tensor, Trait
from gradir.ir.indices import ravel, unravel
from gradir.ir.scalars import literal
from gradir.ops.reduction import Reduction
from gradir.passes.fusion.nests import Nest
from gradir.runtime.codegen.loops import Buffer, Builder, Function


@dataclass
class Routine:
    """The code of one nest: functions that run one after another, and the arrays they share."""

    nest: Nest
    inputs: dict[Tensor, Buffer] = field(init=False)
    results: dict[Tensor, Buffer] = field(init=False)
    scratch: list[Buffer] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inputs = {x: Buffer(x.dtype, x.size) for x in self.nest.body.inputs.values()}
        self.results = {y: Buffer(y.dtype, y.size) for y in self.nest.results}

    def stage(self, tasks: Dim) -> Builder:
        """Begin a function, which starts once all tasks of the one before have ended."""
        code = Builder(tasks)
        self.functions.append(code.function)
        return code

    def temporary(self, dtype: DType, size: Dim) -> Buffer:
        """An array that one stage writes for a later one."""
        self.scratch.append(Buffer(dtype, size))
        return self.scratch[-1]


class Evaluator:
    """The values of a body's tensors at one place in the code.

    A member must have been given or computed before anything reads it. It is then the same at
    whatever index it is read, since fusion has made sure that this is the present one.
    """

    def __init__(self, routine: Routine, members: Mapping[Tensor, Scalar] | None = None) -> None:
        self._routine = routine
        self.members = dict(members or {})
        self._known: dict[tuple[Tensor, Indices], Scalar] = {}

    def nested(self) -> Evaluator:
        """For an inner loop, whose members do not outlast it."""
        return Evaluator(self._routine, self.members)

    def operand(self, tensor: Tensor) -> Operand:
        return Operand(tensor.dtype, tensor.shape, partial(self.read, tensor))

    def read(self, tensor: Tensor, indices: Indices) -> Scalar:
        if tensor in self._routine.nest.members:
            return self.members[tensor]
        if (tensor, indices) not in self._known:
            self._known[tensor, indices] = self._element(tensor, indices)
        return self._known[tensor, indices]

    def compute(self, code: Builder, member: Tensor, offset: Index) -> None:
        """A member that is no reduction, at this position in row-major order."""
        self.recompute(member, offset)
        self.give(code, member, offset, self.members[member])

    def recompute(self, member: Tensor, offset: Index) -> None:
        """As `compute`, for a member that is stored elsewhere."""
        self.members[member] = self._element(member, unravel(offset, member.shape))

    def give(self, code: Builder, member: Tensor, offset: Index, value: Scalar) -> None:
        """Set a member's value, and store it if it is a result."""
        self.members[member] = value
        if member in self._routine.results:
            code.store(self._routine.results[member], offset, value)

    def term(self, reduction: Tensor, offset: Index) -> Scalar:
        """What the element of the domain at `offset` adds to a reduction."""
        (x,) = reduction.inputs
        return self.read(x, unravel(offset, x.shape))

    def _element(self, tensor: Tensor, indices: Indices) -> Scalar:
        op = tensor.op
        if tensor in self._routine.inputs:
            return self._routine.inputs[tensor][ravel(indices, tensor.shape)]
        if isinstance(op, Constant):
            return literal(op.value.item(), tensor.dtype)
        operands = [self.operand(x) for x in tensor.inputs]
        if Trait.EXACT not in op.traits:  # halves are computed in float32, and then rounded
            pairs = zip(tensor.inputs, operands, strict=True)
            operands = [_widened(operand) if x.type.is_half else operand for x, operand in pairs]
        return op.element(indices, *operands).astype(tensor.dtype)


def identity_of(reduction: Tensor) -> Scalar:
    assert isinstance(reduction.op, Reduction)
    return reduction.op.identity(reduction.dtype)


def combined(reduction: Tensor, a: Scalar, b: Scalar) -> Scalar:
    assert isinstance(reduction.op, Reduction)
    return reduction.op.combine(a, b)


def _widened(operand: Operand) -> Operand:
    return Operand(FLOAT32, operand.shape, lambda indices: operand.read(indices).astype(FLOAT32))
