"""Works out, from a graph's outputs backwards, what in its file can stay and what is new."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from onnx import NodeProto

from gradir.finetune.layers import rearrangements
from gradir.finetune.matching import Reference
from gradir.ir import Assign, Constant, Graph, GraphError, Input, Node, Tensor, Variable
from gradir.ir.effects import value_operands
from gradir.onnx.importer.structure import all_nodes, reads
from gradir.onnx.loading import ModelFile
from gradir.onnx.opaque import RANDOM_OPS

_INFERENCE: Mapping[str, Any] = {"batch_norm": "inference", "dropout": "off"}
_OTHER_MODES = (_INFERENCE, {"batch_norm": "inference"}, {"batch_norm": "training"})
_WITH_MODES = ("BatchNormalization", "Dropout", *RANDOM_OPS)


class Correspondence:
    """How each tensor that `graph` needs is had from `file`, which imports as `reference`."""

    def __init__(self, file: ModelFile, reference: Reference, graph: Graph) -> None:
        self.kept: dict[Tensor, str] = {}
        """The tensors that a value of the file holds: an input, a weight or a node's output."""
        self.stored: dict[str, Tensor] = {}
        """Of those values, the ones that the file stores, each with what it is to hold."""
        self.operands: dict[int, dict[str, Tensor]] = {}
        """For the file's nodes, by position: what each is to read in place of a value."""
        self.in_inference: set[int] = set()
        """The positions of the nodes that the graph has in inference mode, and the file has not."""
        self.added: set[Node] = set()
        """The nodes that the file lacks."""
        self.places = file.places
        self._reference, self._graph, self._nodes = reference, graph, file.model.graph.node
        self._in_mode = cache(lambda index: Reference.of(file, **_OTHER_MODES[index]).like(graph))
        self._producers = {y: i for i, node in enumerate(self._nodes) for y in node.output if y}
        self._places = {p.value for found in self.places.values() for p in found if not p.bodies}
        self._taken: dict[str, Tensor] = {}
        for name, state in graph.variables.items():
            if name in self._places:
                self._claim_storage(name, state)
        self._trace([(y, name) for name, y in graph.outputs.items()])

    def holds(self, value: str, tensor: Tensor) -> bool:
        """Whether the file's node for `value` stays, and gives `tensor`."""
        return self._taken.get(value) is tensor

    def _trace(self, pending: list[tuple[Tensor, str | None]]) -> None:
        """Each tensor comes with the name of the value in whose place it is read, if any."""
        while pending:
            tensor, value = pending.pop()
            if value in self._places and self._claim_storage(value, tensor):
                continue
            if tensor in self.kept or tensor.node in self.added or isinstance(tensor.op, Input):
                continue
            names = dict.fromkeys(name for name in (tensor.name, value) if name)
            matches = (self._keep(name, tensor) for name in names)
            if (operands := next((x for x in matches if x is not None), None)) is not None:
                pending += [(x, name) for name, x in operands.items()]
            else:
                pending += [(x, None) for x in self._add(tensor.node)]

    def _claim_storage(self, value: str, tensor: Tensor) -> bool:
        is_stored = isinstance(rearrangements(tensor)[0].op, Variable | Constant)
        if not is_stored or tensor.type != self._reference.types.get(value):
            return False
        if self.stored.setdefault(value, tensor) is not tensor:
            return False
        self.kept.setdefault(tensor, value)
        return True

    def _keep(self, value: str, tensor: Tensor) -> dict[str, Tensor] | None:
        """If the file's node for `value` can give `tensor`, let it, and return what it reads."""
        if value in self._places:
            return {} if self._claim_storage(value, tensor) else None
        if value not in self._producers or value in self._taken:
            return None
        position = self._producers[value]
        node = self._nodes[position]
        for reference, is_inference in self._references_for(node):
            operands = reference.operands(node, value, tensor)
            if source := next((k for k, x in (operands or {}).items() if x is tensor), None):
                # The node imports as its operand, so the node before it gives the tensor.
                if (operands := self._keep(source, tensor)) is not None:
                    self._taken[value] = tensor
                    self.in_inference.update([position] * is_inference)
                return operands
            if operands is not None and self._rewire(position, operands):
                self._taken[value], self.kept[tensor] = tensor, value
                self.in_inference.update([position] * is_inference)
                return operands
        return None

    def _references_for(self, node: NodeProto) -> Iterator[tuple[Reference, bool]]:
        """A graph may have been loaded with another mode for its norms and its dropout."""
        yield self._reference, False
        if any(part.op_type.startswith(_WITH_MODES) for part in all_nodes([node])):
            for index, mode in enumerate(_OTHER_MODES):
                yield self._in_mode(index), mode["batch_norm"] == "inference"

    def _rewire(self, position: int, operands: Mapping[str, Tensor]) -> bool:
        """Record the operands for the node, and for those that import saw through."""
        changes = {
            reader: {
                name: operands[name] for name in reads(self._nodes[reader]) if name in operands
            }
            for reader in self._between(position, operands)
        }
        for reader, wanted in changes.items():
            present = self.operands.get(reader, {})
            if any(present.get(name, x) is not x for name, x in wanted.items()):
                return False
        for reader, wanted in changes.items():
            self.operands.setdefault(reader, {}).update(wanted)
        return True

    def _between(self, position: int, operands: Mapping[str, Tensor]) -> list[int]:
        """The node at `position`, and those by which it reads the others of `operands`."""
        found = [position]
        if not operands.keys() <= set(reads(self._nodes[position])):
            for reader in found:
                others = (name for name in reads(self._nodes[reader]) if name not in operands)
                for earlier in (self._producers[x] for x in others if x in self._producers):
                    is_size = self._nodes[earlier].op_type in ("Shape", "Size")
                    found += [] if is_size or earlier in found else [earlier]
        return found

    def _add(self, node: Node) -> list[Tensor]:
        if isinstance(node.op, Assign):
            raise GraphError(
                f"the model updates {node.inputs[1].describe()} in each run, and the file does not",
                hint="build the added layers for inference, or use gr.save",
                origin=node.origin,
            )
        self.added.add(node)
        return [*value_operands(node), *(self._graph.binders[x] for x in node.op.size_names)]
