"""Loads a model that may have been exported in training mode as it would serve."""

from __future__ import annotations

from pathlib import Path

from gradir.ir import Graph
from gradir.onnx.importer import import_model
from gradir.onnx.importer.structure import all_nodes
from gradir.onnx.reading import read_model


def load_for_inference(path: Path) -> Graph:
    """Batch norms use their stored statistics, and Dropout nodes drop nothing."""
    model = read_model(path)
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in all_nodes(nodes):
            if node.op_type == "Dropout" and node.domain in ("", "ai.onnx"):
                del node.input[2:]  # training_mode
    return import_model(model, path, batch_norm="inference")
