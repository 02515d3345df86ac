"""The tabs of a page: a model as it was written, what each pass did to it, and the plan."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from gradir import api
from gradir.ir import Graph, Node, Target
from gradir.ir.binding import bind
from gradir.ir.errors import GradirError
from gradir.passes.fusion.nests import Fused
from gradir.passes.plan import Plan
from gradir.passes.report import Report, Stage
from gradir.runtime.profiling import profile
from gradir.tools.viewer.diff import compare
from gradir.tools.viewer.from_graph import scene_of_graph
from gradir.tools.viewer.measuring import summarize_values
from gradir.tools.viewer.page import Step
from gradir.tools.viewer.plans import map_back, scene_of_plan
from gradir.tools.viewer.scene import Scene
from gradir.tools.viewer.subjects import Subject
from gradir.tools.viewer.verdict import judge

_TIMED_RUNS = 5
_PLAN_OPTIONS = ("device", "atrous", "forms", "kernels")


def model_step(subject: Subject) -> Step:
    return Step("model", subject.scene(), subject.counting_notes, subject.notes)


def comparison_steps(before: Subject, after: Subject) -> list[Step]:
    """Two files are compared as they stand, since importing hides differences of form."""
    are_files = before.file is not None and after.file is not None
    old, new = (
        side.file_scene()
        if are_files or side.graph is None
        else scene_of_graph(side.sized, side.sizes)
        for side in (before, after)
    )
    changes = compare(old, new, same_sites=False)
    changes.verdict = judge(before, after, [old, new])
    return [
        Step(before.name, old, before.counting_notes, before.notes),
        Step("changes", changes, [f"From {before.name} to {after.name}."]),
        Step(after.name, new, after.counting_notes, after.notes),
    ]


def pipeline_steps(subject: Subject, options: Mapping[str, Any]) -> list[Step]:
    graph, first, report = subject.require_graph("optimise"), model_step(subject), Report()
    api.optimize(graph, report=report, **{k: v for k, v in options.items() if k != "kernels"})
    assert first.scene is not None
    steps = list(_pass_steps(report.stages, first.scene, subject.sizes))
    steps = steps if any(step.changes for step in steps) else []
    if subject.sizes is None:
        return [first, *steps]
    chosen = {name: options[name] for name in _PLAN_OPTIONS if name in options}
    try:
        plan = api.plan(graph, sizes=subject.sizes, **chosen)
    except GradirError as error:
        if chosen.get("kernels", "auto") != "auto":
            raise
        return [first, *steps, Step("plan", None, remarks=[f"There is no plan: {error.cause}"])]
    return [first, *steps, _plan_step(plan, plan.graph, first.scene, subject.sizes, None)]


def measured_steps(
    subject: Subject, feeds: Mapping[str, ArrayLike], options: Mapping[str, Any], *, passes: bool
) -> list[Step]:
    """A kernel never stores its inner values, so they come from a run of the model as written."""
    report = Report()
    session = api.compile(subject.require_graph("run"), report=report, **options)
    arrays, fed_sizes = bind(session.graph.inputs, feeds)
    timing = profile(session, feeds, runs=_TIMED_RUNS)
    stages, plan = list(report.stages), session.plan(fed_sizes)
    subject = subject.with_sizes({**subject.given, **fed_sizes})
    graph, sizes = subject.sized, subject.given
    values = summarize_values(graph, arrays, Target.parse(session.device))
    if subject.shows_file:
        model = subject.file_scene({name: values[y] for name, y in graph.named_tensors.items()})
    else:
        extras = {n: {"measured": {"values": [values[y] for y in n.outputs]}} for n in graph.nodes}
        model = scene_of_graph(graph, sizes, extras)
    steps = list(_pass_steps(stages, model, sizes))[:-1] if passes else []
    last = _plan_step(plan, timing.graph, model, sizes, timing.seconds)

    notes = [
        f"Time, memory and badges are those of the plan, as it ran on {session.device}. "
        "Each node has the share of the nodes that were made from it."
    ]
    traced = sum((vertex.measured or {}).get("seconds", 0) for vertex in model.vertices)
    if timing.total and (lost := 1 - traced / timing.total) > 0.005:
        notes.append(f"{lost:.0%} of the run went to work that belongs to none of these nodes.")
    return [Step("model", model, [*notes, *subject.counting_notes]), *steps, last]


def _plan_step(
    plan: Plan,
    lowered: Graph,
    model: Scene,
    sizes: Mapping[str, int],
    seconds: Mapping[Node, float] | None,
) -> Step:
    scene, kernels = scene_of_plan(lowered, plan.backend.target, sizes, seconds)
    map_back(_as_written(scene, model), model)
    notes = [f"{repr(plan)[1:-1]}."]
    if kernels and seconds is not None:
        notes.append("The nodes of a kernel share its time by their work.")
    for (subject, reason), count in Counter(plan.fallbacks).items():
        notes.append(f"Fallback for {subject}{f' ({count} times)' * (count > 1)}: {reason}.")
    return Step("plan", scene, notes, kernels=kernels)


def _pass_steps(
    stages: Sequence[Stage], model: Scene, sizes: Mapping[str, int] | None
) -> Iterator[Step]:
    """Fusion is left to the plan's tab, where kernels do not hide their nodes."""
    scene = _as_written(scene_of_graph(stages[0].graph, sizes), model)
    for previous, stage in itertools.pairwise(stages):
        if any(isinstance(node.op, Fused) for node in stage.graph.nodes):
            break
        if stage.graph.nodes == previous.graph.nodes:
            yield Step(stage.name, None, stage.notes)
            continue
        before, scene = scene, _as_written(scene_of_graph(stage.graph, sizes), model)
        step = Step(stage.name, compare(before, scene, same_sites=True), stage.notes)
        yield step if step.changes else Step(stage.name, None, stage.notes)
    yield Step("optimised", scene)


def _as_written(scene: Scene, model: Scene) -> Scene:
    """Let each layer of `scene` keep the caption that it has in `model`."""
    layers = {vertex.site: vertex.layer for vertex in model.vertices if vertex.layer}
    for vertex in scene.vertices:
        vertex.layer = layers.get(vertex.site, "") if vertex.is_forward_op else ""
    return scene
