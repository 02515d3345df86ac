"""The loader: reads an ONNX file once, and imports it as often and in as many ways as needed."""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from typing import Literal

from onnx import ModelProto, NodeProto

from gradir.files import PathLike
from gradir.ir import Graph, Tensor
from gradir.ir.errors import FileError, GradirError, OptionError
from gradir.onnx import conventions
from gradir.onnx.declarations import Declarations
from gradir.onnx.importer import import_model
from gradir.onnx.importer.model import weights_of
from gradir.onnx.importer.structure import model_nodes
from gradir.onnx.importer.weights import Place
from gradir.onnx.importer.weights.unmerging import unmerge
from gradir.onnx.reading import external_files, read_model
from gradir.onnx.stateless import without_counter
from gradir.ops.random import COUNTER


class ModelFile:
    """An ONNX file that has been read."""

    def __init__(self, path: PathLike, weight_rules: int = conventions.WEIGHT_RULES) -> None:
        if weight_rules not in range(1, conventions.WEIGHT_RULES + 1):
            raise OptionError(
                f"weight_rules must be 1 to {conventions.WEIGHT_RULES}, not {weight_rules!r}"
            )
        self.path, self.weight_rules = Path(path), weight_rules
        self.model = read_model(self.path)
        if weight_rules == conventions.WEIGHT_RULES:
            unmerge(self.model.graph)

    def with_model(self, model: ModelProto) -> ModelFile:
        """This file, as if it held an edited copy of its model."""
        edited = copy.copy(self)
        edited.model = model
        return edited

    @property
    def places(self) -> dict[str, tuple[Place, ...]]:
        """Where each stored array lies in `model`, by its name in the graph. Tied copies follow."""
        weights = weights_of(self.model, self.path, self.weight_rules)
        return {name: weight.places for name, weight in weights.items()}

    @property
    def paths(self) -> list[Path]:
        """The file, and what may lie beside it: a step's state, and external weights."""
        weights = external_files(self.model, self.path.parent)
        return [self.path, conventions.state_path(self.path), *weights]

    @property
    def declarations(self) -> Declarations:
        return Declarations.of(self.model)

    def warn_of_idle_mode(self, batch_norm: str) -> None:
        """Warn if the user chose a mode for batch norms, and the file has none."""
        kinds = (node.op_type for node in model_nodes(self.model))
        if batch_norm != "file" and "BatchNormalization" not in kinds:
            warnings.warn(
                f"the batch norm mode {batch_norm!r} has no effect: {self.path} has no "
                "BatchNormalization node; an exporter may have folded them into the weights",
                stacklevel=3,
            )

    def load(
        self,
        *,
        batch_norm: str = "file",
        update_statistics: bool = False,
        dropout: Literal["counted", "stateless", "off"] = "counted",
        tensors: dict[Place, Tensor] | None = None,
    ) -> Graph:
        """The file's graph. `batch_norm` is as for `gr.load`.

        With `update_statistics`, every batch norm in training mode updates its stored statistics.
        `dropout` says what selects the masks of Dropout nodes in training mode: a counter in the
        state, or a draw by the runtime, which keeps the model's inputs and outputs as they are.
        If it is "off", they drop nothing. The other random ops use the counter too, if there is
        one, and otherwise stay as they are. `tensors` is as for `import_model`.
        """
        model = _without_dropout(self.model) if dropout == "off" else self.model
        try:
            graph = import_model(
                model,
                self.path,
                batch_norm=batch_norm,
                update_statistics=update_statistics,
                count_noise=dropout == "counted",
                tensors=tensors,
                weight_rules=self.weight_rules,
            )
        except OptionError:
            raise
        except GradirError as error:
            raise FileError(f"cannot load {self.path}: {error.cause}", hint=error.hint) from error
        feeds_counter = any(x.name == COUNTER for x in model.graph.input)  # a saved step does
        return without_counter(graph) if dropout == "stateless" and not feeds_counter else graph


def _without_dropout(model: ModelProto) -> ModelProto:
    if any(map(_may_drop, model_nodes(model))):  # or else spare the copy of all weights
        model = copy.deepcopy(model)
        for node in filter(_may_drop, model_nodes(model)):
            del node.input[2:]
    return model


def _may_drop(node: NodeProto) -> bool:
    """Whether it is a Dropout with the third operand, training_mode."""
    return node.op_type == "Dropout" and node.domain in ("", "ai.onnx") and len(node.input) > 2
