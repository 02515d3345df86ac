"""Imports a whole model: its inputs and weights, then its nodes, then its outputs and updates."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import ModelProto, ValueInfoProto

from gradir.ir import (
    Constant,
    Graph,
    Input,
    Origin,
    Role,
    Tensor,
    Variable,
    derived_from,
    require_choice,
)
from gradir.ir.errors import FileError
from gradir.ir.origin import new_site
from gradir.onnx import conventions
from gradir.onnx.importer import interface, storage, structure
from gradir.onnx.importer.attributes import attribute_weights
from gradir.onnx.importer.functions import opsets_of
from gradir.onnx.importer.guesses import Guesses, with_guesses
from gradir.onnx.importer.origins import Origins
from gradir.onnx.importer.walker import Frame, Source
from gradir.onnx.importer.weights import Kind, Place, Weight, find_weights
from gradir.onnx.reading import read_array
from gradir.ops.effects import assign
from gradir.ops.elementwise import Identity
from gradir.ops.random import COUNTER, reserve_streams
from gradir.ops.shape import Transpose

OLDEST_OPSET = 7
BATCH_NORM_MODES = ("file", "training", "inference")
_GENERATED_NAME = re.compile(r"_\d+")


def import_model(
    model: ModelProto,
    path: Path = Path("model.onnx"),
    *,
    batch_norm: str = "file",
    update_statistics: bool = False,
    count_noise: bool = True,
    tensors: dict[Place, Tensor] | None = None,
    weight_rules: int = conventions.WEIGHT_RULES,
) -> Graph:
    """The graph of a model, whose external data and state file lie beside `path`.

    `tensors` is filled with what each of the file's values became, even one that is folded away.
    For codes below 8 bits, that is the state which holds them packed.
    """
    require_choice("batch_norm", batch_norm, BATCH_NORM_MODES)
    updates = update_statistics or batch_norm == "training"

    def attempt(guesses: Guesses) -> Graph:
        importing = _ModelImport(model, path, batch_norm, updates, count_noise)
        importing.frame.source.guesses = guesses
        if importing.declared is None and weight_rules == conventions.WEIGHT_RULES:
            importing.frame.source.attribute_weights = attribute_weights(model.graph)
        weights = weights_of(model, path, weight_rules)
        graph = importing.run(weights)
        if tensors is not None:
            packed = {
                k: x for k, x in importing.variables.items() if k in weights and weights[k].packed
            }
            main = {**importing.frame.values, **packed}
            for bodies, values in {(): main, **importing.frame.source.values_in_bodies}.items():
                tensors.update(
                    {Place(k, bodies): x for k, x in values.items() if isinstance(x, Tensor)}
                )
        return graph

    return with_guesses(attempt)


def weights_of(model: ModelProto, path: Path, rules: int) -> dict[str, Weight]:
    """The arrays in a model, by their names in its graph. Those of a foreign one are classified."""
    graph, declared = model.graph, interface.declared_state(model)
    if graph.sparse_initializer:
        raise FileError("sparse initializers are not supported")
    outputs = [output.name for output in graph.output]
    nodes = structure.needed_in_order(graph.node, outputs)
    if declared is None:
        return find_weights(model, nodes, path.parent, rules)
    used = {*outputs, *declared, *(name for node in nodes for name in structure.reads(node))}
    return {
        tensor.name: Weight(read_array(tensor, path.parent), (Place(tensor.name),), True)
        for tensor in graph.initializer
        if tensor.name in used
    }


class _ModelImport:
    def __init__(
        self, model: ModelProto, path: Path, batch_norm: str, updates: bool, count_noise: bool
    ) -> None:
        self.model, self.path = model, path
        self.declared = interface.declared_state(model)
        functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        structure.check_limits(model.graph, functions)
        _refuse_reserved_domains(model)
        is_foreign = self.declared is None
        count_noise &= is_foreign  # a file of gradir's has all the state that it needs
        source = Source(model, path.parent, functions, batch_norm, updates, count_noise, is_foreign)
        self.frame = Frame(source, _checked_opsets(model), {}, bodies=())
        self.outputs = [output.name for output in model.graph.output]
        self.nodes = structure.needed_in_order(model.graph.node, self.outputs)
        self.origins = list(map(Origins().of, self.nodes))
        self.inputs: list[Tensor] = []
        self.variables: dict[str, Tensor] = {}
        self.changing: list[str] = []

    def run(self, weights: dict[str, Weight]) -> Graph:
        if not self.outputs:
            raise FileError("the model has no outputs")
        self._define_leaves(weights)
        self._restore_noise()
        values = self.frame.values
        leaves = set(values)
        for node, origin in zip(self.nodes, self.origins, strict=True):
            if leaves.issuperset(node.output) and node.op_type in ("Constant", "Identity"):
                continue
            for name, value in self.frame.build(node, origin).items():
                if name in leaves:
                    raise FileError(f"{structure.describe(node)} gives {name!r}, which exists")
                values[name] = (
                    self._named(value, name, origin) if isinstance(value, Tensor) else value
                )
        outputs = {name: self._output(name) for name in self.outputs}
        updates = {self.variables[s]: outputs.pop(conventions.next_name(s)) for s in self.changing}
        if self._counts_on_its_own():
            del updates[self.variables[COUNTER]]
        return Graph(outputs, inputs=[*self.inputs, *self.variables.values()], updates=updates)

    def _define_leaves(self, weights: dict[str, Weight]) -> None:
        stored = {tensor.name for tensor in self.model.graph.initializer}
        given = {info.name: info for info in self.model.graph.input if info.name not in stored}
        if self.declared is not None:
            self.changing = [name for name in given if name in self.declared]
            state = self._changing_state([given.pop(name) for name in self.changing])
            weights = interface.as_declared(self.model, self.declared, weights | state)
        for name, type in interface.input_types(list(given.values())).items():
            with derived_from(Origin("", "", new_site())):
                self.inputs.append(Input(name, type)())
            self.frame.values[name] = self.inputs[-1]
        origins = self._leaf_origins()
        for name, weight in weights.items():
            own, *copies = weight.places
            if weight.kind is Kind.CONSTANT and own.bodies:
                continue
            with derived_from(origins.get(own.value) or Origin("", "", new_site())):
                leaf = self._define(own, storage.unpacked(self._leaf(name, weight), weight.packed))
            for copy in copies:
                with derived_from(origins.get(copy.value) or Origin("", "", new_site())):
                    tied = Transpose((1, 0))(leaf) if copy.transposed else Identity()(leaf)
                self._define(copy, tied if copy.bodies else tied.named(copy.value))

    def _changing_state(self, inputs: Sequence[ValueInfoProto]) -> dict[str, Weight]:
        if lost := {conventions.next_name(s) for s in self.changing} - set(self.outputs):
            raise FileError(f"it is a training step, but lacks the output {min(lost)!r}")
        arrays = interface.read_state(conventions.state_path(self.path), inputs) if inputs else {}
        return {name: Weight(array, (Place(name),), True) for name, array in arrays.items()}

    def _leaf(self, name: str, weight: Weight) -> Tensor:
        if weight.kind is Kind.CONSTANT:
            leaf = Constant(weight.array)()
            leaf.name = None if self._is_generated(name) else name
            return leaf
        trainable = weight.kind is Kind.PARAMETER
        leaf = Variable(name, weight.array, trainable, aliases=weight.aliases, guess=weight.guess)()
        # State in a body belongs to the graph only if the body turns out to be translated.
        if not weight.places[0].bodies:
            self.variables[name] = leaf
        return leaf

    def _define(self, place: Place, tensor: Tensor) -> Tensor:
        in_bodies = self.frame.source.weights_in_bodies
        values = in_bodies.setdefault(place.bodies, {}) if place.bodies else self.frame.values
        values[place.value] = tensor
        return tensor

    def _restore_noise(self) -> None:
        """A saved model's masks go on changing in any graph that is built on its outputs."""
        if self.declared is None or COUNTER not in self.variables:
            return
        reserve_streams([*self.inputs, *self.variables.values()], len(self.nodes))
        if self._counts_on_its_own():
            counter = self.variables[COUNTER]
            with derived_from(counter.origin):
                self.frame.values[COUNTER] = assign(counter, counter + 1, carrier=counter)

    def _counts_on_its_own(self) -> bool:
        """A training step does not, as it may skip its updates."""
        if self.declared is None or COUNTER not in self.changing:
            return False
        is_step = any(self.declared[name] is Kind.PARAMETER for name in self.changing)
        return not is_step and sum(COUNTER in structure.reads(node) for node in self.nodes) > 1

    def _leaf_origins(self) -> Mapping[str, Origin]:
        """A leaf lies in the scope of its first reader. State shares a site with its update."""
        origins: dict[str, Origin] = {}
        updated = {conventions.next_name(state): state for state in self.changing}
        for node, origin in zip(self.nodes, self.origins, strict=True):
            for name in node.input:
                if name not in origins:
                    origins[name] = Origin(origin.scope, "", new_site())
            if origin.role is Role.UPDATE:
                for name in updated.keys() & node.output:
                    origins[updated[name]] = replace(origin, role=Role.FORWARD, region="")
        return origins

    def _named(self, tensor: Tensor, name: str, origin: Origin) -> Tensor:
        """Each name of the file gets a tensor of its own, so that it can have its own gradient."""
        if self._is_generated(name) or (tensor.name and self.declared is not None):
            return tensor
        if tensor.name:
            with derived_from(origin):
                tensor = Identity()(tensor)
        return tensor.named(name)

    def _is_generated(self, name: str) -> bool:
        is_update = name.endswith(conventions.next_name("")) and bool(self.changing)
        return self.declared is not None and (is_update or bool(_GENERATED_NAME.fullmatch(name)))

    def _output(self, name: str) -> Tensor:
        if not isinstance(value := self.frame.lookup(name), Tensor):
            raise FileError(f"the output {name!r} is a sequence, and only tensors are supported")
        return value


def _refuse_reserved_domains(model: ModelProto) -> None:
    """Such a node would be carried to onnxruntime, and call generated code on any operands."""
    for node in structure.model_nodes(model):
        if node.domain.startswith(conventions.RESERVED_DOMAIN_PREFIX):
            raise FileError(
                f"{structure.describe(node)} ({node.op_type}) is of the domain {node.domain!r}, "
                "which is reserved for the kernels that a gradir session generates",
                hint="gr.save writes standard ops only; give ops of your own another domain",
            )


def _checked_opsets(model: ModelProto) -> dict[str, int]:
    opsets = {"": conventions.OPSET} | opsets_of(model)
    newest = onnx.defs.onnx_opset_version()
    if opsets[""] < OLDEST_OPSET:
        raise FileError(
            f"it uses opset {opsets['']}, and gradir reads opset {OLDEST_OPSET} and later",
            hint="convert it with onnx.version_converter",
        )
    if opsets[""] > newest:
        raise FileError(
            f"it uses opset {opsets['']}, and the installed onnx knows opsets up to {newest}",
            hint="upgrade onnx",
        )
    return opsets
