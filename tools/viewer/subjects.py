"""The things that can be viewed: a graph, or an ONNX file whether or not it can be imported."""

from __future__ import annotations

import os
from dataclasses import dataclass

from gradir.files import PathLike
from gradir.ir import Graph, GraphError
from gradir.ir.errors import GradirError
from gradir.onnx.loading import ModelFile
from gradir.tools.viewer.from_graph import scene_of_graph
from gradir.tools.viewer.from_onnx import scene_of_model
from gradir.tools.viewer.scene import Scene


@dataclass(frozen=True)
class Subject:
    name: str
    graph: Graph | None
    """None for a file that is shown as it stands."""
    file: ModelFile | None = None
    problem: str = ""
    """Why the file could not be imported."""

    def scene(self) -> Scene:
        if self.graph is not None:
            return scene_of_graph(self.graph)
        assert self.file is not None
        return scene_of_model(self.file.model)

    @property
    def notes(self) -> list[str]:
        note = f"{self.name} is drawn as it stands, since it cannot be imported: {self.problem}"
        return [note] if self.problem else []

    def require_graph(self, purpose: str) -> Graph:
        if self.graph is None:
            cause = self.problem or "it is shown raw"
            raise GraphError(f"cannot {purpose} {self.name}: {cause}")
        return self.graph


def open_subject(model: Graph | PathLike, name: str = "graph", *, raw: bool) -> Subject:
    """`name` is for a graph, which has none of its own."""
    if isinstance(model, Graph):
        return Subject(name, model)
    if not isinstance(model, str | os.PathLike):
        raise GraphError(
            f"only a graph or an ONNX file's path can be viewed, not a {type(model).__name__}",
            hint='write gr.Graph({"y": y})',
        )
    file = ModelFile(model)  # one that is not a model at all is an error
    path = file.path
    try:
        return Subject(path.name, None if raw else file.load(), file)
    except GradirError as error:
        problem = error.cause.removeprefix(f"cannot load {path}: ")
        if path.parent.name:
            problem = problem.replace(f"{path.parent}{os.sep}", "")
        return Subject(path.name, None, file, problem)
