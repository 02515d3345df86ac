"""Turns a graph with a loss into a training step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from gradir.autodiff.reverse import require_connected, require_differentiable, seed_for
from gradir.ir import Graph, GraphError, Node, OptionError, Role, Tensor, Variable, transform
from gradir.ir.errors import DisconnectedGradientError
from gradir.ir.graph import require_graph
from gradir.ir.naming import matching, select_tensors
from gradir.optim import Optimizer
from gradir.passes.attention import recognize_attention
from gradir.passes.given_gradients import (
    Gradients,
    attach_gradients,
    checked_gradients,
    detach_gradients,
    mark_updates,
    with_given,
)
from gradir.passes.memory.modes import parse_memory
from gradir.passes.precision import LossScaleLike, backward, with_master_weights, with_precision
from gradir.passes.simplification import simplify
from gradir.passes.stabilized import drop_written_forms

Parameters: TypeAlias = str | Tensor | Iterable[str | Tensor]


def training_step(
    graph: Graph,
    optimizer: Optimizer,
    loss: str = "loss",
    *,
    gradients: Gradients | None = None,
    trainable: Parameters | None = None,
    frozen: Parameters = (),
    precision: str = "float32",
    loss_scale: LossScaleLike = "auto",
    memory: str | int = "store",
) -> Graph:
    """`graph`, with updates that take one step of `optimizer` on the scalar `loss`.

    The parameters in `trainable` are trained, by default all that the loss has a gradient for,
    except those in `frozen`. Both take tensors, names or globs. An entry of `trainable` that
    matches no parameter may match fixed state, such as a buffer, which is then trained too. The
    outputs are computed before the update. A trained parameter of a half type becomes float32, so
    that no update is lost.

    `gradients` maps parameters, or their names, to the tensors to use as their gradients. The
    others still get that of the loss. If there are no others, the graph needs no loss.

    `precision` is "float32", "float16" or "bfloat16". `loss_scale` is "none", a number, "dynamic",
    "adaptive" or an options object; by default only a graph with float16 in it is scaled, and
    adaptively.

    `memory` says how the gradients get their activations: "store", "reversible", "checkpoint", or
    a budget such as "512MiB". It is carried out when the step is optimised, compiled or saved.
    """
    if not isinstance(optimizer, Optimizer):
        raise OptionError(f"{optimizer!r} is not an optimizer", hint="try optim.SGD(0.1)")
    require_graph(graph, "trained")
    chosen = None if trainable is None else _patterns(trainable)
    graph = _with_named_state_trainable(graph, chosen or ())
    names = _trained_names(graph, chosen, frozen)
    given = {} if gradients is None else checked_gradients(graph, gradients, names)
    swept = [name for name in names if name not in given]
    keep = [loss] if swept or not given or loss != "loss" else []
    if keep:
        asked = [name for name in chosen or () if name in swept]
        require_connected(_scalar_loss(graph, loss), [graph.parameters[name] for name in asked])
    graph = drop_written_forms(_merge_derivatives(attach_gradients(graph, given), loss), keep)
    graph = with_master_weights(recognize_attention(graph, keep), names)
    graph = with_precision(graph.replace(memory=parse_memory(memory)), precision)
    graph, given = detach_gradients(graph, given)
    parameters, found = [graph.parameters[name] for name in swept], None
    if swept or not given:
        objective = graph.tensor(loss)
        found = backward(objective, seed_for(objective), parameters, loss_scale, is_step=True)
    found = with_given(found, given, loss_scale)
    updates = optimizer.updates(_present([*parameters, *given], found.gradients, graph, loss))
    return found.step(graph, _all_updates(graph, mark_updates(updates, given)))


def is_training_step(graph: Graph) -> bool:
    """Whether it changes a parameter, and not only other state, such as dropout's counter."""
    return not graph.updates.keys().isdisjoint(graph.parameters)


def _merge_derivatives(graph: Graph, loss: str) -> Graph:
    """Derivatives inside a loss repeat one another. Merged, they are differentiated only once."""
    if loss in graph.outputs and any(node.origin.role is Role.GRADIENT for node in graph.nodes):
        return simplify(graph)
    return graph


def _present(
    parameters: Sequence[Tensor], found: Sequence[Tensor | None], graph: Graph, loss: str
) -> dict[Tensor, Tensor]:
    """The gradient of each parameter that has one."""
    pairs = zip(parameters, found, strict=True)
    gradients = {w: dw for w, dw in pairs if dw is not None}
    if not gradients:
        raise DisconnectedGradientError(
            f"{loss!r} has no gradient by any trainable parameter", origin=graph.tensor(loss).origin
        )
    return gradients


def _all_updates(graph: Graph, updates: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    present = {graph.variables[name]: value for name, value in graph.updates.items()}
    for state in reversed(list(updates)):
        if state in present:
            raise GraphError(f"{state.describe()} is already updated: is this a training step?")
    return {**present, **updates}


def _scalar_loss(graph: Graph, name: str) -> Tensor:
    loss = graph.tensor(name)
    require_differentiable([loss])
    if loss.size != 1:
        hint = "reduce it with gr.mean"
        raise GraphError(
            f"the loss must be a scalar, not {loss.type}", hint=hint, origin=loss.origin
        )
    return loss


def _with_named_state_trainable(graph: Graph, patterns: Iterable[str]) -> Graph:
    """A pattern that matches no parameter means fixed state, which then becomes a parameter."""
    fixed = {k: x for k, x in graph.variables.items() if x.type.is_float and k not in graph.updates}
    others = [pattern for pattern in patterns if not matching(pattern, graph.parameters)]
    names = {name for pattern in others for name in matching(pattern, fixed)}

    def make_trainable(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, Variable) and node.op.name in names:
            return [replace(node.op, trainable=True, guess="")()]
        return None

    return transform(graph, make_trainable, keep_order=True) if names else graph


def _trained_names(graph: Graph, trainable: Sequence[str] | None, frozen: Parameters) -> list[str]:
    names = list(graph.parameters)
    if trainable is not None:
        names = select_tensors(trainable, graph.parameters, "parameter")
    left_out = set(select_tensors(_patterns(frozen), graph.variables, "parameter"))
    if left_out and left_out.issuperset(names):
        raise OptionError("every parameter is frozen, so there is nothing to train")
    return [name for name in names if name not in left_out]


def _patterns(parameters: Parameters) -> list[str]:
    listed = [parameters] if isinstance(parameters, str | Tensor) else parameters
    return [item if isinstance(item, str) else str(item.name) for item in listed]
