"""Finds the arrays that a model stores, in its main graph and in the bodies of its nodes."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import TypeAlias

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from gradir.ir import Array
from gradir.onnx.importer import storage
from gradir.onnx.importer.structure import needed_in_order, reads

Bodies: TypeAlias = tuple[tuple[str, str], ...]
"""The way to a subgraph: for each node around it, the node's first output and the attribute."""

FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


class Kind(Enum):
    PARAMETER = auto()
    STATE = auto()
    CONSTANT = auto()


@dataclass(frozen=True)
class Place:
    """A value of the file that holds a weight.

    An initializer or a Constant node defines it, or an Identity of an equal initializer.
    """

    value: str
    bodies: Bodies = ()
    transposed: bool = False

    def graph_in(self, model: ModelProto) -> GraphProto:
        """The graph or subgraph that defines the value."""
        graph = model.graph
        for output, attribute in self.bodies:
            owner = next(node for node in graph.node if output in node.output)
            graph = next(entry.g for entry in owner.attribute if entry.name == attribute)
        return graph


@dataclass
class Weight:
    """A stored array, and what it becomes. `aliases` and `guess` are those of a `Variable`."""

    array: Array
    places: tuple[Place, ...]
    """Its own place, and then those of the copies that are tied to it."""
    is_initializer: bool
    kind: Kind = Kind.CONSTANT
    aliases: tuple[str, ...] = ()
    guess: str = ""
    packed: TensorProto | None = None
    """The file's tensor, if the array holds its elements packed into bytes."""


@dataclass(frozen=True)
class FlatNode:
    """A node of any graph of the model, with value names that are unique in the whole model."""

    proto: NodeProto
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]


class Contents:
    """The stored arrays that some nodes of a model need, and the nodes that compute with them."""

    def __init__(self, model: ModelProto, nodes: Sequence[NodeProto], folder: Path) -> None:
        self.model, self._folder = model, folder
        self.weights: dict[str, Weight] = {}
        self.nodes: list[FlatNode] = []
        """Each comes after those of its bodies."""
        self._taken = set(_defined(model.graph))
        self._visit(model.graph, nodes, (), {})
        self.readers: dict[str, list[tuple[FlatNode, int]]] = defaultdict(list)
        for node in self.nodes:
            for slot, name in enumerate(node.inputs):
                self.readers[name].append((node, slot))

    def _visit(
        self,
        graph: GraphProto,
        nodes: Sequence[NodeProto],
        bodies: Bodies,
        names: Mapping[str, str],
    ) -> None:
        def store(value: str, tensor: TensorProto, is_initializer: bool) -> None:
            if not bodies or tensor.data_type in FLOATS:
                array, packed = storage.read_stored(tensor, self._folder, nodes)
                weight = Weight(array, (Place(value, bodies),), is_initializer, packed=packed)
                self.weights[names.get(value, value)] = weight

        used = {name for node in nodes for name in reads(node)} | {y.name for y in graph.output}
        for tensor in graph.initializer:
            if tensor.name in used:
                store(tensor.name, tensor, is_initializer=True)
        for node in nodes:
            inputs, outputs = ([names.get(x, x) for x in xs] for xs in (node.input, node.output))
            if _is_plain(node, "Constant") and [a.name for a in node.attribute] == ["value"]:
                store(node.output[0], node.attribute[0].t, is_initializer=False)
            elif not bodies and self._hands_on_initializer(node):
                places = (Place(outputs[0]),)
                self.weights[outputs[0]] = replace(self.weights[inputs[0]], places=places)
            else:
                for entry in node.attribute:
                    if entry.HasField("g"):
                        self._visit_body(entry.g, into(bodies, node, entry.name), names)
                self.nodes.append(FlatNode(node, node.op_type, inputs, outputs))

    def _visit_body(self, body: GraphProto, bodies: Bodies, outer: Mapping[str, str]) -> None:
        """Two branches may use one name. The later gets the way to its branch as a prefix."""
        prefix = "".join(f"{output}/{attribute}/" for output, attribute in bodies)
        own = {name: prefix + name if name in self._taken else name for name in _defined(body)}
        self._taken.update(own.values())
        nodes = needed_in_order(body.node, [output.name for output in body.output])
        self._visit(body, nodes, bodies, ChainMap(own, dict(outer)))

    def _hands_on_initializer(self, node: NodeProto) -> bool:
        """PyTorch's older exporter stores equal weights once, and gives the others by Identity."""
        if (
            not (_is_plain(node, "Identity") and node.input)
            or self.model.producer_name == "tf2onnx"
        ):
            return False
        return node.input[0] in self.weights and self.weights[node.input[0]].is_initializer


def into(bodies: Bodies, node: NodeProto, attribute: str) -> Bodies:
    """The way to a subgraph of `node`, which itself lies in `bodies`."""
    return (*bodies, (next(filter(None, node.output), ""), attribute))


def _defined(graph: GraphProto) -> Iterable[str]:
    names = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    return filter(None, [*names, *(name for node in graph.node for name in node.output)])


def _is_plain(node: NodeProto, op_type: str) -> bool:
    is_standard = node.op_type == op_type and node.domain in ("", "ai.onnx")
    return is_standard and len(node.output) == 1 and len(node.input) <= 1
