"""A graph: named outputs, and whatever they reach."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from gradir.ir.arrays import frozen_copy, uncopied
from gradir.ir.binding import conform, size_names
from gradir.ir.chaining import chain_updates
from gradir.ir.dims import Dim, Name, names_in
from gradir.ir.effects import Assign, Check
from gradir.ir.errors import FeedError, GraphError, suggest
from gradir.ir.leaves import Input, NamedLeaf, Variable
from gradir.ir.op import Body
from gradir.ir.rewrite import rebuild, substitute_tensors, transform
from gradir.ir.streams import number_streams
from gradir.ir.target import Target
from gradir.ir.tensor import Node, Tensor, TensorLike, ops
from gradir.ir.text import format_graph
from gradir.ir.traversal import consumers_of, order_nodes
from gradir.ir.types import Array

if TYPE_CHECKING:
    import networkx as nx


class Graph(Body):
    """Named outputs, with the inputs, state and state updates that they reach. Never changes.

    `inputs` fixes the order of the inputs, and keeps ones that no output reads. `updates` maps
    state tensors to their next values, in addition to the updates that ride on the dataflow.
    """

    def __init__(
        self,
        outputs: Mapping[str, Tensor],
        *,
        inputs: Iterable[Tensor] = (),
        updates: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self._assemble(outputs, tuple(inputs), updates or {})

    def _assemble(
        self,
        outputs: Mapping[str, Tensor],
        inputs: Sequence[Tensor],
        updates: Mapping[Tensor, Tensor],
        variables: Sequence[Tensor] = (),
        checks: Sequence[tuple[Check, Tensor]] = (),
        binders: Mapping[Name, Tensor] | None = None,
        memory: str | int | None = None,
        is_body: bool = False,
        order: Sequence[Node] = (),
        target: Target | None = None,
    ) -> None:
        _validate_outputs(outputs)
        self.outputs: Mapping[str, Tensor] = MappingProxyType(dict(outputs))
        self.is_body = is_body
        self.memory = memory
        """The memory mode that is still to be carried out, if any."""
        self.target = target
        """The device that it was optimised for, if any."""
        roots = [*inputs, *variables, *outputs.values(), *updates, *updates.values()]
        roots += [condition for _, condition in checks]
        nodes, self.binders = order_nodes(roots, binders or {}, is_body=is_body)
        while new := _override_defaults(nodes, roots, updates) or chain_updates(nodes):
            roots = [new[root] for root in roots]
            outputs = {name: new[tensor] for name, tensor in outputs.items()}
            updates = {new[state]: new[value] for state, value in updates.items()}
            inputs, variables = ([new[x] for x in leaves] for leaves in (inputs, variables))
            checks = [(check, new[condition]) for check, condition in checks]
            self.outputs = MappingProxyType(outputs)
            nodes, self.binders = order_nodes(roots, binders or {}, is_body=is_body)
        self.nodes = _in_order(nodes, order)
        """Each node comes after its operands and after the binders of the sizes that it names."""
        leaves = _named_leaves([*inputs, *variables], self.nodes, self.outputs)
        self.inputs = _select(leaves, Input)
        self.variables = _select(leaves, Variable)
        """All state tensors, parameters included."""
        self.updates = _collect_updates(self.nodes, updates)
        """The next value of each state tensor that changes, by the state's name."""
        found = [(node.op, node.inputs[1]) for node in self.nodes if isinstance(node.op, Check)]
        self.checks = tuple(dict.fromkeys([*checks, *found]))

    def __call__(self, inputs: Mapping[str, TensorLike]) -> dict[str, Tensor]:
        """The outputs, computed with the same weights from these tensors, of any named sizes.

        Each call draws its own dropout masks. State that several calls update, such as a batch
        norm's averages, takes the updates in the order of the calls.
        """
        return ops.calling.call(self, inputs)

    def replace(
        self, replacements: Mapping[Any, TensorLike] | None = None, /, **changes: Any
    ) -> Graph:
        """A copy in which new tensors stand for old ones, which are given by name or by tensor.

        A new tensor may be computed from the one that it replaces. `changes` are for passes only.
        """
        graph = self if replacements is None else ops.replacing.replace_tensors(self, replacements)
        return graph._changed(**changes) if changes else graph

    def _changed(
        self, *, mapping: Callable[[Tensor], Tensor] = lambda tensor: tensor, **changes: Any
    ) -> Graph:
        """A copy with every root passed through `mapping`, and then `changes` applied.

        `changes` may set outputs, inputs, updates, variables, checks, memory, order and target.
        What it does not set is kept, so the interface survives passes that make part of it unused.
        The order of the nodes lasts until a pass adds a node.
        """
        fields: dict[str, Any] = {
            "outputs": {name: mapping(tensor) for name, tensor in self.outputs.items()},
            "inputs": [mapping(tensor) for tensor in self.inputs.values()],
            "updates": {mapping(self.variables[k]): mapping(v) for k, v in self.updates.items()},
            "variables": [mapping(tensor) for tensor in self.variables.values()],
            "checks": [(check, mapping(condition)) for check, condition in self.checks],
            "binders": {name: mapping(tensor) for name, tensor in self.binders.items()},
            "memory": self.memory,
            "is_body": self.is_body,
            "order": self.nodes,
            "target": self.target,
        }
        graph = Graph.__new__(Graph)
        graph._assemble(**(fields | changes))
        return graph

    @property
    def results(self) -> list[Tensor]:
        """Everything that a run must compute: outputs, next state and the checks' conditions."""
        conditions = [condition for _, condition in self.checks]
        return [*self.outputs.values(), *self.updates.values(), *conditions]

    @cached_property
    def state(self) -> Mapping[str, Array]:
        """The value of every state tensor, as read-only arrays."""
        leaves = (tensor.op for tensor in self.variables.values())
        return MappingProxyType({op.name: op.value for op in leaves if isinstance(op, Variable)})

    @cached_property
    def parameters(self) -> Mapping[str, Tensor]:
        """The trainable state tensors."""
        trainable = {
            name: tensor
            for name, tensor in self.variables.items()
            if isinstance(tensor.op, Variable) and tensor.op.trainable
        }
        return MappingProxyType(trainable)

    @cached_property
    def consumers(self) -> Mapping[Tensor, Sequence[Node]]:
        return consumers_of(self.nodes)

    @cached_property
    def outer_size_names(self) -> set[Name]:
        """The named sizes that this graph, as a body, takes from the graph around it."""
        return {name for node in self.nodes for name in node.op.size_names} - self.binders.keys()

    def tensor(self, name: str) -> Tensor:
        """The input, output, state or inner tensor called `name`."""
        if name not in self.named_tensors:
            hint = suggest(name, self.named_tensors)
            raise GraphError(f"the graph has no tensor named {name!r}", hint=hint)
        return self.named_tensors[name]

    @cached_property
    def named_tensors(self) -> Mapping[str, Tensor]:
        inner = {t.name: t for node in self.nodes for t in node.outputs if t.name}
        return MappingProxyType({**inner, **self.outputs, **self.variables, **self.inputs})

    def with_state(self, state: Mapping[str, ArrayLike]) -> Graph:
        """A copy whose state tensors take their values from `state`.

        Entries that this graph lacks, such as an optimizer's moments, are ignored.
        """
        values = fitting_state(self, state)

        def load(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
            if not isinstance(node.op, Variable) or node.op.name not in values:
                return None
            value = frozen_copy(values[node.op.name])
            return [dataclasses.replace(node.op, value=value, is_default=False)()]

        return transform(self, load, keep_order=True)

    def with_sizes(self, sizes: Mapping[str, Dim]) -> Graph:
        """A copy in which the named sizes have these values. Every shape is checked again."""
        if not sizes:
            return self
        if not self.is_body:
            self._warn_of_unknown_sizes(sizes)
        return transform(
            self, lambda node, new: rebuild(node, new, node.op.with_sizes(sizes)), keep_order=True
        )

    def _warn_of_unknown_sizes(self, names: Iterable[str]) -> None:
        given = size_names(self.inputs)
        if others := [name for name in names if name not in given]:
            dims = (dim for node in self.nodes for y in node.outputs for dim in y.shape)
            for name in sorted(set(others) - {name.text for name in names_in(dims)}):
                hint = suggest(name, given) or "the sizes of its inputs are all fixed"
                warnings.warn(f"the graph has no size named {name!r}; {hint}", stacklevel=3)

    def to_networkx(self) -> nx.DiGraph[Node]:
        """The nodes, with an edge from each producer to each consumer.

        Vertices have the attributes `op`, `scope` and `role`; edges have `tensors`.
        """
        import networkx as nx  # slow to import, and building a graph does not need it

        result: nx.DiGraph[Node] = nx.DiGraph()
        for node in self.nodes:
            origin = node.origin
            result.add_node(node, op=node.op.kind, scope=origin.scope, role=str(origin.role))
            for operand in dict.fromkeys(node.inputs):
                result.add_edge(operand.node, node)
                result.edges[operand.node, node].setdefault("tensors", []).append(operand)
        return result

    def __str__(self) -> str:
        return format_graph(self)

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self.inputs), ", ".join(self.outputs)
        return f"<Graph ({inputs}) -> ({outputs}), {len(self.nodes)} nodes>"


