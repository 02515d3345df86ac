"""Writes a command's result without harming its inputs, and only if onnxruntime can load it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from gradir import onnx
from gradir.files import require_writable
from gradir.ir import Graph, GraphError
from gradir.ir.errors import FileError
from gradir.onnx import conventions
from gradir.runtime.arrays import read_safetensors
from gradir.runtime.devices import choose_target, load_problem


def require_output(path: Path, inputs: Iterable[Path]) -> None:
    """Call this before the work, so that a bad path costs no time."""
    require_writable(path)
    for source in inputs:
        if path.exists() and source.exists() and path.samefile(source):
            raise FileError(f"writing {path} would overwrite an input", hint="choose another -o")


def require_model_output(path: Path, inputs: Iterable[Path]) -> None:
    require_output(path, inputs)
    if path.suffix.lower() != ".onnx":  # which also keeps it off an input's weights and state
        raise FileError(f"cannot write a model to {path}", hint="end its name in .onnx")


def write_model(graph: Graph, path: Path, device: str) -> list[Path]:
    """Save `graph`, and return the files that hold it, the model's first."""
    if graph.updates:
        _require_own_state(conventions.state_path(path))
    target = choose_target(device)
    with TemporaryDirectory(prefix=".gradir-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        onnx.save(graph, draft, target)
        if problem := load_problem(draft):
            raise GraphError(f"{path} was not written, as onnxruntime cannot load it: {problem}")
        companions = sorted(set(Path(folder).iterdir()) - {draft})
        for file in [*companions, draft]:
            os.replace(file, path.with_name(file.name))
    return [path, *(path.with_name(file.name) for file in companions)]


def _require_own_state(path: Path) -> None:
    """The user did not name this file, so it is replaced only if it is an earlier step's state."""
    require_writable(path)
    if path.exists() and conventions.FORMAT_KEY not in read_safetensors(path)[1]:
        cause = f"the initial state would overwrite {path}, which gradir did not write"
        raise FileError(cause, hint="choose another -o")
