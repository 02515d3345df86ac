"""Trades time for memory in a differentiated graph.

Each forward tensor that the backward nodes read is kept, recomputed from kept ones, or inverted
from a coupling. Gradient rules know nothing of this.
"""

from __future__ import annotations

from gradir.ir import Graph, OptionError, rewrite
from gradir.ir.dims import names_in
from gradir.passes.expansion import expand_for_onnx
from gradir.passes.footprint import peak_memory
from gradir.passes.memory import planning
from gradir.passes.memory.activations import Activations
from gradir.passes.memory.modes import format_size, parse_memory
from gradir.passes.report import note
from gradir.passes.scheduling import schedule
from gradir.passes.simplification.algebra import skip_carrier


def reduce_memory(graph: Graph, memory: str | int) -> Graph:
    """`graph`, which holds gradients, rewritten to keep fewer activations for them, and scheduled.

    `memory` is "store", "reversible", "checkpoint", or a budget: a number of bytes, or a size such
    as "512MiB". A budget needs the inputs' sizes to be fixed.
    """
    return plan_memory(expand_for_onnx(graph), memory)


def plan_memory(graph: Graph, memory: str | int) -> Graph:
    """`reduce_memory` for the ops as they stand: one that is whole is kept or recomputed whole."""
    mode = parse_memory(memory)
    if mode is None:
        return schedule(graph.replace(memory=None))
    if isinstance(mode, int) and (names := _unbounded_sizes(graph)):
        raise OptionError(
            f"a memory budget needs the value of every size, and {names[0]!r} has none",
            hint=f"fix it with sizes={{{names[0]!r}: 32}} in gr.optimize, or --size {names[0]}=32",
        )
    activations = Activations(rewrite(graph, [skip_carrier]))  # no update may be repeated
    if isinstance(mode, int):
        planned = planning.within_budget(activations, mode)
    elif mode == "reversible":
        planned = planning.reversible(activations)
    else:
        planned = planning.checkpoint(activations)
    planned = schedule(planned)
    note(f"the estimated peak is {format_size(peak_memory(planned))}")
    return planned


def apply_pending_mode(graph: Graph) -> Graph:
    """Carry out the mode that `training_step` recorded. A budget waits until sizes are fixed."""
    if graph.memory is None:
        return graph
    if isinstance(graph.memory, int) and (names := _unbounded_sizes(graph)):
        note(f"the budget stays pending until {names[0]!r} has a value")
        return graph
    return plan_memory(graph, graph.memory)


def _unbounded_sizes(graph: Graph) -> list[str]:
    """A dynamic plan's sizes have spans. Under a budget, their typical value is the greatest."""
    names = names_in(dim for x in graph.inputs.values() for dim in x.shape)
    return sorted(name.text for name in names if not name.span)
