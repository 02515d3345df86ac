"""The order of the optimisation passes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from gradir.ir import CPU, Graph, OptionError, Target, require_choice
from gradir.ir.binding import size_names
from gradir.ir.errors import suggest
from gradir.ir.options import require_count
from gradir.passes.atrous import fold_atrous, fuse_atrous, fuse_where_faster
from gradir.passes.expansion import expand_for_onnx
from gradir.passes.forms import choose_forms_by
from gradir.passes.forms.choice import Chooser, Timer
from gradir.passes.kernels import choose_cpu_kernels
from gradir.passes.kernels.pools import pool_by_masks
from gradir.passes.layout import choose_layouts
from gradir.passes.memory import apply_pending_mode
from gradir.passes.report import Report, Stage, collecting_notes
from gradir.passes.scheduling import schedule
from gradir.passes.simplification import simplify

Pass: TypeAlias = Callable[[Graph], Graph]
ATROUS_MODES = ("auto", "space-to-batch", "dilated")
FORM_MODES = ("auto", "direct")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `gr.optimize` and `gr.compile` share."""

    target: Target = CPU
    atrous: str = "auto"
    forms: str = "auto"
    sizes: Mapping[str, int] | None = None
    timer: Timer | None = None
    report: Report | None = None

    def __post_init__(self) -> None:
        require_choice("atrous", self.atrous, ATROUS_MODES)
        require_choice("forms", self.forms, FORM_MODES)
        if not isinstance(self.report, Report | None):
            raise OptionError(f"report must be a gr.Report(), not {self.report!r}")


def optimize(graph: Graph, options: Options) -> Graph:
    """Run every pass. The named sizes that `options` fixes must have been fixed already."""
    stages = [Stage("input", graph)]
    for name, run in _passes(options):
        with collecting_notes() as notes:
            graph = run(graph)
        if options.report is not None:
            stages.append(Stage(name, graph, tuple(notes)))
    if options.report is not None:
        options.report.stages[:] = stages
    return graph


def _passes(options: Options) -> Iterator[tuple[str, Pass]]:
    chooser = Chooser(options.target, options.timer, only_direct=options.forms == "direct")
    yield "simplify", lambda graph: simplify(expand_for_onnx(graph))
    if not options.target.is_cuda:
        yield "pools", pool_by_masks
    if options.atrous == "auto":
        yield "atrous", lambda graph: fuse_where_faster(graph, chooser)
    else:
        yield "atrous", fold_atrous if options.atrous == "dilated" else fuse_atrous
    yield "forms", lambda graph: choose_forms_by(graph, chooser)
    yield "layout", choose_layouts
    if not options.target.is_cuda:
        yield "kernels", choose_cpu_kernels
    yield "memory", apply_pending_mode  # last, as a budget must count the tensors that will exist
    yield "schedule", schedule


def fix_sizes(graph: Graph, sizes: Mapping[str, int] | None) -> Graph:
    """`graph` with the named sizes that the user gave."""
    known = size_names(graph.inputs)
    for name, size in (sizes or {}).items():
        if name not in known:
            raise OptionError(f"no input has a size named {name!r}", hint=suggest(name, known))
        require_count(f"size {name!r}", size)
    return graph.with_sizes({name: int(size) for name, size in (sizes or {}).items()})
