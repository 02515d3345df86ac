"""The weights of a foreign model: where they lie, which are parameters, and their names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto

from gradir.onnx.conventions import WEIGHT_RULES
from gradir.onnx.importer.weights.kinds import classify
from gradir.onnx.importer.weights.names import ModuleNames
from gradir.onnx.importer.weights.pytorch import Record
from gradir.onnx.importer.weights.quantized import fix_quantized
from gradir.onnx.importer.weights.released import classify_as_released
from gradir.onnx.importer.weights.stored import Contents, Kind, Place, Weight
from gradir.onnx.importer.weights.ties import tie_copies

__all__ = ["Kind", "Place", "Weight", "find_weights"]


def find_weights(
    model: ModelProto, nodes: Sequence[NodeProto], folder: Path, rules: int
) -> dict[str, Weight]:
    """The arrays that `nodes` need, by the name that each has in the imported graph."""
    contents, record = Contents(model, nodes, folder), Record.of(model.graph)
    with np.errstate(all="ignore"):  # masks hold infinities
        if rules == WEIGHT_RULES:
            classify(contents, record)
            fix_quantized(contents)
        else:
            classify_as_released(contents, record, rules)
    names = ModuleNames(contents, record)
    for name, weight in contents.weights.items():
        if weight.kind is not Kind.CONSTANT:
            weight.aliases = names.of(name)
    if rules == WEIGHT_RULES:
        tie_copies(contents, record)
    return contents.weights
