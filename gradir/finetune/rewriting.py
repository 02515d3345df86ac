"""Edits the message of an ONNX file until it computes a graph that was made from it."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from gradir.finetune.correspondence import Correspondence
from gradir.finetune.head import is_new_head
from gradir.finetune.layers import activations_of, free_name, rearrangements
from gradir.finetune.matching import Reference
from gradir.finetune.merging import arranged_as
from gradir.ir import Array, Constant, Graph, GraphError, Tensor, Variable
from gradir.ir.arrays import have_equal_bytes
from gradir.ir.effects import Effect
from gradir.ir.types import type_of_array
from gradir.onnx import conventions, editing
from gradir.onnx.appending import Appender
from gradir.onnx.importer.attributes import attribute_weights
from gradir.onnx.importer.interface import declared_state
from gradir.onnx.importer.origins import imported_name
from gradir.onnx.importer.structure import all_nodes
from gradir.onnx.importer.weights import Kind, Place
from gradir.onnx.loading import ModelFile
from gradir.onnx.serializing import Stubs
from gradir.ops.elementwise import Identity
from gradir.ops.random import COUNTER, SEED


class Rewriting:
    """`file` imports as `reference`. `merged` computes the weights that have taken in adapters."""

    def __init__(
        self,
        file: ModelFile,
        reference: Reference,
        graph: Graph,
        merged: Mapping[str, Callable[[], Array]],
        stubs: Stubs,
    ) -> None:
        self._file, self._reference, self._graph = file, reference, graph
        self._merged, self._stubs = merged, stubs
        self._found = Correspondence(file, reference, graph)
        self._model = editing.copy_of(file.model)
        self._own_names = editing.all_names(file.model.graph)
        # For the values that are added, the names that they should have if those are free.
        self._leaves: dict[str, str] = {}
        self._inner: dict[str, str] = {}

    def run(self) -> ModelProto:
        proto, found = self._model.graph, self._found
        self._require_own_file()
        appender = Appender(self._model, self._stubs)
        inputs = self._add_inputs(appender)
        self._add_nodes(appender)
        for position, operands in found.operands.items():
            values = {k: appender.value(x) for k, x in operands.items() if not found.holds(k, x)}
            editing.redirect(proto.node[position], values)
        for position in found.in_inference:
            _switch_to_inference(proto.node[position])
        outputs = self._set_outputs(appender)
        appender.finish()
        self._write_weights()
        editing.prune(proto, editing.values_in_use(self._file.model.graph))
        self._set_inputs(inputs)
        self._give_names(inputs | outputs)
        editing.sort_nodes(proto)
        editing.list_initializers_as_inputs(self._model)
        self._list_state()
        return self._model

    def _require_own_file(self) -> None:
        """Refuse a graph that has nothing of the file, and warn if some of its nodes are lost."""
        graph, path = self._graph, self._file.path
        if not self._found.kept and not any(map(is_new_head, graph.variables.values())):
            raise GraphError(
                f"the model has no weight or node of {path}, so it cannot be written back there",
                hint="pass the file that it was loaded from",
            )
        activations = activations_of(graph)
        added = (x for x in graph.nodes if x in self._found.added and x.outputs[0] in activations)
        op_types = {node.op_type for node in self._model.graph.node}
        imported = (node.origin for node in added if node.origin.call in op_types)
        if rewritten := list(dict.fromkeys(filter(None, map(imported_name, imported)))):
            warnings.warn(
                f"{len(rewritten)} nodes of {path} no longer fit the model, and are written in "
                f"other ops; the first is {rewritten[0]!r}",
                stacklevel=4,
            )

    def _add_inputs(self, appender: Appender) -> dict[str, str]:
        """The names of the graph's inputs, by the value that holds each."""
        names = {}
        for name, x in self._graph.inputs.items():
            value = name if name in self._reference.graph.inputs else appender.fresh_name()
            appender.define(x, value)
            names[value] = self._leaves[value] = name
        return names

    def _add_nodes(self, appender: Appender) -> None:
        for tensor, value in self._found.kept.items():
            if tensor.node not in self._found.added:
                appender.define(tensor, value)
        for node in (node for node in self._graph.nodes if node in self._found.added):
            y = node.outputs[0]
            if isinstance(node.op, Variable | Constant) and y.name:
                appender.define(y, value := appender.fresh_name())
                self._store(self._model.graph, value, y)
                self._leaves[value] = y.name
            elif isinstance(node.op, Effect | Identity):
                appender.define(y, appender.value(node.inputs[0]))
            else:
                appender.write([node])
                named = ((appender.value(y), y.name) for y in node.outputs if y.name)
                self._inner |= {
                    value: name for value, name in named if value not in self._own_names
                }

    def _source(self, tensor: Tensor) -> Callable[[], Array]:
        """How to get the value of a stored tensor, or of an arrangement of one."""
        leaf = rearrangements(tensor)[0].op
        assert isinstance(leaf, Variable | Constant)
        merged = self._merged.get(leaf.name) if isinstance(leaf, Variable) else None
        return lambda: arranged_as(tensor, merged() if merged else leaf.value)

    def _has_changed(self, old: Tensor, new: Tensor) -> bool:
        leaf = rearrangements(new)[0].op
        if isinstance(leaf, Variable) and leaf.name in self._merged:
            return True
        before, after = ([x.op for x in rearrangements(y)] for y in (old, new))
        if not isinstance(before[0], Variable | Constant) or before[1:] != after[1:]:
            return True
        assert isinstance(leaf, Variable | Constant)
        same_type = type_of_array(before[0].value) == type_of_array(leaf.value)
        return not (same_type and have_equal_bytes(before[0].value, leaf.value))

    def _write_weights(self) -> None:
        before, proto = self._reference.tensors, self._model.graph
        changed = {k: x for k, x in self._found.stored.items() if self._has_changed(before[k], x)}
        for stored in (x for x in proto.initializer if x.name in changed):
            if tuple(stored.dims) != changed[stored.name].shape:
                raise GraphError(f"{stored.name!r} has changed, and the file stores it packed")
        for name, tensor in (self._copies_of(changed) | changed).items():
            self._store(proto, name, tensor)
        written = {*self._found.kept, *(y for node in self._found.added for y in node.outputs)}
        places = self._found.places
        for name, old in self._reference.graph.variables.items():
            new = self._graph.variables.get(name)
            if new is None or new.type != old.type or name in (SEED, COUNTER):
                continue
            inner = [place for place in places.get(name, ()) if place.bodies]
            if (inner or new not in written) and self._has_changed(old, new):
                self._write_inside_node(name, new, inner)

    def _write_inside_node(self, name: str, weight: Tensor, places: Sequence[Place]) -> None:
        """A weight that lies in a subgraph or in an attribute."""
        for place in places:
            self._store(
                place.graph_in(self._model), place.value, weight.T if place.transposed else weight
            )
        if attribute := attribute_weights(self._model.graph).get(name):
            attribute.floats[:] = self._source(weight)().ravel().tolist()
        elif not places and self._graph.consumers[weight]:
            raise GraphError(f"{name!r} has changed, and the file has no place for its values")

    def _store(self, graph: GraphProto, name: str, tensor: Tensor) -> None:
        editing.store(graph, self._stubs.deferred(tensor.type, name, self._source(tensor)))

    def _copies_of(self, changed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Exporters store equal tensors once. These shared one that changes, and keep its value."""
        before, copies = self._reference.tensors, dict[str, Tensor]()
        taken = editing.all_names(self._model.graph)
        for node in self._model.graph.node:
            if node.op_type == "Identity" and node.input[0] in changed:
                copy = before.get(node.output[0])
                copies |= {} if copy is None or copy.inputs else {node.output[0]: copy}
            for slot in (3, 4) if node.op_type == "BatchNormalization" else ():
                if (name := node.input[slot]) in changed.keys() & self._reference.graph.parameters:
                    node.input[slot] = free_name(f"{name}_statistic", taken)
                    copies[node.input[slot]] = before[name]
        return copies

    def _set_outputs(self, appender: Appender) -> dict[str, str]:
        """List the values of the graph's outputs, and return the name that each is to get."""
        proto, names = self._model.graph, dict[str, str]()
        for name, y in self._graph.outputs.items():
            value = appender.value(y)
            is_private = y.node in self._found.added and value not in self._own_names
            if value != name and not (is_private and value not in names | self._leaves):
                copy = proto.node.add(op_type="Identity", input=[value])
                copy.output.append(value := appender.fresh_name())
            names[value] = name
        declared = {info.name: info for info in self._file.model.graph.output}
        del proto.output[:]
        for value, name in names.items():
            info, type = proto.output.add(), self._graph.outputs[name].type
            info.CopyFrom(declared.get(name, ValueInfoProto(name=name)))
            before = {name: self._reference.types[name]} if name in declared else {}
            editing.declare_changes([info], before, {name: type})
            info.name = value
        return names

    def _set_inputs(self, values: Mapping[str, str]) -> None:
        """`values` has the names of the graph's inputs, by the value that holds each."""
        proto, before = self._model.graph, self._reference.graph.inputs
        used, dropped = editing.values_in_use(proto), before.keys() - values.keys()
        if needed := dropped & used:
            raise GraphError(
                f"the model has no input {min(needed)!r}, but nodes of the file need its shape",
                hint="give the new input that name, or use gr.save",
            )
        editing.remove_where(proto.input, [info.name in dropped for info in proto.input])
        proto.input.extend(ValueInfoProto(name=value) for value in values if value not in before)
        types = {value: self._graph.inputs[name].type for value, name in values.items()}
        editing.declare_changes(proto.input, self._reference.types, types)

    def _give_names(self, interface: Mapping[str, str]) -> None:
        """Inputs and outputs get their names, and any other value that had one gives way."""
        proto = self._model.graph
        defined, names = editing.all_names(proto), dict(interface)
        taken = defined | set(interface.values())
        displaced = {x: f"{x}_original" for x in interface.values() if x not in interface}
        for value, wish in (self._leaves | self._inner | displaced).items():
            if value in defined and value not in interface:
                names[value] = free_name(wish, taken)
                taken.add(names[value])
        editing.rename(proto, {old: new for old, new in names.items() if old != new})

    def _list_state(self) -> None:
        """A file of gradir's own names its parameters and its other state."""
        if (declared := declared_state(self._model)) is None:
            return
        graph = self._graph
        stored = [x.name for x in self._model.graph.initializer if x.name in graph.variables]
        learned = [x for x in stored if x in graph.parameters or declared.get(x) is Kind.PARAMETER]
        lists = {
            conventions.PARAMETERS_KEY: learned,
            conventions.STATE_KEY: [name for name in stored if name not in learned],
        }
        editing.set_metadata(self._model, {key: json.dumps(names) for key, names in lists.items()})


def _switch_to_inference(node: NodeProto) -> None:
    for part in all_nodes([node]):
        if part.op_type == "Dropout":
            del part.input[2:]
        elif part.op_type == "BatchNormalization":
            editing.set_attributes(part, training_mode=None)
            del part.output[1:]
