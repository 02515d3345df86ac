"""What PyTorch's newer exporter records about the arrays and nodes that it writes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, StringStringEntryProto

FOLDED_KEY = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_CALL_KEY = "pkg.torch.onnx.fx_node"
_PLACEHOLDER = re.compile(r"(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'")
_CALL = re.compile(r"target=(?:torch\.ops\.aten\.)?(\w+)[\w.]*\]\(args = \((.*)\), kwargs")


@dataclass(frozen=True)
class Record:
    """A module's tensors by name, and the values that each folded array was computed from."""

    parameters: frozenset[str]
    buffers: frozenset[str]
    placeholders: Mapping[str, str]
    """The tensor that each argument such as `%p_fc_weight` stands for."""
    sources: Mapping[str, list[str]]

    @classmethod
    def of(cls, graph: GraphProto) -> Record | None:
        """None if the graph is from another exporter, or its metadata has been stripped."""
        if not (signature := _entry(graph.metadata_props, _SIGNATURE_KEY)):
            return None
        found = _PLACEHOLDER.findall(signature)
        parameters = frozenset(target for _, kind, target in found if kind == "PARAMETER")
        buffers = frozenset(target for _, _, target in found) - parameters
        lists = {info.name: _entry(info.metadata_props, FOLDED_KEY) for info in graph.value_info}
        sources = {name: _quoted(text) for name, text in lists.items() if _quoted(text)}
        return cls(parameters, buffers, {f"%{key}": target for key, _, target in found}, sources)

    def tensors_behind(self, name: str) -> list[str]:
        """The parameters that an initializer is, or was folded from. Without any, the buffers."""
        sources = [name, *self.sources.get(name, ())]
        learned = [source for source in sources if source in self.parameters]
        return learned or [source for source in sources if source in self.buffers]


def module_of(node: NodeProto) -> str | None:
    """The path of the innermost module around a node, if it is recorded."""
    modules = _quoted(_entry(node.metadata_props, _SCOPES_KEY))[:-1]
    return modules[-1] if modules else None


def call_of(node: NodeProto) -> tuple[str, list[str]]:
    """The ATen function that a node is a part of, and its positional arguments as text."""
    if not (call := _CALL.search(_entry(node.metadata_props, _CALL_KEY))):
        return "", []
    return call[1], re.findall(r"\[[^\]]*\]|[^,\s]+", call[2])


def _entry(entries: Iterable[StringStringEntryProto], key: str) -> str:
    return next((entry.value for entry in entries if entry.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
