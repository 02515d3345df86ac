"""Draws the diagnostics of loss scaling."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from gradir.extras import require_extra
from gradir.files import PathLike, write_atomically
from gradir.ir import OptionError, require_choice
from gradir.passes.precision.diagnostics import MEASURES, PREFIX


def plot_loss_scales(results: Mapping[str, ArrayLike], path: PathLike) -> None:
    """Draw each layer's scale, underflow and overflow into a .png, .svg or .pdf file.

    `results` are the outputs of a run with diagnostics. Where they are lists of values, as in a
    training history, each step is a line, and later ones are darker.
    """
    figures = require_extra("matplotlib.figure", "viz", "plotting loss scales")
    path = Path(path)
    require_choice("the plot's file type", path.suffix.lower(), [".png", ".svg", ".pdf"])
    stems = [k.removesuffix("/scale") for k in results if k.endswith("/scale")]
    layers = [stem.removeprefix(PREFIX) for stem in stems if stem.startswith(PREFIX)]
    if not layers:
        hint = "pass loss_scale=passes.AdaptiveScale(diagnostics=True), with precision='float16'"
        raise OptionError("the results hold no diagnostics of loss scaling", hint=hint)

    figure = figures.Figure(figsize=(max(6, len(layers) * 0.3), 7), layout="constrained")
    panels = figure.subplots(len(MEASURES), sharex=True)
    for panel, measure in zip(panels, MEASURES, strict=True):
        steps = np.array([np.ravel(results[f"{PREFIX}{k}/{measure}"]) for k in layers]).T
        for number, values in enumerate(steps, 1):
            panel.plot(values, ".-", color="tab:blue", alpha=0.1 + 0.9 * (number / len(steps)) ** 3)
        panel.grid(alpha=0.3)
        if measure == "scale":
            panel.set_yscale("log", base=2)
            panel.set_ylabel("scale")
        else:
            panel.set(ylabel=f"share of {measure}", ylim=(-0.05, 1.05))
    panels[-1].set_xticks(range(len(layers)), layers, rotation=90, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix.lower()[1:], dpi=120)
    write_atomically({path: image.getvalue()})
