"""Brings a checkpoint of format 1 up to date. Nothing else needs to know of that format."""

from __future__ import annotations

import json
from typing import Any

from gradir.ir import Array, Graph, Variable
from gradir.ops.random import COUNTER, SEED


def from_format_1(
    state: dict[str, Array], run: str, graph: Graph | None
) -> tuple[dict[str, Array], dict[str, Any]]:
    """The state as `graph` needs it, and the run as format 2 has it."""
    return _state(state, graph) if graph else state, _run(json.loads(run)) if run else {}


def _state(state: dict[str, Array], graph: Graph) -> dict[str, Array]:
    # Imported random ops had no state.
    added = {name: graph.state[name] for name in (SEED, COUNTER) if name in graph.state}
    # What is now kept fixed by a guess may have been a constant.
    leaves = (tensor.op for name, tensor in graph.variables.items() if name not in graph.parameters)
    added |= {op.name: op.value for op in leaves if isinstance(op, Variable) and op.guess}
    # Buffers were trained, and so had moments.
    buffers = graph.variables.keys() - graph.parameters.keys() - graph.updates.keys()
    moments = {name for name in state if name.rpartition(".")[0] in buffers} - graph.state.keys()
    return added | {name: array for name, array in state.items() if name not in moments}


def _run(run: dict[str, Any]) -> dict[str, Any]:
    position = dict(run["position"])
    means = position.pop("means")
    weights = dict.fromkeys(means["sums"], means["examples"])
    position["tally"] = {"sums": means["sums"], "weights": weights}
    position["by_examples"] = bool(means["examples"])
    return run | {
        "model": None,  # those releases built the same model from other ops
        "source": run.get("source", ""),
        "weight_rules": 2 if "source" in run else 1,
        "data": {},
        "position": position,
    }
