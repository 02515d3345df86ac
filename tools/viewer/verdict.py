"""Says whether two models are equal, differ only in form, or differ in meaning."""

from __future__ import annotations

import filecmp
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from gradir.ir import Graph
from gradir.ir.errors import GradirError
from gradir.onnx.conventions import state_path
from gradir.onnx.loading import ModelFile
from gradir.ops.random import COUNTER
from gradir.tools.viewer.from_graph import scene_of_graph
from gradir.tools.viewer.scene import Kind, Scene, Vertex
from gradir.tools.viewer.subjects import Subject
from gradir.tools.viewer.training_settings import changed_setting, unmatched_settings
from gradir.tools.viewer.trials import compare_runs, interface_difference

_EQUAL = "No differences."
_FORM = "They differ only in form"
_MEANING = "They differ in meaning"
_UNSURE = "They differ, perhaps in meaning"


def judge(before: Subject, after: Subject, shown: Sequence[Scene]) -> str:
    """A sentence with its evidence, and any limits to it. `shown` has the scene of each."""
    if _are_equal_files(before, after):
        return _EQUAL
    for side in (before, after):
        if side.graph is None:
            return f"{_UNSURE}: {side.name} cannot be imported, so their results are not compared."
    if difference := interface_difference(before.sized, after.sized):
        return f"{_MEANING}: {difference}."
    if difference := changed_setting(*shown):
        return f"{_MEANING}: {difference}, which matters in training."
    verdict = _by_computation(before, after)
    if not verdict.startswith((_EQUAL, _FORM)):
        return verdict
    sizes = ", ".join(f"{name}={size}" for name, size in {**before.given, **after.given}.items())
    limits = [sizes and f"That is for {sizes}.", unmatched_settings(*shown)]
    return " ".join([verdict, *filter(None, limits)])


def _by_computation(before: Subject, after: Subject) -> str:
    old, new = before.sized, after.sized
    scenes = [scene_of_graph(graph, None) for graph in (old, new)]
    if not _agree(scenes, _exactly):
        return _by_results(old, new, scenes)
    if before.file or after.file:
        return f"{_FORM}: both are imported as the same computation, with the same weights."
    layouts = [[(v.kind, v.name, v.scope, v.operands) for v in scene.vertices] for scene in scenes]
    is_equal = layouts[0] == layouts[1] and old.memory == new.memory
    if is_equal and before.given == after.given:
        return _EQUAL
    return f"{_FORM}: both are the same computation, with the same weights."


def _by_results(old: Graph, new: Graph, scenes: list[Scene]) -> str:
    has_same_wiring = _agree(scenes, _wiring)
    try:
        outcome = compare_runs(old, new)
    except GradirError as error:
        return f"{_UNSURE}: their results cannot be compared, as {error.cause}."
    if outcome.differs and COUNTER in old.variables and not has_same_wiring:
        return f"{_UNSURE}: {outcome.finding}, but they also draw random numbers."
    if outcome.differs:
        return f"{_MEANING}: {outcome.finding}."
    if weight := _changed_weight(scenes):
        return f"{_UNSURE}: the values of {weight!r} differ, though {outcome.finding}."
    if [x.type for x in old.inputs.values()] != [x.type for x in new.inputs.values()]:
        return f"{_FORM} and in their inputs' sizes, as far as a test can tell: {outcome.finding}."
    if has_same_wiring:
        return f"{_UNSURE}: weights or attributes differ, though {outcome.finding}."
    return f"{_FORM}, as far as a test can tell: {outcome.finding}."


def _are_equal_files(before: Subject, after: Subject) -> bool:
    """With the state and the weights that lie beside them."""
    if before.file is None or after.file is None:
        return False
    old, new = (_files_of(side.file, side.graph) for side in (before, after) if side.file)
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(filecmp.cmp(a, b, shallow=False) for a, b in pairs)


def _files_of(file: ModelFile, graph: Graph | None) -> list[Path]:
    state = state_path(file.path)
    has_state = graph is None or bool(graph.updates)
    others = sorted(set(file.paths) - {file.path, state}) + [state] * has_state
    return [file.path, *(path for path in others if path.is_file())]


def _changed_weight(scenes: list[Scene]) -> str:
    """Random inputs reach few rows of a table, so equal results do not prove equal weights."""
    stored = (Kind.PARAMETER, Kind.STATE)
    was, now = (
        {(v.name, v.types): v.checksum for v in scene.vertices if v.kind in stored}
        for scene in scenes
    )
    return next((key[0] for key in was if was[key] != now.get(key, was[key])), "")


def _wiring(vertex: Vertex) -> Hashable:
    return vertex.op, vertex.name if vertex.kind in (Kind.INPUT, Kind.OUTPUT) else ""


def _exactly(vertex: Vertex) -> Hashable:
    return _wiring(vertex), vertex.attributes, vertex.types, vertex.checksum


def _agree(scenes: list[Scene], key: Callable[[Vertex], Hashable]) -> bool:
    """Whether the outputs are made alike, of vertices with equal keys."""
    numbers: dict[Hashable, int] = {}

    def outputs(scene: Scene) -> Mapping[str, int]:
        found: list[int] = []
        for vertex in scene.vertices:
            operands = tuple((found[index], result) for index, result in vertex.operands)
            found.append(numbers.setdefault((key(vertex), operands), len(numbers)))
        pairs = zip(scene.vertices, found, strict=True)
        return {vertex.name: number for vertex, number in pairs if vertex.kind is Kind.OUTPUT}

    old, new = map(outputs, scenes)
    return old == new
