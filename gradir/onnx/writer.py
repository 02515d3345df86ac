"""Lowers nodes into one ONNX graph. This is the `Emitter` that ops see."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, ValueInfoProto, helper, numpy_helper

from gradir.ir import Constant, Dim, Graph, Node, Target, Tensor, TensorType, upstream
from gradir.ir.leaves import placeholder
from gradir.ir.spans import is_at_most
from gradir.onnx import conventions
from gradir.onnx.legalization import kernel_table, legalize
from gradir.onnx.serializing import Stubs
from gradir.onnx.sizes import SizeWriter

NO_ENTRY = 0
"""A node of the bridge with this entry does nothing."""
_UNRELEASED_BYTES = 1 << 14


class Names:
    """What all graphs of a model share: its value names, which must differ, domains and stubs."""

    def __init__(self, reserved: Iterable[str], stubs: Stubs | None = None) -> None:
        self.tensor = stubs.tensor if stubs else numpy_helper.from_array
        self._reserved = set(reserved)
        self._numbers = itertools.count()
        self.size_table: str | None = None
        """The input that holds the sizes of a dynamic plan, once a kernel needs it."""
        self.opsets: dict[str, int] = {}
        """The versions of the domains that opaque ops and the bridge use."""

    def fresh(self) -> str:
        while (name := f"_{next(self._numbers)}") in self._reserved:
            pass
        return name


class BridgeEntry(Protocol):
    """Compiled code that a session calls for one node."""

    address: int
    scratch_bytes: Dim
    table: Any
    """The sizes that it needs, in a dynamic plan."""


class GraphWriter:
    def __init__(
        self,
        proto: GraphProto,
        names: Names,
        target: Target,
        entries: Mapping[Node, BridgeEntry],
        outer: GraphWriter | None = None,
    ) -> None:
        self.proto, self.target, self._entries = proto, target, entries
        self.values: dict[Tensor, str] = {}
        self.sources: list[Node] = []
        """For each ONNX node, the node that it is a part of."""
        self.names = names
        self._types: dict[str, TensorType] = {}
        self._constants: dict[Constant, str] = {}
        self._shared: set[str] = set()  # values that are handed out again, so keep their names
        self._sizes: SizeWriter = SizeWriter(self, outer._sizes if outer else None)

    def define(self, tensor: Tensor, value: str) -> None:
        """Say that an existing ONNX value holds `tensor`."""
        self.values[tensor] = value
        self._types[value] = tensor.type
        for name, binder in tensor.node.bound_sizes().items():
            if binder is tensor:
                axis = [getattr(dim, "name", None) for dim in tensor.shape].index(name)
                self._sizes.bind(name, value, axis)

    def write(self, nodes: Iterable[Node], preferred: Mapping[Tensor, str]) -> None:
        """Lower the nodes not yet defined, under the preferred names where that costs nothing."""
        for node in nodes:
            if node.outputs[0] not in self.values:
                self._lower(node, preferred)
                self.sources += [node] * (len(self.proto.node) - len(self.sources))

    def add_output(self, name: str, tensor: Tensor) -> None:
        if self.values[tensor] != name:
            self.proto.node.add(op_type="Identity", input=[self.values[tensor]], output=[name])
            self.sources.append(tensor.node)
        self.proto.output.append(value_info(name, tensor.type))

    def node(self, op_type: str, /, *inputs: str, **attributes: Any) -> str:
        return self.multi_node(op_type, 1, *inputs, **attributes)[0]

    def multi_node(
        self, op_type: str, count: int, /, *inputs: str, **attributes: Any
    ) -> tuple[str, ...]:
        outputs = tuple(self.names.fresh() for _ in range(count))
        proto = self.proto.node.add(op_type=op_type, input=inputs, output=outputs)
        for key, value in attributes.items():
            if isinstance(value, np.dtype):
                value = helper.np_dtype_to_tensor_dtype(value)
            proto.attribute.append(helper.make_attribute(key, value))
        return outputs

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        key = Constant(np.asarray(value, dtype))
        if key not in self._constants:
            self._constants[key] = self.names.fresh()
            self.proto.initializer.append(self.names.tensor(key.value, self._constants[key]))
        return self._constants[key]

    def sizes(self, dims: Iterable[Dim]) -> str:
        self._shared.add(vector := self._sizes.vector(dims))
        return vector

    def type_of(self, operand: str) -> TensorType:
        return self._types[operand]

    def inline(self, build: Callable[..., Tensor], *operands: str) -> str:
        return self.multi_inline(lambda *tensors: [build(*tensors)], *operands)[0]

    def multi_inline(
        self, build: Callable[..., Sequence[Tensor]], *operands: str
    ) -> tuple[str, ...]:
        stand_ins = {placeholder(self.type_of(operand)): operand for operand in operands}
        self.values |= stand_ins
        results = build(*stand_ins)
        for node in upstream(results, stop=stand_ins):
            self._lower(node, {})
        return tuple(self.values[result] for result in results)

    def body(self, graph: Graph, captures: Sequence[str]) -> GraphProto:
        inner = GraphWriter(
            GraphProto(name=self.names.fresh()), self.names, self.target, self._entries, self
        )
        inputs = list(graph.inputs.values())
        own = [self.names.fresh() for _ in range(len(inputs) - len(captures))]
        for tensor, value in zip(inputs, [*own, *captures], strict=True):
            inner.define(tensor, value)
        inner.proto.input.extend(value_info(value, inner.type_of(value)) for value in own)
        inner.write(graph.nodes, {})
        for tensor in graph.outputs.values():
            inner.add_output(self.names.fresh(), tensor)
        for proto, node in zip(inner.proto.node, inner.sources, strict=True):
            proto.metadata_props.add(key=conventions.OP_KEY, value=node.op.kind)  # for gradients
        return inner.proto

    def _lower(self, node: Node, preferred: Mapping[Tensor, str]) -> None:
        before = len(self.proto.node)
        operands, entry = [self.values[x] for x in node.inputs], self._entries.get(node)
        if entry:
            values = self._call_bridge(entry, operands, len(node.outputs))
        else:
            values = legalize(self, node, operands, kernel_table(self.target))
        last = before if entry else -1
        made = self.proto.node[last].output if len(self.proto.node) > before else []
        for tensor, value in zip(node.outputs, values, strict=True):
            is_private = value in made and values.count(value) == 1 and value not in self._shared
            if tensor in preferred and is_private:
                made[list(made).index(value)] = value = preferred[tensor]
            self.define(tensor, value)
            if entry:  # onnxruntime cannot infer the type of a custom op's result
                self.proto.value_info.append(value_info(value, tensor.type))

    def _call_bridge(self, entry: BridgeEntry, operands: list[str], count: int) -> tuple[str, ...]:
        if entry.table:
            self.names.size_table = self.names.size_table or self.names.fresh()
            operands = [*operands, self.names.size_table]
        values = self._bridge_node(entry.address, operands, count + bool(entry.scratch_bytes))
        for scratch in values[count:]:
            self.proto.value_info.append(value_info(scratch, _bytes(entry.scratch_bytes)))
            # onnxruntime keeps a result that nothing reads to the end of the run.
            if not is_at_most(entry.scratch_bytes, _UNRELEASED_BYTES):
                (nothing,) = self._bridge_node(NO_ENTRY, [scratch], 1)
                self.proto.value_info.append(value_info(nothing, _bytes(0)))
        return values[:count]

    def _bridge_node(self, address: int, operands: Sequence[str], count: int) -> tuple[str, ...]:
        values = self.multi_node("Kernel", count, *operands, entry=address)
        domain = self.proto.node[-1].domain = conventions.RESERVED_DOMAIN_PREFIX + self.target.kind
        self.names.opsets[domain] = 1
        return values


def _bytes(count: Dim) -> TensorType:
    return TensorType(np.dtype(np.uint8), (count,))


def value_info(name: str, type: TensorType) -> ValueInfoProto:
    shape = [dim if isinstance(dim, int) else str(dim) for dim in type.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type.dtype), shape)
