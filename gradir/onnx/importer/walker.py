"""Builds the nodes of an ONNX graph, subgraph or function: by table, by expansion, or as opaque."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    checker,
    defs,
    helper,
)

from gradir.ir import Constant, Origin, Symbolic, Tensor, derived_from
from gradir.ir.dims import data_dependent_dim
from gradir.ir.errors import FileError, GradirError, first_line
from gradir.onnx import conventions, limits
from gradir.onnx.importer import functions
from gradir.onnx.importer.carrying import carry
from gradir.onnx.importer.codes import warn_of_lost_gradient
from gradir.onnx.importer.counting import OpenLoops
from gradir.onnx.importer.guesses import Guesses
from gradir.onnx.importer.node import OnnxNode, Value
from gradir.onnx.importer.stabilizing import stabilize
from gradir.onnx.importer.structure import (
    FunctionKey,
    describe,
    function_key,
    model_nodes,
    needed_in_order,
)
from gradir.onnx.importer.table import (
    NEWEST_KNOWN_OPSET,
    Extension,
    UntranslatableError,
    registered_converters,
    registered_extensions,
)
from gradir.onnx.importer.tracking import Tracker
from gradir.onnx.importer.weights.stored import Bodies, into
from gradir.onnx.opaque import RANDOM_OPS, subgraphs
from gradir.onnx.reading import read_array

# What a converter raises when a damaged node has attributes or operands that make no sense.
_NONSENSE = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)
_EARLY_IN_ONNXRUNTIME = {"LayerNormalization": 17}
"""Standard ops that onnxruntime's optimiser also writes into models from before their opset."""


@dataclass
class Source:
    """What all frames of one import share."""

    model: ModelProto
    folder: Path
    functions: Mapping[FunctionKey, FunctionProto]
    batch_norm: str
    updates_statistics: bool
    counts_noise: bool
    """Whether random ops draw from a counter in the state, or stay as they are."""
    is_foreign: bool
    """Whether another program than gradir wrote the file."""
    attribute_weights: Container[str] = ()
    """The names of the attributes that become parameters."""
    tracker: Tracker = field(default_factory=Tracker)
    fresh_sizes: list[Symbolic] = field(default_factory=list)
    loops: OpenLoops = field(default_factory=OpenLoops)
    guesses: Guesses = field(default_factory=Guesses)
    fragment_numbers: Iterator[int] = field(default_factory=count)
    draw_numbers: Iterator[int] = field(default_factory=count)
    weights_in_bodies: dict[Bodies, dict[str, Value]] = field(default_factory=dict)
    values_in_bodies: dict[Bodies, Mapping[str, Value]] = field(default_factory=dict)
    """As each subgraph was last built."""

    @cached_property
    def declared_types(self) -> Mapping[str, TypeProto]:
        graph = self.model.graph
        return {info.name: info.type for info in [*graph.value_info, *graph.output]}

    @cached_property
    def tested_for_nan(self) -> set[str]:
        nodes = (node for node in model_nodes(self.model) if node.op_type == "IsNaN")
        return {name for node in nodes for name in node.input}

    def new_size(self, op_type: str) -> Symbolic:
        """A size that only running an op will tell."""
        name = f"{op_type.lower()}_size_{len(self.fresh_sizes)}"
        self.fresh_sizes.append(data_dependent_dim(name))
        return self.fresh_sizes[-1]


