"""Tells which tensors of a changed graph are still computed by the nodes of its file."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import NodeProto

from gradir.ir import Graph, Op, Tensor, TensorType, Variable
from gradir.ir.caches import cache_inputs, without_caches
from gradir.onnx.importer.structure import reads
from gradir.onnx.importer.weights import Place
from gradir.onnx.loading import ModelFile


@dataclass(frozen=True)
class Reference:
    """A file as it imports, with the tensor that each of its values becomes."""

    graph: Graph
    tensors: Mapping[str, Tensor]

    @classmethod
    def of(cls, file: ModelFile, **options: Any) -> Reference:
        tensors: dict[Place, Tensor] = {}
        with warnings.catch_warnings(action="ignore"):  # the user has had them from `load`
            graph = file.load(tensors=tensors, **options)
        return cls(graph, {place.value: x for place, x in tensors.items() if not place.bodies})

    def like(self, graph: Graph) -> Reference:
        """Without the file's key-value caches, if `graph` has been rid of them."""
        caches = cache_inputs(self.graph.inputs)
        if not caches or not graph.inputs.keys().isdisjoint(caches):
            return self
        bare = without_caches(self.graph)
        named = {name: x for name, x in bare.named_tensors.items() if name in self.tensors}
        return Reference(bare, named)

    @cached_property
    def types(self) -> Mapping[str, TensorType]:
        return {name: tensor.type for name, tensor in self.tensors.items()}

    @cached_property
    def _values(self) -> Mapping[Tensor, str]:
        return {tensor: name for name, tensor in reversed(list(self.tensors.items()))}

    def operands(self, node: NodeProto, value: str, tensor: Tensor) -> dict[str, Tensor] | None:
        """What `node` must read for its output `value` to be `tensor`. None if nothing would do.

        Import may see through some nodes, so the result can have values from further back, and
        it lacks those that only say what the node does, such as a shape.
        """
        if value not in self.tensors:
            return None
        direct: dict[Tensor, list[str]] = {}
        for name in (name for name in reads(node) if name in self.tensors):
            direct.setdefault(self.tensors[name], []).append(name)
        own = {self.tensors.get(name) for name in node.output}
        found: dict[str, Tensor] = {}
        paired: dict[Tensor, Tensor] = {}
        pending = [(self.tensors[value], tensor)]
        while pending:
            old, new = pending.pop()
            if old in paired and paired[old] is new:
                continue
            if paired.setdefault(old, new) is not new or old.type != new.type:
                return None
            if old in direct:
                found |= dict.fromkeys(direct[old], new)
            elif old in self._values and old not in own:
                found[self._values[old]] = new
            elif old.index == new.index and _are_alike(old.op, new.op):
                if len(old.inputs) != len(new.inputs):
                    return None
                pending += zip(old.inputs, new.inputs, strict=True)
            else:
                return None
        return found


def _are_alike(a: Op, b: Op) -> bool:
    """Whether two imports of one node could have given them."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Variable) and isinstance(b, Variable):  # of a subgraph, or dropout's counter
        return a.name == b.name
    if a == b:
        return True
    pairs = zip(a.attributes().values(), b.attributes().values(), strict=True)
    return bool(a.bodies or not a.foldable) and all(_are_equal(x, y) for x, y in pairs)


def _are_equal(a: Any, b: Any) -> bool:
    if not (isinstance(a, Graph) and isinstance(b, Graph)):
        return bool(a == b)
    if (len(a.inputs), len(a.outputs)) != (len(b.inputs), len(b.outputs)):
        return False
    inputs = dict(zip(a.inputs.values(), b.inputs.values(), strict=True))
    return _compute_alike(zip(a.outputs.values(), b.outputs.values(), strict=True), inputs)


def _compute_alike(pairs: Iterable[tuple[Tensor, Tensor]], inputs: Mapping[Tensor, Tensor]) -> bool:
    pending, seen = list(pairs), set(inputs.items())
    while pending:
        old, new = pair = pending.pop()
        if pair in seen:
            continue
        seen.add(pair)
        is_alike = (old.index, len(old.inputs)) == (new.index, len(new.inputs))
        if old in inputs or not (is_alike and _are_alike(old.op, new.op)):
            return False
        pending += zip(old.inputs, new.inputs, strict=True)
    return True