def fitting_state(graph: Graph, state: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """The entries that are state of the graph, checked and in its element types."""
    if not isinstance(state, Mapping):
        raise FeedError(
            f"state must be a dict of arrays, not a {type(state).__name__}",
            hint="a session has one as session.state",
        )
    state = uncopied(state)
    if graph.variables and state and not any(name in state for name in graph.variables):
        raise FeedError(
            "none of the given arrays belongs to this graph's state",
            hint=suggest(next(iter(state)), graph.variables),
        )
    own = ((name, x.type) for name, x in graph.variables.items() if name in state)
    return {name: conform(f"state {name!r}", state[name], type) for name, type in own}


def require_graph(graph: object, action: str) -> None:
    """Refuse what a new user passes in a graph's place: a tensor, a path or a session."""
    if isinstance(graph, Graph):
        return
    if isinstance(graph, str | PathLike):
        hint = "the graph comes first, and gr.load reads one from a file"
    elif isinstance(getattr(graph, "graph", None), Graph):
        hint = "for its trained weights, write graph.with_state(session.state)"
    else:
        hint = 'name the outputs, as in gr.Graph({"loss": loss})'
    raise GraphError(f"only a graph can be {action}, not a {type(graph).__name__}", hint=hint)


def body_graph(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Graph:
    """A graph for an op to hold. Sizes that its inputs do not bind come from the graph around."""
    graph = Graph.__new__(Graph)
    outputs = {f"result_{index}": tensor for index, tensor in enumerate(results)}
    graph._assemble(outputs, inputs, {}, is_body=True)
    return graph


def _in_order(nodes: tuple[Node, ...], order: Sequence[Node]) -> tuple[Node, ...]:
    """`nodes` in `order`, if that has them all."""
    reached = set(nodes)
    ordered = tuple(node for node in order if node in reached)
    return ordered if len(ordered) == len(nodes) else nodes


def _override_defaults(
    nodes: Sequence[Node], roots: Sequence[Tensor], updates: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    if not (overrides := _overridden_defaults(nodes, updates) | number_streams(nodes)):
        return {}
    return dict(zip(roots, substitute_tensors(roots, overrides), strict=True))


def _overridden_defaults(
    nodes: Sequence[Node], updates: Mapping[Tensor, Tensor]
) -> dict[Tensor, Tensor]:
    """What replaces each default that has the name of other state, and the default's update."""
    states = [(node.op, node.outputs[0]) for node in nodes if isinstance(node.op, Variable)]
    own = {op.name: state for op, state in states if not op.is_default}
    overrides = {state: own[op.name] for op, state in states if op.is_default and op.name in own}
    if not overrides:
        return {}
    riding = {node.inputs[1]: node.outputs[0] for node in nodes if isinstance(node.op, Assign)}
    for default, state in list(overrides.items()):
        if default in riding and (state in riding or state in updates):
            overrides[riding[default]] = riding.get(state, state)
    return overrides


def _validate_outputs(outputs: Mapping[str, Tensor]) -> None:
    if not isinstance(outputs, Mapping):
        raise GraphError(
            f"a graph takes named outputs, not a {type(outputs).__name__}",
            hint='write gr.Graph({"y": y})',
        )
    for name, tensor in outputs.items():
        if not isinstance(name, str) or not name:
            raise GraphError(f"an output's name must be a non-empty string, not {name!r}")
        if not isinstance(tensor, Tensor):
            raise GraphError(f"output {name!r} must be a tensor, not {type(tensor).__name__}")


def _named_leaves(
    listed: Sequence[Tensor], nodes: Sequence[Node], outputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Inputs and state by name: the listed ones first, the rest in the order they were made."""
    reached = [node.outputs[0] for node in nodes if isinstance(node.op, NamedLeaf)]
    leaves: dict[str, Tensor] = {}
    for leaf in [*listed, *sorted(reached, key=lambda tensor: tensor.origin.site)]:
        if not isinstance(leaf.op, NamedLeaf):
            raise GraphError(f"{leaf.describe()} is listed as an input, but is computed")
        first = leaves.setdefault(leaf.op.name, leaf)
        if first is not leaf:
            raise GraphError(
                f"two different tensors are named {leaf.op.name!r}; the other was {first.origin}",
                hint="create it once and use it twice, or give each its own name or scope",
                origin=leaf.origin,
            )
    for name, tensor in outputs.items():
        if leaves.get(name, tensor) is not tensor:
            raise GraphError(f"output {name!r} has the name of an input or a state tensor")
    return leaves


def _select(leaves: Mapping[str, Tensor], kind: type[NamedLeaf]) -> Mapping[str, Tensor]:
    return MappingProxyType({k: leaf for k, leaf in leaves.items() if isinstance(leaf.op, kind)})


def _collect_updates(nodes: Sequence[Node], given: Mapping[Tensor, Tensor]) -> Mapping[str, Tensor]:
    riding = [(n.inputs[1], n.inputs[2]) for n in nodes if isinstance(n.op, Assign)]
    updates: dict[str, Tensor] = {}
    for state, value in [*given.items(), *riding]:
        if not isinstance(state.op, Variable):
            raise GraphError(f"only state can be updated, not {state.describe()}")
        if state.type != value.type:
            raise GraphError(f"cannot update {state.describe()} with {value.type}")
        if updates.setdefault(state.op.name, value) is not value:
            raise GraphError(
                f"state {state.op.name!r} is updated twice in one graph",
                hint="apply a layer with moving averages only once in training mode",
                origin=value.origin,
            )
    return MappingProxyType(updates)
