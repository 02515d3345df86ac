"""Runs two graphs on the same random inputs, to see whether they compute the same."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gradir.ir import Array, Graph, Node, Symbolic, Tensor
from gradir.ir.dims import substitute
from gradir.ir.errors import FeedError
from gradir.ir.traversal import nested_nodes
from gradir.ops.creation import scalar_value
from gradir.ops.while_loops import While
from gradir.runtime import Session
from gradir.tools.commands.sizes import example_sizes

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2
_UPDATE_TOLERANCE = 3e-2
"""Adam turns the rounding errors of a gradient that should be zero into steps of full size."""
_RANGES = [(-2, 2), (0, 8)]
_MOST_STEPS = 10**6


class Outcome(NamedTuple):
    differs: bool
    finding: str


def interface_difference(old: Graph, new: Graph) -> str:
    """Why a caller of one cannot use the other, or "". Renamed tensors pair up by their places."""
    if set(old.updates) != set(new.updates):
        return f"only one of them updates {min(set(old.updates) ^ set(new.updates))!r}"
    if set(old.outputs) == set(new.outputs) and list(old.outputs) != list(new.outputs):
        return "their outputs come in another order"
    for what, was, now in [("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)]:
        if len(was) != len(now):
            return f"only one of them has the {what} {min(set(was) ^ set(now))!r}"
        for name, other in _pairs(was, now).items():
            if not _may_match(was[name], now[other]):
                return f"the {what} {name!r} was {was[name].type}, and is {now[other].type}"
    return ""


def compare_runs(old: Graph, new: Graph) -> Outcome:
    """The graphs' interfaces must match."""
    if any(map(_may_never_end, nested_nodes([*old.nodes, *new.nodes]))):
        raise FeedError("a loop without a limit might never end on random inputs")
    trials = list(_random_feeds(old, new))
    outcome = _compare_on(trials, old, new)
    masks = [k for k, x in old.inputs.items() if "mask" in k and x.ndim and not x.type.is_float]
    if not outcome.differs or not masks:
        return outcome
    # Fused attention may take only the length from a mask, as tokenizers pad at the end.
    padded = [feeds | {k: np.sort(feeds[k])[..., ::-1] for k in masks} for feeds in trials]
    if (second := _compare_on(padded, old, new)).differs:
        return second
    return Outcome(False, f"{second.finding}, but only if the zeros of {masks[0]!r} come last")


def _compare_on(trials: list[dict[str, Array]], old: Graph, new: Graph) -> Outcome:
    inputs, outputs = _pairs(old.inputs, new.inputs), _pairs(old.outputs, new.outputs)
    renamed = [{inputs[name]: array for name, array in feeds.items()} for feeds in trials]
    has_halves = any(y.type.is_half for g in (old, new) for node in g.nodes for y in node.outputs)
    tolerance, errors = _HALF_TOLERANCE if has_halves else _TOLERANCE, []
    runs = zip(_runs(old, trials), _runs(new, renamed), strict=True)
    for (was, old_update), (now, new_update) in runs:
        for name, other in outputs.items():
            error = _relative_error(was[name], now[other])
            if error is not None and error > tolerance:
                amount = f" by {error:.2g} of its largest value" if np.isfinite(error) else ""
                return Outcome(True, f"on random inputs, the output {name!r} differs{amount}")
            errors += [] if error is None else [error]
        for name, change in old_update.items():
            distance = np.linalg.norm(change - new_update[name])
            if distance > max(tolerance, _UPDATE_TOLERANCE) * np.linalg.norm(change):
                return Outcome(True, f"on random inputs, they update their {name} differently")
    if outputs and not errors:
        raise FeedError("random inputs give no finite results")
    agreement = f"to {max(errors):.0e} of their largest values" if any(errors) else "exactly"
    return Outcome(False, f"on random inputs, their outputs agree {agreement}")


def _may_never_end(node: Node) -> bool:
    return isinstance(node.op, While) and (scalar_value(node.inputs[0]) or 0) > _MOST_STEPS


def _pairs(was: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> dict[str, str]:
    renamed = zip([k for k in was if k not in now], [k for k in now if k not in was], strict=True)
    return {name: name for name in was} | dict(renamed)


def _may_match(a: Tensor, b: Tensor) -> bool:
    fixed = [(m, n) for m, n in zip(a.shape, b.shape, strict=False) if type(m) is type(n) is int]
    return (a.dtype, a.ndim) == (b.dtype, b.ndim) and all(m == n for m, n in fixed)


def _random_feeds(old: Graph, new: Graph) -> Iterator[dict[str, Array]]:
    """Integers are 0 or 1, which any table and any mask takes."""
    fixed = {
        dim.name.text: size
        for name, other in _pairs(old.inputs, new.inputs).items()
        for dim, size in zip(old.inputs[name].shape, new.inputs[other].shape, strict=True)
        if isinstance(dim, Symbolic) and dim.name and isinstance(size, int)
    }
    sizes, generator = example_sizes(old, fixed, batch=2), np.random.default_rng(0)
    for low, high in _RANGES:
        feeds = {}
        for name, x in old.inputs.items():
            shape = [int(substitute(dim, sizes)) for dim in x.shape]
            ends = (low, high) if x.type.is_float else (0, 2)
            values = np.asarray(generator.uniform(*ends, shape))
            feeds[name] = (values if x.type.is_float else values >= 1).astype(x.dtype)
        yield feeds


def _runs(
    graph: Graph, trials: list[dict[str, Array]]
) -> Iterator[tuple[dict[str, Array], dict[str, Array]]]:
    """For each trial: the outputs, and how the parameters and the other state have moved."""
    session = Session(graph, device="cpu", kernels="portable", atrous="dilated", forms="direct")
    start = {name: graph.state[name] for name in sorted(graph.updates)}
    for feeds in trials:
        with warnings.catch_warnings(action="ignore"):
            outputs = session.run(feeds)
        moves: dict[str, list[Array]] = {}
        if start:
            state = session.state
            session.load_state(start)
            for name, value in start.items():
                move = state[name].astype(np.float64) - value.astype(np.float64)
                kind = "parameters" if name in graph.parameters else "other state"
                moves.setdefault(kind, []).append(np.nan_to_num(move).ravel())
        yield outputs, {kind: np.concatenate(parts) for kind, parts in moves.items()}


def _relative_error(was: Array, now: Array) -> float | None:
    """None if there is no finite number to compare."""
    was, now = was.astype(np.float64), now.astype(np.float64)
    if was.shape != now.shape:
        return np.inf
    finite = np.isfinite(was) & np.isfinite(now)
    if not np.array_equal(was[~finite], now[~finite], equal_nan=True):
        return np.inf
    if not finite.any():
        return None
    largest = max(np.abs(was[finite]).max(), np.abs(now[finite]).max())
    return float(np.abs(was[finite] - now[finite]).max() / (largest or 1))
