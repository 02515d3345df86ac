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
from gradir.tools.viewer.trials import compare_runs, interface_difference

_EQUAL = "No differences."
_FORM = "They differ only in form"
_MEANING = "They differ in meaning"
_UNSURE = "They differ, perhaps in meaning"


def judge(before: Subject, after: Subject, shown: Sequence[Scene]) -> str:
    """One sentence, with its evidence. `shown` has the scene of each."""
    if _are_equal_files(before, after):
        return _EQUAL
    for side in (before, after):
        if side.graph is None:
            return f"{_UNSURE}: {side.name} cannot be imported, so their results are not compared."
    old, new = before.sized, after.sized
    if difference := interface_difference(old, new):
        return f"{_MEANING}: {difference}."
    was, now = map(_dropout_ratios, shown)
    if len(was) == len(now) and sorted(was) != sorted(now):
        a, b = next((a, b) for a, b in zip(was, now, strict=True) if a != b)
        return f"{_MEANING}: a Dropout's ratio was {a} and is {b}, which matters in training."
    scenes = [scene_of_graph(graph, None) for graph in (old, new)]
    if not _agree(scenes, _exactly):
        return _by_results(old, new, has_same_wiring=_agree(scenes, _wiring))
    if before.file or after.file:
        return f"{_FORM}: both are imported as the same computation, with the same weights."
    layouts = [[(v.kind, v.name, v.scope, v.operands) for v in scene.vertices] for scene in scenes]
    if layouts[0] != layouts[1] or old.memory != new.memory:
        return f"{_FORM}: both are the same computation, with the same weights."
    return _EQUAL


def _by_results(old: Graph, new: Graph, *, has_same_wiring: bool) -> str:
    try:
        outcome = compare_runs(old, new)
    except GradirError as error:
        return f"{_UNSURE}: their results cannot be compared, as {error.cause}."
    if outcome.differs and COUNTER in old.variables and not has_same_wiring:
        return f"{_UNSURE}: {outcome.finding}, but they also draw random numbers."
    if outcome.differs:
        return f"{_MEANING}: {outcome.finding}."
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


def _dropout_ratios(scene: Scene) -> list[str]:
    """Outside training a Dropout is imported as nothing, so no result would show its ratio."""
    ratios = []
    for vertex in scene.vertices:
        if vertex.op == "Dropout":
            given = [scene.vertices[index].attributes for index, _ in vertex.operands[1:2]]
            stated = [value for attributes in given for _, value in attributes]
            ratios.append(stated[0] if stated else dict(vertex.attributes).get("ratio", "0.5"))
    return ratios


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
