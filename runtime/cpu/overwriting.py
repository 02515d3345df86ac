"""The schedule of a nest whose members replace its first operands."""

from __future__ import annotations

from gradir.runtime.codegen.evaluation import Evaluator, Routine
from gradir.runtime.cpu.vectors import Block, Vectors, ceiling

_TASK_ELEMENTS = 1 << 15


def schedule_overwrite(routine: Routine, vectors: Vectors) -> None:
    nest = routine.nest
    code = routine.stage(ceiling(nest.domain.size, _TASK_ELEMENTS))
    block = Block(code.task, _TASK_ELEMENTS, nest.domain.size)
    for position in vectors.across(code, block):
        values, offset = Evaluator(routine), block.at(position)
        for member in nest.members:
            values.recompute(member, offset)
        # All are in registers before the first store, since each may read any of the old values.
        held = [code.variable(values.members[member]) for member in nest.members]
        for buffer, value in zip(routine.inputs.values(), held, strict=False):
            code.store(buffer, offset, value)
