"""Turns a graph with a loss into a training step."""

from __future__ import annotations

from collections.abc import Iterable

from gradir.autodiff import pull_back
from gradir.autodiff.reverse import require_connected, require_differentiable, seed_for
from gradir.ir import Graph, GraphError, OptionError, Tensor
from gradir.ir.errors import DisconnectedGradientError
from gradir.optim import Optimizer
from gradir.passes.differentiation import select_names


def training_step(
    graph: Graph,
    optimizer: Optimizer,
    loss: str = "loss",
    *,
    trainable: str | Iterable[str | Tensor] | None = None,
) -> Graph:
    """`graph`, with updates that take one step of `optimizer` on the scalar `loss`.

    `trainable` gives the parameters to train, as tensors, names or globs. By default they are all
    that the loss has a gradient for. The outputs are computed before the update.
    """
    if not isinstance(optimizer, Optimizer):
        raise OptionError(f"{optimizer!r} is not an optimizer", hint="try optim.SGD(0.1)")
    objective = _scalar_loss(graph, loss)
    parameters = _trainable_parameters(graph, objective, trainable)
    found = pull_back([(objective, seed_for(objective))], parameters)
    gradients = {w: dw for w, dw in zip(parameters, found, strict=True) if dw is not None}
    if not gradients:
        raise DisconnectedGradientError(f"{loss!r} has no gradient by any trainable parameter")
    updates = {graph.variables[name]: value for name, value in graph.updates.items()}
    for twice in updates.keys() & gradients.keys():
        raise GraphError(f"{twice.describe()} is already updated: is this a training step?")
    return graph.replace(updates=updates | optimizer.updates(gradients))


def _scalar_loss(graph: Graph, name: str) -> Tensor:
    loss = graph.tensor(name)
    require_differentiable([loss])
    if loss.size != 1:
        hint = "reduce it with gr.mean"
        raise GraphError(
            f"the loss must be a scalar, not {loss.type}", hint=hint, origin=loss.origin
        )
    return loss


def _trainable_parameters(
    graph: Graph, loss: Tensor, trainable: str | Iterable[str | Tensor] | None
) -> list[Tensor]:
    if trainable is None:
        return list(graph.parameters.values())
    listed = [trainable] if isinstance(trainable, str | Tensor) else trainable
    patterns = [item if isinstance(item, str) else str(item.name) for item in listed]
    names = select_names(patterns, graph.parameters, "parameter")
    require_connected(loss, [graph.parameters[name] for name in names if name in patterns])
    return [graph.parameters[name] for name in names]
