"""The kinds of loss scaling, as values."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Real
from typing import Any, TypeAlias

from gradir.ir import OptionError, require_choice
from gradir.ir.errors import suggest
from gradir.ir.options import require_count
from gradir.passes.precision.policy import FLOAT16_MAX, FLOAT16_TINY, scope_matches

METHODS = ("approx_range", "element_wise_range", "abs_range", "fixed")


@dataclass(frozen=True)
class LossScale:
    scale: float = 1.0
    """What the loss is multiplied by, at first."""
    _: KW_ONLY
    diagnostics: bool = False
    """Add outputs with each layer's scale, and its shares of underflow and overflow."""

    def __post_init__(self) -> None:
        self._require_between("scale", 0, 2.0**120)

    def _require_between(self, name: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
            bounds = f"above {low:g}" + (f" and below {high:g}" if high < math.inf else "")
            raise OptionError(f"the loss scaling's {name} must be {bounds}, not {value!r}")


@dataclass(frozen=True)
class StaticScale(LossScale):
    """One scale for all layers and all steps."""


@dataclass(frozen=True)
class DynamicScale(LossScale):
    """One scale for all layers. A skipped step halves it, and a run of good steps doubles it."""

    scale: float = 2.0**15
    _: KW_ONLY
    growth_interval: int = 2000
    min_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("growth_interval", self.growth_interval)
        self._require_between("min_scale", 0, math.inf)
        if self.scale < self.min_scale:
            raise OptionError(f"the scale {self.scale:g} is below min_scale, {self.min_scale:g}")


@dataclass(frozen=True)
class AdaptiveScale(LossScale):
    """A scale per layer, chosen from the statistics of its gradient and weights.

    After Zhao, Vogel and Ahmed, "Adaptive Loss Scaling for Mixed Precision Training" (2019).
    """

    _: KW_ONLY
    method: str = "approx_range"
    cast: str = "auto"
    """The distribution assumed where a gradient enters float16: "normal" or "lognormal"."""
    factor: float = 1.0
    """Each layer's factor under the method "fixed"."""
    u_min: float = FLOAT16_TINY
    u_max: float = 2.0**12
    """Below float16's 65504, since gradients grow between layers and between updates."""
    underflow: float = 1e-3
    """The share of a gradient's values that may fall below `u_min`."""
    power_of_two: bool = True
    max_factor: float | None = None
    max_scale: float | None = None
    interval: int = 1
    """Statistics are taken once in this many steps, and after a skipped one."""
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Other values of these options, by a glob of scopes. Later matches win."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("method", self.method, METHODS)
        require_choice("cast", self.cast, ["auto", "normal", "lognormal"])
        self._require_between("u_max", 0, FLOAT16_MAX + 1)
        self._require_between("u_min", 0, self.u_max)
        self._require_between("underflow", 0, 1)
        require_count("interval", self.interval)
        for name in ["factor", "max_factor", "max_scale"]:
            if name == "factor" or getattr(self, name) is not None:
                self._require_between(name, 0, math.inf)
        self._check_overrides()

    def in_scope(self, scope: str) -> AdaptiveScale:
        """The options of one layer."""
        changes: dict[str, Any] = {}
        for pattern, values in self.overrides.items():
            changes |= values if scope_matches(scope, [pattern]) else {}
        return replace(self, **changes, overrides={}) if changes else self

    def _check_overrides(self) -> None:
        of_step = ["scale", "diagnostics", "interval", "overrides"]
        of_layer = [option.name for option in fields(self) if option.name not in of_step]
        is_nested = isinstance(self.overrides, Mapping) and all(
            isinstance(k, str) and isinstance(v, Mapping) for k, v in self.overrides.items()
        )
        if not is_nested:
            hint = 'write overrides={"decoder*": {"method": "abs_range"}}'
            raise OptionError(f"overrides cannot be {self.overrides!r:.80}", hint=hint)
        for values in self.overrides.values():
            for name in values:
                if name not in of_layer:
                    raise OptionError(f"a scope cannot set {name!r}", hint=suggest(name, of_layer))
            replace(self, **values, overrides={})


LossScaleLike: TypeAlias = LossScale | str | float | None


def as_loss_scale(value: LossScaleLike, *, has_float16: bool) -> LossScale | None:
    """The options that `value` stands for, or None if there is nothing to scale or to guard."""
    if isinstance(value, LossScale):
        return value
    if value is None or value in ("none", "auto"):
        if not has_float16:
            return None
        return AdaptiveScale() if value == "auto" else StaticScale()
    if value in ("dynamic", "adaptive"):
        return DynamicScale() if value == "dynamic" else AdaptiveScale()
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, str) or not isinstance(value, Real):
        raise OptionError(
            "the loss scale must be 'none', a number, 'dynamic', 'adaptive' or an options object "
            f"such as passes.AdaptiveScale(), not {value!r}"
        )
    return StaticScale(value)
