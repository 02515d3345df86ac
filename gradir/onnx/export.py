"""A graph as an ONNX model."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx import ModelProto, TensorProto, helper

from gradir.ir import (
    BFLOAT16,
    CPU,
    Array,
    Check,
    Constant,
    DTypeError,
    Graph,
    GraphError,
    Node,
    Target,
    Tensor,
    Variable,
)
from gradir.ir.rewrite import bypass
from gradir.onnx import conventions
from gradir.onnx.half import round_explicitly
from gradir.onnx.legalization import kernel_table
from gradir.onnx.serializing import Stubs
from gradir.onnx.writer import BridgeEntry, GraphWriter, Names, value_info
from gradir.ops.stabilized import Stabilized


@dataclass(frozen=True)
class Export:
    model: ModelProto
    graph: Graph
    """As it was written, which for halves on the CPU is with more casts than it was given."""
    sources: Mapping[str, Node]
    """For each ONNX node of the main graph, by name, the node that it is a part of."""
    check_outputs: Sequence[str]
    """The outputs that hold the conditions of the graph's checks, if those were asked for."""
    weights: Mapping[str, Array]
    """The values of the inputs that stand for constants, and for state that does not change."""
    size_table: str | None
    """The input that takes the sizes which a dynamic plan's kernels need."""


def export(
    graph: Graph,
    target: Target = CPU,
    *,
    for_session: bool = False,
    entries: Mapping[Node, BridgeEntry] | None = None,
    stubs: Stubs | None = None,
    fed: Collection[Tensor] = (),
) -> Export:
    """State that changes is an input `s` and an output `s.next`; other state is an initializer.

    A model for a session has outputs for the graph's checks, and no origins. `entries` has the code
    for the kernels of a lowered graph, which has made its rounding explicit already. `stubs`
    takes the data of large tensors. The constants and state in `fed` become inputs.
    """
    refuse_bfloat16_interface(graph)
    if any(isinstance(node.op, Stabilized) for node in graph.nodes):
        graph = bypass(graph, Stabilized)
    graph = graph if for_session else _without_checks(graph)
    if entries is None and not kernel_table(target).has_half_arithmetic:
        graph = round_explicitly(graph)
    outputs = dict(graph.outputs)
    for state, value in graph.updates.items() if has_next_state(graph) or not for_session else ():
        name = conventions.next_name(state)
        if name in outputs or name in graph.inputs or name in graph.variables:
            raise GraphError(f"the name {name!r} is needed for the next value of {state!r}")
        outputs[name] = value
    names = Names([*graph.named_tensors, *outputs], stubs)
    checks = {names.fresh(): condition for _, condition in graph.checks}
    outputs |= checks
    if not outputs:
        raise GraphError("the graph has no outputs and no updates")

    model = ModelProto(ir_version=conventions.IR_VERSION, producer_name="gradir")
    model.opset_import.add(domain="", version=conventions.OPSET)
    model.graph.name = "gradir"
    writer = GraphWriter(model.graph, names, target, entries or {})
    weights = _write_leaves(writer, graph, fed)
    inner = {tensor: name for name, tensor in graph.named_tensors.items() if name not in outputs}
    preferred = inner | {tensor: name for name, tensor in reversed(outputs.items())}
    writer.write(graph.nodes, preferred)
    for name, tensor in outputs.items():
        writer.add_output(name, tensor)
    if names.size_table:
        table = helper.make_tensor_value_info(names.size_table, TensorProto.INT64, [None])
        model.graph.input.append(table)
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in names.opsets.items())

    sources = {}
    for index, (proto, node) in enumerate(zip(model.graph.node, writer.sources, strict=True)):
        proto.name = "/".join(filter(None, [node.origin.scope, f"{proto.op_type}_{index}"]))
        sources[proto.name] = node
    if not for_session:
        _describe(model, graph, target, writer.sources)
    return Export(model, graph, sources, list(checks), weights, names.size_table)


def has_next_state(graph: Graph) -> bool:
    """Whether any update is more than its state itself. If none is, a session needs no outputs."""
    return any(value is not graph.variables[name] for name, value in graph.updates.items())


def refuse_bfloat16_interface(graph: Graph) -> None:
    """onnxruntime neither takes nor gives arrays of bfloat16."""
    state = {name: graph.variables[name] for name in graph.updates}
    for role, tensors in (("input", graph.inputs), ("output", graph.outputs), ("state", state)):
        for name, tensor in tensors.items():
            if tensor.dtype == BFLOAT16:
                raise DTypeError(
                    f"the {role} {name!r} is bfloat16, which only a graph's inner tensors may be",
                    hint='make it float32, and convert with .astype() or precision="bfloat16"',
                    origin=tensor.origin,
                )


def _without_checks(graph: Graph) -> Graph:
    return bypass(graph, Check).replace(checks=[]) if graph.checks else graph


def _write_leaves(writer: GraphWriter, graph: Graph, fed: Collection[Tensor]) -> dict[str, Array]:
    weights = {}
    for name, tensor in [*graph.inputs.items(), *graph.variables.items()]:
        writer.define(tensor, name)
        if tensor in fed:
            weights[name] = graph.state[name]
        if name in graph.inputs or name in graph.updates or name in weights:
            writer.proto.input.append(value_info(name, tensor.type))
        else:
            writer.proto.initializer.append(writer.names.tensor(graph.state[name], name))
    for node in graph.nodes:
        if isinstance(node.op, Constant) and (tensor := node.outputs[0]) in fed:
            weights[name := writer.names.fresh()] = node.op.value
            writer.define(tensor, name)
            writer.proto.input.append(value_info(name, tensor.type))
    return weights


def _describe(model: ModelProto, graph: Graph, target: Target, sources: Sequence[Node]) -> None:
    others = [name for name in graph.variables if name not in graph.parameters]
    properties = {
        conventions.FORMAT_KEY: str(conventions.FORMAT_VERSION),
        conventions.DEVICE_KEY: target.kind,
        conventions.PARAMETERS_KEY: json.dumps(list(graph.parameters)),
        conventions.STATE_KEY: json.dumps(others),
    }
    state = [x.op for x in graph.variables.values() if isinstance(x.op, Variable)]
    notes = {
        conventions.ALIASES_KEY: {op.name: list(op.aliases) for op in state if op.aliases},
        conventions.GUESSES_KEY: {op.name: [op.guess] for op in state if op.guess},
    }
    properties |= {key: json.dumps(entries) for key, entries in notes.items() if entries}
    helper.set_model_props(model, properties)
    sites: dict[int, int] = {}  # renumbered, so that equal programs write equal files
    for proto, node in zip(model.graph.node, sources, strict=True):
        origin = node.origin
        entries = {
            conventions.OP_KEY: node.op.kind,
            conventions.SCOPE_KEY: origin.scope,
            conventions.SOURCE_KEY: origin.source,
            conventions.SITE_KEY: str(sites.setdefault(origin.site, len(sites))),
            conventions.ROLE_KEY: str(origin.role),
            conventions.REGION_KEY: origin.region,
            conventions.CALL_KEY: origin.call,
            conventions.LAYER_KEY: origin.layer,
        }
        for key, value in entries.items():
            if value:
                proto.metadata_props.add(key=key, value=value)
