"""Writes a command's result without harming its inputs, and only if onnxruntime can load it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import gradir as gr
from gradir.api import save_with
from gradir.files import require_writable, write_atomically
from gradir.ir import Graph, GraphError
from gradir.ir.errors import FileError
from gradir.onnx.loading import ModelFile
from gradir.onnx.saving import require_own_state
from gradir.runtime.loading import load_problem
from gradir.tools.commands import flags
from gradir.tools.commands.printing import say


def require_output(path: Path, inputs: Iterable[Path]) -> None:
    """Call this before the work, so that a bad path costs no time."""
    require_writable(path)
    for source in inputs:
        if path.exists() and source.exists() and path.samefile(source):
            raise FileError(f"writing {path} would overwrite an input", hint="choose another -o")


def require_model_output(path: Path, source: ModelFile, others: Iterable[Path] = ()) -> None:
    require_output(path, [*(source.paths if path.exists() else []), *others])
    if path.suffix.lower() != ".onnx":  # which also keeps it off a step's state
        raise FileError(f"cannot write a model to {path}", hint="end its name in .onnx")


def write_optimized(
    graph: Graph, source: ModelFile, args: Namespace, report: gr.Report | None = None
) -> Graph:
    """Optimise `graph` as the flags say, and write it to -o."""
    flags.warn_of_idle_forms(args, graph)
    graph = gr.optimize(graph, report=report, **flags.optimization(args))
    if graph.updates:
        require_own_state(args.output)
    write_checked(
        args.output, source, lambda draft: save_with(source.declarations, graph, draft, args.device)
    )
    return graph


def write_checked(path: Path, source: ModelFile, write: Callable[[Path], object]) -> None:
    """Let `write` make a draft of a model made from `source`, and move its files to `path`."""
    with TemporaryDirectory(prefix=".gradir-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        write(draft)
        if problem := load_problem(draft):
            raise GraphError(f"{path} was not written, as onnxruntime cannot load it: {problem}")
        companions = sorted(set(Path(folder).iterdir()) - {draft})
        for weights in (path.with_name(file.name) for file in companions):
            if weights.exists():
                require_output(weights, source.paths)
        write_atomically({path.with_name(f.name): f for f in [*companions, draft]})
    say(f"wrote {' and '.join(str(path.with_name(file.name)) for file in [draft, *companions])}")
