"""Compares gradients with finite differences along random directions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gradir import ops
from gradir.autodiff import gradients
from gradir.autodiff.reverse import require_differentiable
from gradir.autodiff.sweep import depending_on
from gradir.ir import Array, Graph, Tensor, upstream
from gradir.ir.binding import bind
from gradir.ir.errors import GradientError
from gradir.ir.evaluate import evaluate_tensors
from gradir.ir.options import require_count, require_positive
from gradir.ops.elementwise import Identity
from gradir.runtime.reference import in_float64, is_delegated, with_observed_sizes


@dataclass(frozen=True)
class _Precision:
    """All relative: the step of each attempt, the move off a kink, and the error of a value."""

    steps: tuple[float, ...]
    nudge: float
    rounding: float
    tolerance: float


_DOUBLE = _Precision((1e-7, 1e-8, 1e-9), nudge=1e-3, rounding=2e-14, tolerance=1e-4)
_SINGLE = _Precision((2e-3, 1e-3, 5e-4), nudge=3e-2, rounding=3e-7, tolerance=1e-2)


@dataclass(frozen=True)
class GradientCheck:
    """The largest error of each tensor's gradient, relative to its norm. True if all passed."""

    errors: Mapping[str, float]
    tolerance: float

    @property
    def failed(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.tolerance]

    def __bool__(self) -> bool:
        return not self.failed


def check_gradients(
    y: Tensor,
    xs: Tensor | Iterable[Tensor],
    feeds: Mapping[str, ArrayLike] | None = None,
    *,
    directions: int = 2,
    tolerance: float | None = None,
    seed: int = 0,
    raise_on_failure: bool = True,
) -> GradientCheck:
    """Compare the gradients of `y` by `xs` with central differences, in float64.

    Each tensor moves along a few random `directions`, so its size does not matter. `tolerance` is
    1e-4, or 1e-2 if an op between `xs` and `y` runs only in onnxruntime. Feeds that `y` does not
    need are ignored. A failure raises `GradientError`, unless `raise_on_failure` is false.
    """
    xs = list(dict.fromkeys([xs] if isinstance(xs, Tensor) else xs))
    require_differentiable([y, *xs])
    require_count("directions", directions)
    if tolerance is not None:
        require_positive("tolerance", tolerance)
    differences = _Differences(y, xs, feeds or {}, seed)
    tolerance = tolerance or differences.precision.tolerance
    errors: dict[str, float] = {}
    for index, x in enumerate(xs):
        name = x.name if x.name and x.name not in errors else f"xs[{index}]"
        errors[name] = differences.error(index, directions, tolerance)
    check = GradientCheck(errors, tolerance)
    if raise_on_failure and not check:
        listed = "".join(f"\n  by {name}: error {errors[name]:.2g}" for name in check.failed)
        raise GradientError(
            f"the gradient of {y.describe()} differs from finite differences "
            f"by more than {tolerance:g}:{listed}"
        )
    return check


class _Differences:
    """The values of `y` and its gradients in float64, and finite differences around them."""

    def __init__(
        self, y: Tensor, xs: Sequence[Tensor], feeds: Mapping[str, ArrayLike], seed: int
    ) -> None:
        cotangent = Identity()(ops.zeros_like(y))  # its value is given at evaluation
        tensors = [y, cotangent, *xs, *gradients(y, xs, cotangent, unconnected="zero")]
        graph = Graph({f"checked tensor {index}": t for index, t in enumerate(tensors)})
        feeds = {name: value for name, value in feeds.items() if name in graph.inputs}
        graph = in_float64(with_observed_sizes(graph, *bind(graph.inputs, feeds)))
        self._y, self._cotangent, *rest = graph.outputs.values()
        self._xs, self._dxs = rest[: len(xs)], rest[len(xs) :]
        self._nodes = upstream([self._y, *self._xs])
        self._rng = np.random.default_rng(seed)

        known = {graph.inputs[name]: array for name, array in bind(graph.inputs, feeds)[0].items()}
        known[self._cotangent] = self._rng.normal(size=[int(dim) for dim in self._y.shape])
        kept = [self._cotangent, *self._dxs, *(t for node in self._nodes for t in node.outputs)]
        self._values = dict(zip(kept, evaluate_tensors(kept, known), strict=True))
        moving = depending_on(self._xs, self._nodes)
        path = upstream([self._y], operands=lambda node: [x for x in node.inputs if x in moving])
        self.precision = _SINGLE if any(is_delegated(node.op) for node in path) else _DOUBLE

    def error(self, index: int, directions: int, tolerance: float) -> float:
        """Differences mean nothing at a kink, so from there the check moves to a point nearby."""
        x, dx = self._xs[index], self._dxs[index]
        if not np.isfinite(self._values[dx]).all():
            return math.inf
        # What differentiation treats as constant, such as a comparison, keeps its value.
        moving = depending_on([x], self._nodes)
        fixed = [t for node in self._nodes for t in node.outputs if t not in moving]
        point = {t: self._values[t] for t in [*fixed, self._cotangent, x]}
        y, gradient, scale = self._values[self._y], self._values[dx], _magnitude(point[x])
        errors: list[float] = []
        for step in self.precision.steps:
            if errors:
                shift = self._rng.uniform(0.5, 1, point[x].shape) * self.precision.nudge * scale
                point[x] = np.asarray(self._values[x] + shift)
                y, gradient = evaluate_tensors([self._y, dx], point)
            trials = [
                self._compare(x, point, y, gradient, step * scale, tolerance)
                for _ in range(directions)
            ]
            errors.append(max(error for error, _ in trials))
            if all(is_smooth for _, is_smooth in trials):
                return errors[-1]
        return min(errors)

    def _compare(
        self,
        x: Tensor,
        point: Mapping[Tensor, Array],
        y: Array,
        gradient: Array,
        step: float,
        tolerance: float,
    ) -> tuple[float, bool]:
        """The error along one direction, and whether the slopes on both sides agree."""
        direction, weights = self._rng.normal(size=gradient.shape), point[self._cotangent]
        direction /= _magnitude(direction)

        def slope(distance: float) -> float:
            moved = {**point, x: np.asarray(point[x] + distance * direction)}
            with np.errstate(all="ignore"):
                change = evaluate_tensors([self._y], moved)[0] - y
                return float(np.vdot(change, weights)) / distance

        right, left = slope(step), slope(-step)
        central, claimed = (right + left) / 2, float(np.vdot(gradient, direction))
        if not math.isfinite(central - claimed):
            return math.inf, False
        noise = self.precision.rounding * float(np.linalg.norm(y * weights)) / step
        size = max(float(np.linalg.norm(gradient)), abs(central), noise / tolerance) or 1
        return abs(central - claimed) / size, abs(right - left) / size <= 2 * tolerance


def _magnitude(value: Array) -> float:
    """The root mean square of the finite elements, or 1 if that is 0."""
    finite = value[np.isfinite(value)]
    return float(np.linalg.norm(finite)) / math.sqrt(finite.size or 1) or 1
