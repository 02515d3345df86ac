"""Runs a backend's passes, under the options that the user gave."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from gradir.ir import Graph, OptionError, require_choice
from gradir.ir.binding import size_names
from gradir.ir.caches import cache_lengths
from gradir.ir.errors import suggest
from gradir.ir.options import require_count
from gradir.passes.forms.choice import Chooser, Timer
from gradir.passes.report import Report, Stage, collecting_notes

if TYPE_CHECKING:
    from gradir.passes.backends import Backend

ATROUS_MODES = ("auto", "space-to-batch", "dilated")
FORM_MODES = ("auto", "direct")
KERNEL_MODES = ("auto", "generated", "portable")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `gr.optimize`, `gr.plan` and `gr.compile` share."""

    backend: Backend
    atrous: str = "auto"
    forms: str = "auto"
    kernels: str = "auto"
    sizes: Mapping[str, int] | None = None
    timer: Timer | None = None
    report: Report | None = None

    def __post_init__(self) -> None:
        require_choice("atrous", self.atrous, ATROUS_MODES)
        require_choice("forms", self.forms, FORM_MODES)
        require_choice("kernels", self.kernels, KERNEL_MODES)
        if not isinstance(self.report, Report | None):
            raise OptionError(f"report must be a gr.Report(), not {self.report!r}")

    @property
    def chooser(self) -> Chooser:
        """What picks the portable form of each convolution."""
        return Chooser(self.backend.has_cost_model, self.timer, only_direct=self.forms == "direct")


Pass: TypeAlias = Callable[[Graph, Options], Graph]
Pipeline: TypeAlias = Mapping[str, Pass]
"""Passes in order, by the names that a report shows."""


def without_options(run: Callable[[Graph], Graph]) -> Pass:
    return lambda graph, options: run(graph)


def run_pipeline(graph: Graph, pipeline: Pipeline, options: Options) -> Graph:
    """The named sizes that `options` fixes must have been fixed already."""
    stages = [Stage("input", graph)]
    graph = graph.replace(target=options.backend.target)
    for name, run in pipeline.items():
        with collecting_notes() as notes:
            graph = run(graph, options)
        if options.report is not None:
            stages.append(Stage(name, graph, tuple(notes)))
    if options.report is not None:
        options.report.stages[:] = stages
    return graph


def optimize(graph: Graph, options: Options) -> Graph:
    """The portable graph: standard ops only, in the forms that suit the backend."""
    return run_pipeline(graph, options.backend.portable_passes, options)


def fix_sizes(graph: Graph, sizes: Mapping[str, int] | None) -> Graph:
    """`graph` with the named sizes that the user gave."""
    known = size_names(graph.inputs)
    for name, size in (sizes or {}).items():
        if name not in known:
            raise OptionError(f"no input has a size named {name!r}", hint=suggest(name, known))
        if size != 0 or name not in cache_lengths(*graph.inputs.values()):
            require_count(f"size {name!r}", size)
    return graph.with_sizes({name: int(size) for name, size in (sizes or {}).items()})
