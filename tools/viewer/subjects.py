"""The things that can be viewed: a graph, or an ONNX file whether or not it can be imported."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gradir.files import PathLike
from gradir.ir import Graph, GraphError, OptionError, Tensor
from gradir.ir.binding import size_names
from gradir.ir.errors import FeedError, GradirError, suggest
from gradir.ir.options import require_count
from gradir.ir.traversal import nested_nodes
from gradir.onnx import conventions
from gradir.onnx.importer.weights import Place
from gradir.onnx.loading import ModelFile
from gradir.onnx.reading import read_model
from gradir.ops.branching import Cond
from gradir.ops.while_loops import While
from gradir.passes.pipeline import fix_sizes
from gradir.tools.commands.sizes import example_sizes
from gradir.tools.viewer.from_graph import scene_of_graph
from gradir.tools.viewer.from_onnx import scene_of_model
from gradir.tools.viewer.onnx_facts import Facts, ImportedFacts, InferredFacts, assumed_sizes
from gradir.tools.viewer.scene import Scene

_COUNTING_NOTES = {
    While: "The FLOPs of a while loop are those of one step.",
    Cond: "The FLOPs of a choice between branches are those of the costlier one.",
}


@dataclass(frozen=True)
class Subject:
    name: str
    graph: Graph | None
    """None for a file that cannot be imported."""
    file: ModelFile | None = None
    tensors: Mapping[Place, Tensor] = field(default_factory=dict)
    """What each of the file's values was imported as."""
    problem: str = ""
    """Why the file could not be imported."""
    is_raw: bool = False
    """Whether the user has asked for the file's own nodes, and nothing else."""
    given: Mapping[str, int] = field(default_factory=dict)
    """The named sizes that the user has fixed."""

    @property
    def size_names(self) -> Collection[str]:
        if self.graph is not None:
            return size_names(self.graph.inputs)
        assert self.file is not None
        return assumed_sizes(self.file.model)

    def with_sizes(self, given: Mapping[str, int] | None) -> Subject:
        if self.graph is None:
            for name, size in (given or {}).items():
                if name not in (known := self.size_names):
                    hint = suggest(name, known)
                    raise OptionError(f"no input has a size named {name!r}", hint=hint)
                require_count(f"size {name!r}", size)
        return replace(self, given=given) if given else self

    @cached_property
    def sized(self) -> Graph:
        """The graph with the given sizes."""
        assert self.graph is not None
        return fix_sizes(self.graph, self.given)

    @property
    def sizes(self) -> Mapping[str, int] | None:
        """All named sizes, as `gradir inspect` assumes them; None if those do not fit the graph."""
        return None if isinstance(self._assumption, FeedError) else self._assumption

    @cached_property
    def _assumption(self) -> Mapping[str, int] | FeedError:
        graph = self.sized
        try:
            return {**self.given, **example_sizes(graph, {}, batch=1)}
        except FeedError as error:
            return error

    @property
    def shows_file(self) -> bool:
        """Whether the file's own nodes are what its author wrote. gradir's spell out a graph."""
        if self.file is None:
            return False
        is_own = any(each.key == conventions.FORMAT_KEY for each in self.file.model.metadata_props)
        return self.is_raw or self.graph is None or not is_own

    def scene(self) -> Scene:
        return self.file_scene() if self.shows_file else scene_of_graph(self.sized, self.sizes)

    def file_scene(self, summaries: Mapping[str, dict[str, Any]] | None = None) -> Scene:
        assert self.file is not None
        model = read_model(self.file.path)  # the loader's own copy has been prepared for import
        facts: Facts = (
            InferredFacts(model, self.given)
            if self.graph is None
            else ImportedFacts(self.tensors, self.given, self.sizes, summaries)
        )
        return scene_of_model(model, self.file.path.parent, facts)

    @property
    def notes(self) -> list[str]:
        if self.graph is None:
            return [
                f"{self.name} is drawn as it stands, since it cannot be imported: {self.problem}",
                "Only its convolutions and matrix products have FLOPs, where shapes are known.",
            ]
        if isinstance(error := self._assumption, FeedError):
            return [f"{self.name} has no FLOPs or bytes: {error.cause}; {error.hint}"]
        return []

    @property
    def counting_notes(self) -> list[str]:
        """Of the nodes whose FLOPs depend on the data."""
        if self.graph is None or self.sizes is None:
            return []
        kinds = {type(node.op) for node in nested_nodes(self.graph.nodes)}
        return [note for kind, note in _COUNTING_NOTES.items() if kind in kinds]

    def require_graph(self, purpose: str) -> Graph:
        if self.graph is None or self.is_raw:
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
    tensors: dict[Place, Tensor] = {}
    try:
        return Subject(path.name, file.load(tensors=tensors), file, tensors, is_raw=raw)
    except GradirError as error:
        problem = error.cause.removeprefix(f"cannot load {path}: ")
        if path.parent.name:
            problem = problem.replace(f"{path.parent}{os.sep}", "")
        return Subject(path.name, None, file, problem=problem, is_raw=raw)
