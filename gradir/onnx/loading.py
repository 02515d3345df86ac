"""Loads a file as it stands, in order to train it, or as it would serve."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx import ModelProto

from gradir.files import PathLike
from gradir.ir import Graph
from gradir.ir.errors import FileError, GradirError, OptionError
from gradir.onnx.importer import import_model
from gradir.onnx.importer.structure import all_nodes
from gradir.onnx.reading import read_model


def load(path: PathLike, *, batch_norm: str = "file") -> Graph:
    """The graph of an ONNX file. For a saved training step, the state file beside it is read too.

    `batch_norm` is "file", to keep each BatchNormalization node's mode; "training", to use the
    batch's statistics and update the stored ones; or "inference", to use the stored ones.
    """
    return _import(read_model(path), Path(path), batch_norm=batch_norm)


def load_for_training(path: Path, batch_norm: str) -> Graph:
    """Every batch norm that uses the batch's statistics also updates the stored ones."""
    return _import(read_model(path), path, batch_norm=batch_norm, for_training=True)


def load_for_inference(path: Path) -> Graph:
    """Batch norms use their stored statistics, and Dropout nodes drop nothing."""
    model = read_model(path)
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in all_nodes(nodes):
            if node.op_type == "Dropout" and node.domain in ("", "ai.onnx"):
                del node.input[2:]  # training_mode
    return _import(model, path, batch_norm="inference")


def _import(model: ModelProto, path: Path, **modes: Any) -> Graph:
    try:
        return import_model(model, path, **modes)
    except OptionError:
        raise
    except GradirError as error:
        raise FileError(f"cannot load {path}: {error.cause}", hint=error.hint) from error
