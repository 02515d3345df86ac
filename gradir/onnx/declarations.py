"""What a model declares to its users, but a graph does not hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto

_OWN_KEYS = "gradir."


@dataclass(frozen=True)
class Declarations:
    """A model's description, its metadata such as class names, and its outputs' size names."""

    description: str
    metadata: Mapping[str, str]
    size_names: Mapping[str, Sequence[str]]
    """For each output, a name or "" for each axis."""

    @classmethod
    def of(cls, model: ModelProto) -> Declarations:
        metadata = {e.key: e.value for e in model.metadata_props if not e.key.startswith(_OWN_KEYS)}
        size_names = {
            y.name: [dim.dim_param for dim in y.type.tensor_type.shape.dim]
            for y in model.graph.output
        }
        return cls(model.doc_string, metadata, size_names)

    def add_to(self, model: ModelProto) -> None:
        model.doc_string = self.description
        for key, value in self.metadata.items():
            model.metadata_props.add(key=key, value=value)
        fed = {dim.dim_param for x in model.graph.input for dim in x.type.tensor_type.shape.dim}
        for y in model.graph.output:
            dims = y.type.tensor_type.shape.dim
            for dim, name in zip(dims, self.size_names.get(y.name, []), strict=False):
                if name and dim.dim_param and dim.dim_param not in fed:  # a formula
                    dim.dim_param = name
