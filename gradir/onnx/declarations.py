"""Carries over what a model declares to its users, but a graph does not hold."""

from __future__ import annotations

from pathlib import Path

from onnx import ModelProto

_OWN_KEYS = "gradir."


def copy_declarations(source: ModelProto, path: Path) -> None:
    """Give the model at `path` the source's metadata, such as class names, and its size names."""
    model = ModelProto.FromString(path.read_bytes())
    kept = {e.key: e.value for e in source.metadata_props if not e.key.startswith(_OWN_KEYS)}
    for key, value in kept.items():
        model.metadata_props.add(key=key, value=value)
    model.doc_string = source.doc_string
    fed = {dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim}
    declared = {y.name: y.type.tensor_type.shape.dim for y in source.graph.output}
    for y in model.graph.output:
        for dim, old in zip(y.type.tensor_type.shape.dim, declared.get(y.name, []), strict=False):
            if old.dim_param and dim.dim_param and dim.dim_param not in fed:  # a formula
                dim.dim_param = old.dim_param
    path.write_bytes(model.SerializeToString())
