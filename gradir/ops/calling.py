"""Calls a graph: builds its nodes again on other tensors, with the same weights."""

from __future__ import annotations

import dataclasses
import hashlib
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from gradir.ir import (
    Assign,
    Check,
    Dim,
    DTypeError,
    Graph,
    GraphError,
    Input,
    Node,
    Op,
    ShapeError,
    Symbolic,
    Tensor,
    TensorLike,
    derived_from,
    upstream,
)
from gradir.ir.caches import cache_inputs, without_caches
from gradir.ir.dims import data_dependent_dim, substitute
from gradir.ir.errors import FallbackWarning, FeedError, suggest
from gradir.ir.leaves import NamedLeaf
from gradir.ir.origin import new_site, scoped_name
from gradir.ir.traversal import nested_nodes
from gradir.ops.creation import as_tensor, constant
from gradir.ops.looping import loop_positions
from gradir.ops.random import COUNTER, SEED, Scramble

_calls_by_leaf: WeakKeyDictionary[Op, Counter[str]] = WeakKeyDictionary()
_calls_without_leaf: Counter[str] = Counter()
_called_graphs: WeakSet[Graph] = WeakSet()


def call(graph: Graph, arguments: Mapping[str, TensorLike]) -> dict[str, Tensor]:
    """The outputs of `graph`, computed from `arguments` in place of its inputs."""
    if not graph.updates.keys().isdisjoint(graph.parameters):
        raise GraphError("a training step cannot be called", hint="call the model that it trains")
    _warn_of_repeated_noise(graph)
    if isinstance(arguments, Mapping) and arguments.keys().isdisjoint(cache_inputs(graph.inputs)):
        graph = without_caches(graph)
    actual = _match_inputs(graph, arguments)
    number = _call_number(list(actual.values()))
    sizes = _argument_sizes(actual) | _fresh_sizes(graph, number)
    if SEED in graph.variables:
        actual[graph.variables[SEED]] = _own_seed(graph.variables[SEED], number)
    new = _copy_nodes(graph.nodes, actual, sizes)
    return {name: _with_effects(new[y], graph, new) for name, y in graph.outputs.items()}


def _match_inputs(graph: Graph, arguments: Mapping[str, TensorLike]) -> dict[Tensor, Tensor]:
    if not isinstance(arguments, Mapping):
        raise FeedError(
            f"a graph is called with a dict from input names to tensors, "
            f"not with a {type(arguments).__name__}",
            hint=f"the inputs are {', '.join(map(repr, graph.inputs))}",
        )
    for name in arguments:
        if name not in graph.inputs:
            hint = suggest(name, graph.inputs)
            raise FeedError(f"the graph has no input named {name!r}", hint=hint)
    actual = {}
    for name, formal in graph.inputs.items():
        if name not in arguments:
            raise FeedError(f"input {name!r} ({formal.type}) was not given")
        x = actual[formal] = as_tensor(arguments[name], formal.dtype)
        mismatch = f"input {name!r} must be {formal.type}, not {x.type}"
        if x.dtype != formal.dtype:
            raise DTypeError(mismatch, hint="convert it with .astype()")
        if x.ndim != formal.ndim:
            raise ShapeError(f"{mismatch}: rank {x.ndim} instead of {formal.ndim}")
    return actual


def _argument_sizes(actual: Mapping[Tensor, Tensor]) -> dict[str, Dim]:
    """The caller's size for each named size of the inputs."""
    sizes: dict[str, Dim] = {}
    for formal, x in actual.items():
        for dim, size in zip(formal.shape, x.shape, strict=True):
            if isinstance(dim, Symbolic) and dim.name:
                sizes.setdefault(dim.name.text, size)
    for formal, x in actual.items():
        for axis, (dim, size) in enumerate(zip(formal.shape, x.shape, strict=True)):
            if (wanted := substitute(dim, sizes)) != size:
                is_batch = axis == 0 and isinstance(dim, int)
                shared = "" if isinstance(dim, int) else f", since the inputs share {dim}"
                raise ShapeError(
                    f"input {formal.name!r} must be {formal.type}, not {x.type}: "
                    f"axis {axis} needs the size {wanted}{shared}",
                    hint="gr.load(path, dynamic_batch=True) frees a file's batch size" * is_batch,
                )
    return sizes


