"""The op that carries a foreign ONNX node through the compiler unchanged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from onnx import GraphProto, ModelProto, NodeProto

from gradir.ir import DType, DTypeError, Op, TensorType

if TYPE_CHECKING:
    from gradir.onnx.writer import GraphWriter

RANDOM_OPS = ("Random", "Bernoulli", "Multinomial")
"""How the names of the standard ops start that draw new numbers in each run."""


@dataclass(frozen=True)
class Opaque(Op):
    """It has no evaluation and no gradient. Sizes that import could not work out are its own."""

    foldable: ClassVar[bool] = False
    binds_sizes: ClassVar[bool] = True

    op_type: str
    reason: str
    """Why it was not translated."""
    operand_dtypes: tuple[DType, ...]
    results: tuple[TensorType, ...]
    fragment: bytes = field(repr=False)
    """A model of just this node, at the opset that gradir writes, from operands to results."""

    @property
    def kind(self) -> str:
        return self.op_type

    @property
    def remark(self) -> str:
        return self.reason

    @property
    def is_random(self) -> bool:
        return any(map(_draws, self._nodes()))

    @property
    def may_be_random(self) -> bool:
        """Whether equal operands may give other results. Nothing is known of other domains."""
        return any(node.domain or _draws(node) for node in self._nodes())

    def _nodes(self) -> Iterator[NodeProto]:
        graphs = [ModelProto.FromString(self.fragment).graph]
        for graph in graphs:
            for node in graph.node:
                yield node
                graphs += subgraphs(node)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        for operand, dtype in zip(operands, self.operand_dtypes, strict=True):
            if operand.dtype != dtype:
                raise DTypeError(f"this {self.op_type} takes {dtype}, not {operand}")
        return self.results

    def to_onnx(self, emit: GraphWriter, *operands: str) -> tuple[str, ...]:
        model = ModelProto.FromString(self.fragment)
        graph = model.graph
        names = {"": ""} | {old.name: new for old, new in zip(graph.input, operands, strict=True)}
        _rename(graph, names, emit)
        emit.proto.node.extend(graph.node)
        emit.proto.initializer.extend(graph.initializer)
        emit.names.opsets.update({e.domain: e.version for e in model.opset_import if e.domain})
        return tuple(output.name for output in graph.output)


def _draws(node: NodeProto) -> bool:
    """Whether the node's results may differ from one run to the next."""
    if "Dropout" in node.op_type:
        return len(node.input) > 2  # the operands that may select training mode
    bounds = [attribute.f for attribute in node.attribute if attribute.name in ("low", "high")]
    is_one_value = len(bounds) == 2 and bounds[0] == bounds[1]
    return node.op_type.startswith(RANDOM_OPS) and not is_one_value


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _rename(graph: GraphProto, names: dict[str, str], emit: GraphWriter) -> None:
    """Give every value that `names` lacks a name that is new to the model being written."""

    def renamed(name: str) -> str:
        if name not in names:
            names[name] = emit.names.fresh()
        return names[name]

    del graph.value_info[:]
    for values in (graph.input, graph.output, graph.initializer):
        for value in values:
            value.name = renamed(value.name)
    for node in graph.node:
        node.name = ""
        node.input[:] = [renamed(name) for name in node.input]
        node.output[:] = [renamed(name) for name in node.output]
        for body in subgraphs(node):
            own = {value.name for value in body.input} | {value.name for value in body.initializer}
            _rename(body, {old: new for old, new in names.items() if old not in own}, emit)
