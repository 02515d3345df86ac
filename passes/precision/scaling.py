"""Gradients under loss scaling, and the updates of a step that uses them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add

from gradir import ops
from gradir.autodiff import pull_back
from gradir.ir import (
    FLOAT16,
    Assign,
    Check,
    Graph,
    OptionError,
    Role,
    Tensor,
    derived_from,
    upstream,
)
from gradir.ir.origin import Origin, new_site
from gradir.ir.rewrite import bypass
from gradir.ops.statistics import widened
from gradir.passes.precision.adaptive import AdaptiveSweep
from gradir.passes.precision.diagnostics import diagnostics
from gradir.passes.precision.options import (
    AdaptiveScale,
    DynamicScale,
    LossScale,
    LossScaleLike,
    as_loss_scale,
)
from gradir.passes.precision.steering import AdaptiveSteering, DynamicSteering, Steering
from gradir.passes.precision.sweep import ScaledSweep

SKIPPED = Check(
    "a gradient or a moving average is not finite, so the step was skipped; if that persists, "
    "look for NaN in the data, and lower the learning rate or the loss scale",
    fatal=False,
)


@dataclass(frozen=True)
class Backward:
    """Unscaled gradients, and what loss scaling adds to a graph that uses them."""

    gradients: Sequence[Tensor | None]
    options: LossScale | None = None
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    steering: Steering = field(default_factory=Steering)
    choices: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The next values of the factors that adaptive scaling keeps between refreshes."""

    def step(self, graph: Graph, updates: Mapping[Tensor, Tensor]) -> Graph:
        """`graph` with `updates`, which under loss scaling are made only if all is finite."""
        if self.options is None:
            return graph.replace(updates=updates)
        with derived_from(_origin(Role.UPDATE)):
            finite = _all_finite([*self.gradients, *graph.updates.values()])
            steered = self.steering.updates(finite)
        step = graph.replace(
            outputs={**graph.outputs, **self.outputs},
            updates={**updates, **self.choices, **steered},
            checks=[(SKIPPED, finite), *graph.checks],
        )
        # An update that still rode on the dataflow could not be replaced.
        step = bypass(step, Assign)
        finite = step.checks[0][1]
        guarded = {}
        for name, value in step.updates.items():
            state = step.variables[name]
            with derived_from(state.origin.as_role(Role.UPDATE)):
                guarded[state] = value if state in steered else ops.where(finite, value, state)
        return step.replace(updates=guarded)


def backward(
    y: Tensor, seed: Tensor, xs: Sequence[Tensor], loss_scale: LossScaleLike, *, is_step: bool
) -> Backward:
    """The gradients of the sum of y * seed. Outside a step, nothing is kept between runs."""
    has_float16 = any(t.dtype == FLOAT16 for node in upstream([y]) for t in node.outputs)
    options = as_loss_scale(loss_scale, has_float16=has_float16)
    if options is None:
        return Backward(pull_back([(y, seed)], xs))
    if isinstance(options, DynamicScale) and not is_step:
        raise OptionError(
            "dynamic loss scaling learns from earlier steps, so it needs a training step",
            hint="use 'adaptive' or a number",
        )
    with derived_from(_origin(Role.GRADIENT)):
        sweep, steering = _sweep(y, seed, xs, options, is_step)
    gradients = sweep.run()
    outputs = diagnostics(y, seed, sweep.layers) if options.diagnostics else {}
    choices = sweep.updates if isinstance(sweep, AdaptiveSweep) else {}
    return Backward(gradients, options, outputs, steering, choices)


def _sweep(
    y: Tensor, seed: Tensor, xs: Sequence[Tensor], options: LossScale, is_step: bool
) -> tuple[ScaledSweep, Steering]:
    if isinstance(options, AdaptiveScale):
        if not is_step:
            return AdaptiveSweep(y, seed, xs, options), Steering()
        adaptive = AdaptiveSteering(options, y)
        return AdaptiveSweep(y, seed, xs, options, adaptive.refresh, adaptive.room), adaptive
    if isinstance(options, DynamicScale):
        dynamic = DynamicSteering(options)
        return ScaledSweep(y, seed, xs, dynamic.scale), dynamic
    return ScaledSweep(y, seed, xs, ops.constant(float(options.scale))), Steering()


def _all_finite(tensors: Iterable[Tensor | None]) -> Tensor:
    # A sum keeps NaN and infinity, which a maximum would drop.
    floats = [widened(t) for t in tensors if t is not None and t.type.is_float]
    sums = [t.sum().astype("float32") for t in floats]
    return ops.isfinite(reduce(add, sums))


def _origin(role: Role) -> Origin:
    return Origin("loss_scale", "", new_site(), role)