def _fresh_sizes(graph: Graph, number: int) -> dict[str, Dim]:
    """A size that depends on the data may differ from one call to the next."""
    computed = (node for node in graph.nodes if not isinstance(node.op, Input))
    names = (name.text for node in computed for name in node.bound_sizes())
    return {text: data_dependent_dim(f"{text}_{number % (1 << 32):08x}") for text in names}


def _call_number(arguments: Sequence[Tensor]) -> int:
    """A number that no other call in a graph has, and that a rebuilt model gets again.

    Calls are counted by the first input that they depend on, which is new in each build.
    """
    leaves = [node.op for node in upstream(arguments) if isinstance(node.op, NamedLeaf)]
    leaves = [op for op in leaves if op.name not in (SEED, COUNTER)]
    leaf = min(leaves, key=lambda op: not isinstance(op, Input), default=None)
    calls = _calls_without_leaf if leaf is None else _calls_by_leaf.setdefault(leaf, Counter())
    place = scoped_name("")
    calls[place] += 1
    text = f"{leaf and leaf.name}|{place}|{calls[place]}"
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _own_seed(seed: Tensor, number: int) -> Tensor:
    """Each call draws its own dropout masks, and so does each step of a loop around it."""
    mixed = Scramble()(seed.astype("uint64") + constant(np.uint64(number)))
    for position in loop_positions():
        mixed = Scramble()(mixed + position.astype("uint64"))
    return mixed.astype(seed.dtype)


def _warn_of_repeated_noise(graph: Graph) -> None:
    """An op that the runtime draws for has no seed to change, and passes may compute it once."""
    drawing = next((node.op for node in nested_nodes(graph.nodes) if node.op.is_random), None)
    if drawing and (loop_positions() or graph in _called_graphs):
        warnings.warn(
            f"the opaque {drawing.kind} of this graph does not draw from {SEED}, so calls of "
            "the graph, steps of a loop and examples of vmap may all get the same numbers",
            FallbackWarning,
            stacklevel=4,
        )
    _called_graphs.add(graph)


def _copy_nodes(
    nodes: Sequence[Node], actual: Mapping[Tensor, Tensor], sizes: Mapping[str, Dim]
) -> dict[Tensor, Tensor]:
    """Each tensor's counterpart in the call. What depends on no argument is shared."""
    new = dict(actual)
    sites = {site: new_site() for site in sorted({node.origin.site for node in nodes})}
    for node in nodes:
        if node.outputs[0] in actual:
            continue
        op, operands = node.op.with_sizes(sizes), tuple(new[x] for x in node.inputs)
        if op is node.op and operands == node.inputs:
            new.update(zip(node.outputs, node.outputs, strict=True))
            continue
        scope, site = scoped_name(node.origin.scope), sites[node.origin.site]
        with derived_from(dataclasses.replace(node.origin, scope=scope, site=site)):
            results = (Assign(chains=True) if isinstance(op, Assign) else op).apply(*operands)
        for old, result in zip(node.outputs, results, strict=True):
            new[old] = result.named(scoped_name(old.name)) if old.name else result
    return new


def _with_effects(y: Tensor, graph: Graph, new: Mapping[Tensor, Tensor]) -> Tensor:
    """`y`, carrying the updates and checks that the graph lists apart from its dataflow."""
    effects = [node for node in graph.nodes if isinstance(node.op, Assign | Check)]
    riding = {node.inputs[1] for node in effects}
    for name, value in graph.updates.items():
        if (state := graph.variables[name]) not in riding:
            y = Assign(chains=True)(y, state, new[value])
    for check, condition in graph.checks:
        if condition not in riding:
            y = check(y, new[condition])
    return y
