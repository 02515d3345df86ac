"""Plans for the stub GPU in which NumPy computes every node, so that their values are real."""

import ctypes
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradir.ir import Constant, Op, transform
from gradir.ir.effects import Effect
from gradir.ir.leaves import NamedLeaf
from gradir.ops.kernel import Kernel
from gradir.passes.plan import Plan, lower
from gradir.runtime import executable, planning
from gradir.runtime.bridge import Entry


@dataclass(frozen=True)
class Interpreted(Kernel):
    op: Op

    def infer(self, *operands):
        return self.op.infer(*operands)


class NumpyToolchain:
    """While it is installed, it serves all sessions on a GPU."""

    def __init__(self, gpu, patch):
        self.launches = 0
        self.on_launch = lambda: None
        self._gpu, own_plan, own_toolchain = gpu, planning.make_plan, executable.toolchain_for

        def make_plan(graph, options):
            return (own_plan if options.backend.is_host else _interpreted_plan)(graph, options)

        patch.setattr(planning, "make_plan", make_plan)
        patch.setattr(
            executable, "toolchain_for", lambda b: own_toolchain(b) if b.is_host else self
        )

    def build(self, nodes, settings):
        return {node: Entry(node, launch=partial(self._launch, node)) for node in nodes}

    def _launch(self, node, addresses, stream):
        self.launches += 1
        self.on_launch()
        arrays = list(map(array_at, addresses, [*node.inputs, *node.outputs]))
        operands, results = arrays[: len(node.inputs)], arrays[len(node.inputs) :]
        self._gpu.enqueue(stream, partial(_compute, node.op.op, operands, results))


def array_at(address, like):
    """A view of the stub GPU's memory."""
    size = int(np.prod(like.shape)) * like.dtype.itemsize
    return np.ndarray(like.shape, like.dtype, (ctypes.c_char * size).from_address(address))


def _interpreted_plan(graph, options):
    def interpret(node, operands):
        if isinstance(node.op, NamedLeaf | Constant | Effect):
            return None
        if not operands:
            return [Constant(np.asarray(node.op.evaluate()))()]
        return Interpreted(node.op).apply(*operands)

    graph = transform(lower(graph, options, generated=False).graph, interpret, keep_order=True)
    return Plan(graph, options.backend, "generated", free_early=True)


def _compute(op, operands, results):
    try:
        with np.errstate(all="ignore"):
            values = op.evaluate(*operands)
    except IndexError:  # a kernel survives a bad index, and the graph's check reports it
        return
    for result, value in zip(results, values if len(results) > 1 else [values], strict=True):
        result[...] = np.reshape(value, result.shape)
