"""Writes a graph to the disk."""

from __future__ import annotations

from pathlib import Path

import safetensors.numpy

from gradir.files import PathLike, write_atomically
from gradir.ir import CPU, Graph, Target
from gradir.ir.errors import FileError
from gradir.onnx import conventions
from gradir.onnx.declarations import Declarations
from gradir.onnx.export import export
from gradir.onnx.serializing import serialize


def save(
    graph: Graph, path: PathLike, target: Target = CPU, declarations: Declarations | None = None
) -> None:
    """Write the model, and beside it the initial value of any state that it changes."""
    path = Path(path)
    if not path.name or path == conventions.state_path(path):
        raise FileError(f"cannot write a model to {path}", hint="name it like model.onnx")
    contents = {}
    if graph.updates:
        state = {name: graph.state[name] for name in graph.updates}
        metadata = {conventions.FORMAT_KEY: str(conventions.FORMAT_VERSION)}
        contents[conventions.state_path(path)] = safetensors.numpy.save(state, metadata)
    model = export(graph, target).model
    if declarations:
        declarations.add_to(model)
    write_atomically(contents | serialize(model, path))
