"""The steps of a page: a graph, what each pass did to it, and the result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from gradir import api
from gradir.ir import Graph
from gradir.passes.fusion.nests import Fused
from gradir.passes.report import Report, Stage
from gradir.tools.viewer.diff import compare
from gradir.tools.viewer.from_graph import scene_of_graph
from gradir.tools.viewer.measuring import measure
from gradir.tools.viewer.page import Step
from gradir.tools.viewer.subjects import Subject


def comparison_steps(before: Subject, after: Subject) -> list[Step]:
    old, new = before.scene(), after.scene()
    changes = Step("changes", compare(old, new, same_sites=False))
    verdict = f"From {before.name} to {after.name}." if changes.changes else "No differences."
    return [
        Step(before.name, old, before.notes),
        Step(changes.name, changes.scene, [verdict]),
        Step(after.name, new, after.notes),
    ]


def pipeline_steps(graph: Graph, options: Mapping[str, Any]) -> list[Step]:
    report = Report()
    api.optimize(graph, report=report, **options)
    steps = list(_pass_steps(report.stages))
    return steps if any(step.changes for step in steps) else steps[:1]


def measured_steps(
    subject: Subject, feeds: Mapping[str, ArrayLike], options: Mapping[str, Any], *, passes: bool
) -> list[Step]:
    report = Report()
    session = api.compile(subject.require_graph("run"), report=report, **options)
    timing, graph, by_node = measure(session, feeds)
    unassigned = 1 - sum(timing.seconds.values()) / (timing.total or 1)
    notes = [f"The optimised graph, as it ran on {session.device}."]
    if fused := sum(isinstance(node.op, Fused) for node in timing.graph.nodes):
        notes.append(f"Generated kernels: {fused}. Each one's nodes share its time by their work.")
    if timing.total and unassigned > 0.005:
        notes.append(f"{unassigned:.0%} of the run went to nodes that onnxruntime added itself.")
    earlier = list(_pass_steps(report.stages))[:-1] if passes else []
    return [*earlier, Step("measured", scene_of_graph(graph, by_node), notes)]


def _pass_steps(stages: Sequence[Stage]) -> Iterator[Step]:
    scene = scene_of_graph(stages[0].graph)
    yield Step("input", scene)
    for previous, stage in itertools.pairwise(stages):
        if stage.graph.nodes == previous.graph.nodes:
            yield Step(stage.name, None, stage.notes)
            continue
        before, scene = scene, scene_of_graph(stage.graph)
        step = Step(stage.name, compare(before, scene, same_sites=True), stage.notes)
        yield step if step.changes else Step(stage.name, None, stage.notes)
    yield Step("optimised", scene)
