"""Writes a tuned model back into the nodes, opset and types of the file that it came from."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto

from gradir.files import PathLike, require_writable, write_atomically
from gradir.finetune.adapters import find_adapters
from gradir.finetune.head import is_new_head
from gradir.finetune.merging import merge_lora, take_out_adapters
from gradir.finetune.patching import fitted_to
from gradir.finetune.rewriting import Rewriting
from gradir.ir import CPU, Graph, GraphError, OptionError
from gradir.ir.effects import Assign
from gradir.ir.errors import FileError
from gradir.ir.graph import require_graph
from gradir.ir.leaves import mapped_files
from gradir.ir.mapped import require_unchanged
from gradir.onnx import editing
from gradir.onnx.importer.interface import declared_state
from gradir.onnx.loading import ModelFile
from gradir.onnx.reading import external_files
from gradir.onnx.saving import save
from gradir.onnx.serializing import Stubs, serialize
from gradir.passes.expansion import expand_for_onnx
from gradir.passes.training import is_training_step

CLASS_NAMES_KEY = "class_names"
"""The metadata entry that holds a JSON list of the classes' names."""


def write_back(
    original: PathLike | ModelFile,
    model: Graph,
    path: PathLike,
    *,
    class_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a copy of the ONNX file `original` that computes `model`, which was loaded from it.

    The file keeps its nodes, names, opset and types, and gets the model's weights, with adapters
    merged. A new head, a freed batch size and dilated strides change the nodes concerned. What the
    file has no node for, such as an adapter over a quantised weight, is added at the file's opset.
    `class_names` and `metadata` join the file's metadata.
    """
    require_graph(model, "written back")
    if is_training_step(model):
        hint = "pass the model with the trained weights: model.with_state(session.state)"
        raise GraphError("a training step cannot be written back", hint=hint)
    entries = _metadata_entries(model, class_names, metadata or {})
    file, path = original if isinstance(original, ModelFile) else ModelFile(original), Path(path)
    require_writable(path)
    if _feeds_state(file):
        _save_anew(file, model, path, entries)
        return
    _refuse_listed_updates(model)
    require_unchanged(mapped_files(model.nodes))
    graph, merged = take_out_adapters(model, find_adapters(model))
    fitted, reference = fitted_to(file, graph)
    stubs = Stubs(file.path.parent)
    proto = Rewriting(fitted, reference, graph, merged, stubs).run()
    _drop_stale_class_names(proto, graph)
    editing.set_metadata(proto, entries)
    weights = external_files(file.model, file.path.parent)
    contents = serialize(proto, path, stubs, external=bool(weights))
    for target in (x for x in contents if x.exists() and path.resolve() != file.path.resolve()):
        if any(source.exists() and target.samefile(source) for source in weights):
            raise FileError(f"writing {target} would overwrite the weights of {file.path}")
    write_atomically(contents)


def _drop_stale_class_names(proto: ModelProto, graph: Graph) -> None:
    if any(map(is_new_head, graph.variables.values())):
        keys = [entry.key for entry in proto.metadata_props]
        editing.remove_where(proto.metadata_props, [key == CLASS_NAMES_KEY for key in keys])


def _feeds_state(file: ModelFile) -> bool:
    """Whether gradir wrote it with state that changes in each run, such as dropout's counter."""
    declared = declared_state(file.model) or {}
    return any(info.name in declared for info in file.model.graph.input)


def _save_anew(file: ModelFile, model: Graph, path: Path, entries: Mapping[str, str]) -> None:
    """The nodes, opset and types of gradir's own file are what it writes in any case."""
    declarations = file.declarations
    metadata = dict(declarations.metadata)
    if any(map(is_new_head, model.variables.values())):
        metadata.pop(CLASS_NAMES_KEY, None)
    declarations = dataclasses.replace(declarations, metadata=metadata | dict(entries))
    graph = merge_lora(model) if find_adapters(model) else model
    save(expand_for_onnx(graph), path, CPU, declarations)


def _refuse_listed_updates(model: Graph) -> None:
    riding = {node.inputs[1].name for node in model.nodes if isinstance(node.op, Assign)}
    if listed := model.updates.keys() - riding:
        cause = f"the model updates {min(listed)!r} in each run, and the file does not"
        raise GraphError(cause, hint="use gr.save")


def _metadata_entries(
    model: Graph, class_names: Sequence[str] | None, metadata: Mapping[str, str]
) -> dict[str, str]:
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise OptionError(f"metadata maps strings to strings, not {key!r} to {value!r:.60}")
    if class_names is None:
        return dict(metadata)
    names = [] if isinstance(class_names, str) else list(map(str, class_names))
    if not any(len(names) in y.shape for y in model.outputs.values()):
        shapes = ", ".join(f"{name!r} is {y.type}" for name, y in model.outputs.items())
        raise OptionError(f"class_names must list a name for each class, but {shapes}")
    return {**metadata, CLASS_NAMES_KEY: json.dumps(names, ensure_ascii=False)}
