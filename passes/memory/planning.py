"""Decides what to drop under each memory mode."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from gradir.ir import Graph, GraphError, OptionError
from gradir.passes.dequantization import dequantize_at_readers
from gradir.passes.footprint import peak_memory
from gradir.passes.memory.activations import Activations
from gradir.passes.memory.cheap import CheapTensors
from gradir.passes.memory.couplings import Coupling, continuing, find_couplings
from gradir.passes.memory.modes import format_size
from gradir.passes.memory.recovery import recover
from gradir.passes.memory.segments import Segmenter
from gradir.passes.report import note
from gradir.passes.scheduling import schedule

Chooser: TypeAlias = CheapTensors | Segmenter

_BUDGET_TRIALS = 5
"""Each costs one rewrite of the graph."""
_CLOSE_ENOUGH = 0.94
"""The share of a budget at which the search for less recomputation stops."""


@dataclass(frozen=True)
class _Plan:
    graph: Graph
    peak: int

    @classmethod
    def of(cls, graph: Graph) -> _Plan:
        return cls(graph, peak_memory(schedule(dequantize_at_readers(graph))))


def reversible(activations: Activations) -> Graph:
    couplings = find_couplings(activations)
    if not couplings:
        raise GraphError(
            "memory='reversible' needs additive couplings, y1 = x1 + F(x2) and y2 = x2 + G(y1), "
            "and this graph has none in which nothing reads x1 and x2 afterwards",
            hint="memory='checkpoint' works on any graph",
        )
    note(f"found {len(couplings)} couplings")
    return _inverted(activations, couplings)


def checkpoint(activations: Activations) -> Graph:
    return _tightest(activations, Segmenter(activations, activations.droppable))


def within_budget(activations: Activations, budget: int) -> Graph:
    """The first kind of plan that fits, dropping as little as it can. Each kind costs more time."""
    stored = _Plan.of(recover(activations, set()))
    if stored.peak <= budget:
        note("everything fits, so nothing is recomputed")
        return stored.graph

    smallest = stored.peak
    for chooser in (CheapTensors(activations), Segmenter(activations, activations.droppable)):
        tightest = _Plan.of(_tightest(activations, chooser))
        if tightest.peak <= budget:
            return _relax(activations, chooser, tightest, stored, budget).graph
        smallest = min(smallest, tightest.peak)

    if couplings := find_couplings(activations):
        inverted = _Plan.of(_inverted(activations, couplings))
        if inverted.peak <= budget:
            note(f"checkpoints would not fit, so {len(couplings)} couplings are inverted")
            return inverted.graph
        smallest = min(smallest, inverted.peak)
    raise OptionError(
        f"a memory budget of {format_size(budget)} cannot be met; "
        f"the smallest that can is {format_size(smallest)}",
        hint="a smaller batch needs less",
    )


def _tightest(activations: Activations, chooser: Chooser) -> Graph:
    return recover(activations, chooser.dropped(chooser.lowest_limit()) or set())


def _relax(
    activations: Activations, chooser: Chooser, fitting: _Plan, too_large: _Plan, budget: int
) -> _Plan:
    """Search the limits between two plans. The peak is nearly linear in the limit."""
    low, high = chooser.lowest_limit(), chooser.highest_limit
    goal = budget * (1 + _CLOSE_ENOUGH) / 2
    for _ in range(_BUDGET_TRIALS):
        if fitting.peak >= budget * _CLOSE_ENOUGH:
            break
        share = (goal - fitting.peak) / (too_large.peak - fitting.peak)
        limit = low + int((high - low) * min(share, 0.9))
        dropped = chooser.dropped(limit)
        plan = fitting if dropped is None else _Plan.of(recover(activations, dropped))
        if plan.peak <= budget:
            low, fitting = limit, plan
        else:
            high, too_large = limit, plan
    return fitting


def _inverted(activations: Activations, couplings: list[Coupling]) -> Graph:
    """Invert the couplings, and cut what lies outside them, such as a stem, into segments."""
    undone = continuing(couplings)
    inverted = {c.x for c in undone} & activations.droppable
    streams = {tensor for c in couplings for tensor in (c.y, *c.sources)}
    branches = {tensor for c in couplings for tensor in c.branch} - streams
    branches &= activations.droppable
    outside = activations.droppable - inverted - streams - branches
    end = max(activations.position[c.y.node] for c in couplings) + 1
    segmenter = Segmenter(activations, outside, stored_from=end)
    # Segments below the size of a unit would keep more boundaries, and not lower the peak.
    unit = 2 * max(activations.saved_bytes(c.branch) for c in couplings)
    lowest = segmenter.lowest_limit()
    others = segmenter.dropped(max(unit, lowest))
    others = segmenter.dropped(lowest) if others is None else others
    return recover(activations, inverted | branches | (others or set()), undone)