@dataclass
class Frame:
    """The values that the nodes of one graph or function can see."""

    source: Source
    opsets: Mapping[str, int]
    values: MutableMapping[str, Value]
    bodies: Bodies | None = None
    """The way from the main graph to this one. None inside a function."""

    def build(self, node: NodeProto, origin: Origin) -> dict[str, Value]:
        """The outputs of a node of the main graph, by name."""
        try:
            with derived_from(replace(origin, rounds=self._rounds(node))):
                return self._build(node, keep_pieces=True)
        except (GradirError, checker.ValidationError, *_NONSENSE) as error:
            cause = error.cause if isinstance(error, GradirError) else first_line(error)
            hint = error.hint if isinstance(error, FileError) else ""
            raise FileError(f"{describe(node)} ({node.op_type}): {cause}", hint=hint) from error

    def call(self, node: NodeProto, body: GraphProto, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of a subgraph of `node`, which also sees this frame's values."""
        if len(inputs) != len(body.input):
            raise ValueError(f"its subgraph has {len(body.input)} inputs, not {len(inputs)}")
        own: dict[str, Value] = {
            tensor.name: Constant(read_array(tensor, self.source.folder))()
            for tensor in body.initializer
        }
        own |= {info.name: value for info, value in zip(body.input, inputs, strict=True)}
        attribute = next((entry.name for entry in node.attribute if entry.g is body), "")
        bodies = None if self.bodies is None else into(self.bodies, node, attribute)
        weights = self.source.weights_in_bodies.get(bodies or (), {})
        own |= weights
        if bodies:
            self.source.values_in_bodies[bodies] = own
        inner = Frame(self.source, self.opsets, ChainMap(own, self.values), bodies)
        nodes = [part for part in body.node if weights.keys().isdisjoint(part.output)]
        return inner._run(nodes, [output.name for output in body.output])

    def apply(
        self, op_type: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> Tensor:
        """The result of a standard op that the file does not have as a node."""
        names = ["" if x is None else f"input_{index}" for index, x in enumerate(inputs)]
        node = helper.make_node(op_type, names, ["result"], **attributes)
        result = Frame(self.source, {"": conventions.OPSET}, {})._translate(node, inputs)["result"]
        assert isinstance(result, Tensor)
        return result

    def lookup(self, name: str) -> Value:
        if name not in self.values:
            raise FileError(f"the value {name!r} is needed, but nothing gives it")
        return self.values[name]

    def _rounds(self, node: NodeProto) -> bool:
        """Runtimes compute a file's float16 in float32 on the CPU, and models rely on it."""
        operands = (self.values.get(name) for name in node.input)
        reads_halves = any(isinstance(x, Tensor) and x.type.is_half for x in operands)
        return not (reads_halves and self.source.is_foreign)

    def _run(self, nodes: Sequence[NodeProto], results: Sequence[str]) -> list[Value]:
        for node in needed_in_order(nodes, results):
            self.values.update(self._build(node))
        return [self.lookup(name) for name in results]

    def _build(self, node: NodeProto, keep_pieces: bool = False) -> dict[str, Value]:
        inputs = [self.lookup(name) if name else None for name in node.input]
        try:
            results = self._translate(node, inputs)
        except UntranslatableError as reason:
            results = carry(node, self, str(reason))
        warn_of_lost_gradient(node.op_type, inputs, results.values())

        def improved(value: Value) -> Value:
            if not isinstance(value, Tensor):
                return value
            if value.type.is_float and self.source.is_foreign and not value.name:
                return stabilize(value, keep_pieces=keep_pieces)
            return self.source.tracker.simplest(value)

        return {name: improved(results[name]) for name in filter(None, node.output)}

    def _translate(self, node: NodeProto, inputs: Sequence[Value | None]) -> Mapping[str, Value]:
        if function := self.source.functions.get(function_key(node)):
            return self._expand(function, node, inputs, {})
        if extension := registered_extensions().get((node.domain, node.op_type)):
            return self._convert_extension(extension, node, inputs)
        if node.domain not in ("", "ai.onnx"):
            raise UntranslatableError(f"gradir has no rule for this op of the domain {node.domain}")
        opset = max(self.opsets[""], _EARLY_IN_ONNXRUNTIME.get(node.op_type, 0))
        schema = _schema(node.op_type, opset)
        _check(node, schema, opset)
        defaults = _defaults(node.op_type, opset)
        is_kept = node.op_type.startswith(RANDOM_OPS) and not self.source.counts_noise
        convert = None if is_kept else registered_converters().get(node.op_type)
        if convert and schema.since_version <= NEWEST_KNOWN_OPSET:
            result = convert(OnnxNode(node, self, defaults, schema.since_version), *inputs)
            results = result if isinstance(result, tuple) else (result,)
            _require_manageable(results)
            return dict(zip(node.output, results, strict=False))
        if function := functions.standard_body(node, schema, opset, inputs):
            return self._expand(function, node, inputs, defaults)
        raise UntranslatableError("gradir has no rule for it")

    def _convert_extension(
        self, extension: Extension, node: NodeProto, inputs: Sequence[Value | None]
    ) -> Mapping[str, Value]:
        """No schema has checked such a node, and runtimes add to these ops without a new opset."""
        for attribute in node.attribute:
            if attribute.name not in extension.defaults:
                raise UntranslatableError(f"gradir has no rule for its {attribute.name}")
        operands = _operands_for(extension, inputs)
        result = extension.convert(OnnxNode(node, self, extension.defaults), *operands)
        results = result if isinstance(result, tuple) else (result,)
        if others := list(filter(None, node.output[len(results) :])):
            raise UntranslatableError(f"gradir has no rule for its output {others[0]!r}")
        _require_manageable(results)
        return dict(zip(node.output, results, strict=False))

    def _expand(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: Sequence[Value | None],
        defaults: Mapping[str, Any],
    ) -> dict[str, Value]:
        given = zip(function.input, inputs, strict=False)
        values = {name: value for name, value in given if value is not None}
        nodes = functions.instantiate(function, call, defaults, set(function.input) - set(values))
        opsets = {**self.opsets, **functions.opsets_of(function)}
        wanted = {a: b for a, b in zip(call.output, function.output, strict=False) if a}
        results = Frame(self.source, opsets, values)._run(nodes, list(wanted.values()))
        return dict(zip(wanted, results, strict=True))


def _operands_for(extension: Extension, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
    """The inputs without the omitted ones at their end, if the converter's parameters fit them."""
    count = max((index + 1 for index, x in enumerate(inputs) if x is not None), default=0)
    _, *parameters = inspect.signature(extension.convert).parameters.values()
    for index, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return inputs
        if parameter.default is parameter.empty and (index >= count or inputs[index] is None):
            raise ValueError(f"its input {index} ({parameter.name}) is missing")
    if count > len(parameters):
        raise UntranslatableError(f"gradir has no rule for its input {count - 1}")
    return inputs[:count]


def _require_manageable(results: Sequence[Value]) -> None:
    for y in results:
        for dim in y.shape if isinstance(y, Tensor) else ():
            if isinstance(dim, Symbolic) and len(str(dim)) > limits.MAX_SIZE_EXPRESSION:
                raise UntranslatableError("the formula for a size of its result is too long")
            if isinstance(dim, int) and dim > limits.MAX_SIZE:
                raise ValueError(f"its result would have an axis of size {dim:.3g}")


@cache
def _schema(op_type: str, opset: int) -> defs.OpSchema:
    try:
        return defs.get_schema(op_type, opset)
    except defs.SchemaError:
        raise FileError(f"there is no such op in opset {opset}") from None


@cache
def _defaults(op_type: str, opset: int) -> Mapping[str, AttributeProto]:
    return {name: entry.default_value for name, entry in _schema(op_type, opset).attributes.items()}


def _check(node: NodeProto, schema: defs.OpSchema, opset: int) -> None:
    """Let ONNX check the attributes and the number of operands."""
    holds_more = any(subgraphs(node)) or any(entry.HasField("t") for entry in node.attribute)
    if not (holds_more or schema.deprecated or node.domain):
        checker.check_node(node, _checker_context(opset))


@cache
def _checker_context(opset: int) -> Any:
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = checker.IR_VERSION, {"": opset}  # type: ignore[attr-defined]
    return context
