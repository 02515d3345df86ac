"""Updates a large state in place, in one kernel that runs after all that can fail."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_

import networkx as nx

from gradir import ops
from gradir.ir import (
    BOOL,
    Assign,
    Check,
    Constant,
    Graph,
    Node,
    Origin,
    Role,
    Tensor,
    TensorType,
    Trait,
    derived_from,
    upstream,
)
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholder, placeholders
from gradir.ir.origin import new_site
from gradir.ir.rewrite import bypass, substitute_tensors
from gradir.ops.kernel import Materialize
from gradir.passes.fusion.inlining import byte_size
from gradir.passes.fusion.nests import Commit, Domain, Level, Nest
from gradir.passes.lowering.support import is_fusible
from gradir.passes.memory.modes import format_size
from gradir.passes.report import note

LEAST_SAVING = 16 << 20
"""Bytes. A smaller state is written to spare buffers, by the kernels that make its gradients."""
_COMMITTED = Check("the state was not updated")


def commit_in_place(graph: Graph) -> Graph:
    """The gradients then wait for the end of the step, but no second set of the state exists.

    The result's updates give each state tensor back as it is, since the `Commit` has changed it.
    """
    if sum(byte_size(x) for x in graph.updates.values()) < LEAST_SAVING:
        return graph
    step = bypass(graph, Assign)
    state = {step.variables[name]: y for name, y in step.updates.items()}
    groups = _groups({x: y for x, y in state.items() if y is not x and x.size})
    waiting = {x for group in groups for x in _sources(group) if x.inputs}
    saving = sum(map(byte_size, state)) - sum(map(byte_size, waiting))
    if not groups or saving < LEAST_SAVING:
        return graph
    note(f"the state is updated in place, which saves {format_size(saving)}")
    with derived_from(Origin("optimizer", "", new_site(), Role.UPDATE)):
        return _with_commit(step, groups)


def _with_commit(step: Graph, groups: Sequence[Mapping[Tensor, Tensor]]) -> Graph:
    copies = {x: Materialize()(x) for x in _aliases(step)}
    outputs = {name: copies.get(y, y) for name, y in step.outputs.items()}
    checks = [(check, copies.get(condition, condition)) for check, condition in step.checks]
    fatal = [condition for check, condition in checks if check.fatal]
    succeeded = reduce(and_, fatal) if fatal else ops.constant(True)
    # With every other result as an operand, the commit cannot run before any node.
    awaited = [succeeded, *outputs.values(), *(condition for _, condition in checks)]
    places = {x: place for place, x in enumerate(dict.fromkeys(awaited))}
    nests = []
    for group in groups:
        sources = list(dict.fromkeys([*group, *_sources(group)]))
        operands = [x if x in group else copies.get(x, x) for x in sources]
        numbers = [places.setdefault(x, len(places)) for x in [*operands, succeeded]]
        nests.append(_nest(group, sources, tuple(numbers)))
    flag = placeholder(succeeded.type)
    body = body_graph([flag], [Materialize()(flag)])
    nests.append(Nest(body, (0,), Domain(1, 1, 1), (Level.ELEMENT,), (0,), has_anchor=False))
    return step.replace(
        outputs=outputs,
        updates={step.variables[name]: step.variables[name] for name in step.updates},
        checks=[*checks, (_COMMITTED, Commit(tuple(nests))(*places))],
    )


def _groups(updates: Mapping[Tensor, Tensor]) -> list[dict[Tensor, Tensor]]:
    """The updates that read each other's state, such as those of a weight and its moments."""
    reads: nx.Graph[Tensor] = nx.Graph()
    reads.add_nodes_from(updates)
    for state, value in updates.items():
        read = (x for x in _sources({state: value}) if x in updates and x.size != 1)
        reads.add_edges_from((state, x) for x in read)
    order = {state: number for number, state in enumerate(updates)}
    parts = (sorted(part, key=order.__getitem__) for part in nx.connected_components(reads))
    return [{state: updates[state] for state in part} for part in parts]


def _sources(updates: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """What the commit reads for these updates: state, gradients and scalars."""
    nodes = upstream(updates.values(), operands=lambda n: n.inputs if _is_deferred(n) else ())
    read = [*updates.values(), *(x for n in nodes if _is_deferred(n) for x in n.inputs)]
    return [x for x in dict.fromkeys(read) if not _is_deferred(x.node) and not _is_literal(x)]


def _is_deferred(node: Node) -> bool:
    """Whether the commit computes it: the optimizer's arithmetic on whole tensors."""
    y = node.outputs[0]
    is_arithmetic = Trait.ELEMENTWISE in y.op.traits and is_fusible(node)
    is_whole = y.size != 1 and all(x.shape == y.shape or x.size == 1 for x in y.inputs)
    return is_arithmetic and is_whole and y.origin.role is Role.UPDATE


def _is_literal(x: Tensor) -> bool:
    return isinstance(x.op, Constant) and x.size == 1


def _nest(
    updates: Mapping[Tensor, Tensor], sources: Sequence[Tensor], operands: tuple[int, ...]
) -> Nest:
    """`sources` begins with the state, and the last operand says whether the step succeeded."""
    *inputs, succeeded = placeholders([*(x.type for x in sources), TensorType(BOOL, ())])
    values = substitute_tensors(list(updates.values()), dict(zip(sources, inputs, strict=True)))
    members = [ops.where(succeeded, new, old) for new, old in zip(values, inputs, strict=False)]
    return Nest(
        body_graph([*inputs, succeeded], members),
        operands,
        Domain(1, 1, members[0].size),
        (Level.ELEMENT,) * len(members),
        stored=(),
        has_anchor=False,
        overwrites=True,
    )


def _aliases(step: Graph) -> set[Tensor]:
    """The changing state, and what onnxruntime might keep in the same memory."""
    found = {step.variables[name] for name in step.updates}
    for node in step.nodes:
        op = node.op
        is_fresh = Trait.VIEW not in op.traits and (
            is_fusible(node) or Trait.CONTRACTS in op.traits
        )
        if not is_fresh and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
