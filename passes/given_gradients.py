"""Gradients that the user gives a training step, in place of those of the sweep."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from gradir.ir import (
    FLOAT16,
    DTypeError,
    Graph,
    GraphError,
    OptionError,
    ShapeError,
    Tensor,
    derived_from,
    upstream,
)
from gradir.ir.errors import suggest
from gradir.ir.leaves import NamedLeaf
from gradir.ir.rewrite import substitute_tensors
from gradir.ops.random import COUNTER, SEED
from gradir.passes.precision import LossScaleLike
from gradir.passes.precision.options import as_loss_scale
from gradir.passes.precision.scaling import Backward

Gradients: TypeAlias = Mapping[Any, Tensor]
"""Each key is a parameter or its name."""

_OUTPUT_PREFIX = "given gradient/"
_REGION = "given gradient"


def checked_gradients(graph: Graph, gradients: Gradients, trained: Container[str]) -> Gradients:
    """Those of the `trained` parameters, by name, as computed from the leaves of `graph`."""
    if not isinstance(gradients, Mapping):
        raise OptionError(
            f"gradients must be a dict of tensors, not a {type(gradients).__name__}",
            hint="write dict(zip(parameters, gradients))",
        )
    named: dict[str, Tensor] = {}
    for key, gradient in gradients.items():
        name = str(key.name or key.describe() if isinstance(key, Tensor) else key)
        if name not in graph.parameters:
            hint = suggest(name, graph.parameters)
            raise OptionError(f"a gradient is given for {name!r}, which is no parameter", hint=hint)
        if name in named:
            raise OptionError(f"two gradients are given for {name!r}")
        _require_fit(gradient, graph.parameters[name])
        named[name] = gradient
    used = {name: gradient for name, gradient in named.items() if name in trained}
    if named and not used:
        raise OptionError("none of the parameters that gradients are given for is trained")
    moved = substitute_tensors(list(used.values()), _own_leaves(graph, used.values()))
    return dict(zip(used, moved, strict=True))


def attach_gradients(graph: Graph, given: Gradients) -> Graph:
    """`graph` with the gradients as outputs, so that passes rewrite them along with it."""
    outputs = {_OUTPUT_PREFIX + name: gradient for name, gradient in given.items()}
    return graph.replace(outputs={**graph.outputs, **outputs}) if given else graph


def detach_gradients(graph: Graph, names: Iterable[str]) -> tuple[Graph, dict[Tensor, Tensor]]:
    """`graph` without those outputs, and the gradients by their parameters."""
    outputs = dict(graph.outputs)
    given = {graph.parameters[name]: outputs.pop(_OUTPUT_PREFIX + name) for name in names}
    return graph.replace(outputs=outputs) if given else graph, given


def with_given(swept: Backward | None, given: Gradients, loss_scale: LossScaleLike) -> Backward:
    """What the sweep found, if there was one, followed by the given gradients.

    These are already built, so no loss scale reaches them. They count when a step is skipped.
    """
    halves = [t for node in upstream(given.values()) for t in node.outputs if t.dtype == FLOAT16]
    if halves and loss_scale not in (None, "none"):
        raise OptionError(
            "the given gradients are computed in float16, and loss scaling cannot reach them",
            hint="use precision='bfloat16', or scale them yourself and pass loss_scale='none'",
            origin=halves[0].origin,
        )
    if swept is None:
        if loss_scale not in (None, "none", "auto"):
            raise OptionError("every gradient is given, so loss_scale has nothing to scale")
        swept = Backward([], as_loss_scale("none", has_float16=bool(halves)))
    options = swept.options or as_loss_scale("none", has_float16=bool(halves))
    return replace(swept, gradients=[*swept.gradients, *given.values()], options=options)


def mark_updates(updates: Mapping[Tensor, Tensor], given: Gradients) -> dict[Tensor, Tensor]:
    """Label the updates by given gradients. Passes and saved files keep a node's region."""
    marked = dict(updates)
    for w in given:
        with derived_from(replace(updates[w].origin, region=_REGION)):
            marked[w] = updates[w].op(*updates[w].inputs)
    return marked


def refuse_given_gradients(step: Graph) -> None:
    """Shards average their gradients, which is wrong for one that is clipped or noised as whole."""
    if any(node.origin.region == _REGION for node in step.nodes):
        raise GraphError(
            "a step with gradients= cannot be sharded or accumulated: the mean of the shards' "
            "gradients need not be the gradient that you defined for the whole batch",
            hint="run it with gr.compile",
        )


def _require_fit(gradient: object, w: Tensor) -> None:
    if not isinstance(gradient, Tensor) or not gradient.type.is_float:
        found = gradient.type if isinstance(gradient, Tensor) else type(gradient).__name__
        raise DTypeError(f"the gradient of {w.name!r} must be a float tensor, not {found}")
    if gradient.shape != w.shape:
        raise ShapeError(
            f"the gradient {gradient.type} does not have the shape of {w.describe()}",
            hint="sum or average it over the examples" if gradient.ndim > w.ndim else "",
            origin=gradient.origin,
        )


def _own_leaves(graph: Graph, gradients: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """`with_state` makes new leaves, and gradients that were built before it read the old ones."""
    own = {**graph.inputs, **graph.variables}
    nodes = (node for node in upstream(gradients) if isinstance(node.op, NamedLeaf))
    leaves = {str(node.outputs[0].name): node.outputs[0] for node in nodes}
    shared = (leaves.keys() & own.keys()) - {SEED, COUNTER}  # a graph joins these by itself
    return {leaves[name]: own[name] for name in shared if leaves[name].type == own[name].type}
