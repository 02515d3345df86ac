"""The gradients of control flow, which are control flow over their bodies' gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradir import ops
from gradir.autodiff.reverse import pull_back_or_zeros
from gradir.autodiff.sweep import depending_on
from gradir.ir import INT64, Graph, Tensor, TensorType, register_gradient, upstream
from gradir.ir.errors import GradientError
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholder, placeholders
from gradir.ir.rewrite import substitute_tensors
from gradir.ir.traversal import nested_nodes
from gradir.ops.branching import Cond
from gradir.ops.looping import Scan
from gradir.ops.sizing import BindSize, bind_size, unused_size
from gradir.ops.while_loops import While

Gradients = Sequence[Tensor | None]


@register_gradient(Cond)
def _cond_gradient(
    op: Cond, g: Any, y: Any, condition: Tensor, *captures: Tensor, wanted: Sequence[bool]
) -> Gradients:
    gs = per_output(g)
    seeded = {index for index, gradient in enumerate(gs) if gradient is not None}
    flows = [_flows(body) for body in op.bodies]
    needed = [
        i for i in range(len(captures)) if wanted[i + 1] and any(f[i] & seeded for f in flows)
    ]
    found = ops.cond(
        condition,
        lambda: _pull_back_body(op.if_true, captures, gs, needed),
        lambda: _pull_back_body(op.if_false, captures, gs, needed),
    )
    return [None, *map(found.get, range(len(captures)))]


@register_gradient(Scan)
def _scan_gradient(
    op: Scan, g: Any, y: Any, *operands: Tensor, wanted: Sequence[bool]
) -> Gradients:
    """Steps run in the other direction. Each recomputes its forward step from the stored carry."""
    gs = per_output(g)
    needed = _needed_operands(op, gs, wanted)
    carried, scanned, captured = (
        [i for i in part if i in needed] for part in op.split(range(len(operands)))
    )
    _, sequences, captures = op.split(operands)

    def step(carry: Any, elements: Any) -> tuple[Any, Any]:
        (following, sums), (inputs, of_outputs) = carry, elements
        seeds = [*map(following.get, range(op.carried)), *of_outputs]
        found = _pull_back_body(op.body, [*inputs, *captures], seeds, needed)
        sums = {index: total + found[index] for index, total in sums.items()}
        return ({i: found[i] for i in carried}, sums), {i: found[i] for i in scanned}

    last = {i: ops.zeros_like(operands[i]) if gs[i] is None else gs[i] for i in carried}
    (by_carry, by_captures), by_sequences = ops.scan(
        step,
        (last, {index: ops.zeros_like(operands[index]) for index in captured}),
        ([*_carry_history(op, operands), *sequences], gs[op.carried :]),
        length=op.length,
        reverse=not op.reverse,
    )
    return list(map((by_carry | by_sequences | by_captures).get, range(len(operands))))


@register_gradient(While)
def _while_gradient(
    op: While,
    g: Any,
    y: Any,
    limit: Tensor,
    going: Tensor,
    *operands: Tensor,
    wanted: Sequence[bool],
) -> Gradients:
    """That of a scan of just the steps that ran. The condition has no part in it."""
    gs, steps, cut = per_output(g), per_output(y)[0], op.carried
    scan = op.as_scan(unused_size(op.body))
    numbering = TensorType(INT64, (scan.length,))
    positions, *inputs = placeholders([numbering, *(x.type for x in operands)])
    body = body_graph([positions, *inputs], scan.apply(*inputs[:cut], positions, *inputs[cut:]))
    of_scan = _needed_operands(scan, gs, [*wanted[2 : cut + 2], False, *wanted[cut + 2 :]])
    needed = [index - (index > cut) for index in of_scan]
    found = _pull_back_sized(body, steps, operands, gs, needed)
    for index, gradient in enumerate(gs[:cut]):
        if gradient is not None and index in found:
            found[index] = ops.where(steps > 0, found[index], gradient)
    return [None, None, *map(found.get, range(len(operands)))]


@register_gradient(BindSize)
def _bind_size_gradient(
    op: BindSize, g: Any, y: Any, n: Tensor, *captures: Tensor, wanted: Sequence[bool]
) -> Gradients:
    gs = per_output(g)
    seeded = {index for index, gradient in enumerate(gs) if gradient is not None}
    flows = _flows(op.body)
    needed = [i for i in range(len(captures)) if wanted[i + 1] and flows[i + 1] & seeded]
    return [
        None,
        *map(_pull_back_sized(op.body, n, captures, gs, needed).get, range(len(captures))),
    ]


def per_output(value: Any) -> tuple[Any, ...]:
    """A rule's `g` or `y` as a tuple, for an op whose number of outputs varies."""
    return value if isinstance(value, tuple) else (value,)


def _carry_history(op: Scan, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The carry that each step starts with."""
    if not op.carried:
        return []
    inputs, results = list(op.body.inputs.values()), list(op.body.outputs.values())
    _require_repeatable(results[: op.carried])
    body = body_graph(inputs, [*results[: op.carried], *inputs[: op.carried]])
    return replace(op, body=body).apply(*operands)[op.carried :]


def _needed_operands(op: Scan, gs: Gradients, wanted: Sequence[bool]) -> list[int]:
    """Those on a path from a wanted operand to an output with a gradient, over any steps."""
    flows, carry = _flows(op.body), set(range(op.carried))
    active = {index for index, is_wanted in enumerate(wanted) if is_wanted}
    seeded = {index for index, gradient in enumerate(gs) if gradient is not None}
    for _ in carry:
        active |= {result for index in active for result in flows[index] & carry}
        seeded |= {index for index in carry if flows[index] & seeded}
    return sorted(i for i in active if (i in seeded & carry) or flows[i] & seeded)


def _flows(body: Graph) -> list[set[int]]:
    """For each input, the results whose gradients can flow back to it."""
    reached = (
        depending_on([x] if x.type.is_float else [], body.nodes) for x in body.inputs.values()
    )
    return [{i for i, y in enumerate(body.outputs.values()) if y in found} for found in reached]


def _pull_back_body(
    body: Graph, operands: Sequence[Tensor], gs: Gradients, needed: Sequence[int]
) -> dict[int, Tensor]:
    """The gradients by the needed inputs of `body`, computed from `operands` and `gs`."""
    inputs = list(body.inputs.values())
    actual = dict(zip(inputs, operands, strict=True))
    seeds = []
    for result, g in zip(body.outputs.values(), gs, strict=True):
        if g is not None:
            seeds.append((result, stand_in := placeholder(g.type)))
            actual[stand_in] = g
    found = pull_back_or_zeros(seeds, [inputs[index] for index in needed])
    _require_repeatable(found)
    return dict(zip(needed, substitute_tensors(found, actual), strict=True))


def _require_repeatable(tensors: Sequence[Tensor]) -> None:
    """A gradient computes these tensors of a body again, and must find the same values."""
    for node in nested_nodes(upstream(tensors)):
        if node.op.is_random:
            raise GradientError(
                f"cannot differentiate a branch or a loop that holds an opaque {node.op.kind}: "
                "the gradient would draw other numbers",
                hint="draw them outside of it, or with gr.random",
                origin=node.origin,
            )


def _pull_back_sized(
    body: Graph, n: Tensor, captures: Sequence[Tensor], gs: Gradients, needed: Sequence[int]
) -> dict[int, Tensor]:
    """The gradients by the needed captures of a body that `BindSize` runs at the size `n`."""
    if not needed:
        return {}
    positions, *inputs = placeholders(x.type for x in body.inputs.values())
    actual = dict(zip(inputs, captures, strict=True))
    seeds: list[Tensor | None] = [None] * len(gs)
    for index, (result, g) in enumerate(zip(body.outputs.values(), gs, strict=True)):
        if g is not None:
            actual[stand_in := placeholder(g.type, f"gradient_{index}")] = g
            seeds[index] = stand_in.reshape(result.shape)  # a stack's length has an outer name
    found = _pull_back_body(body, [positions, *inputs], seeds, [index + 1 for index in needed])
    return dict(zip(needed, bind_size(n, positions, actual, list(found.values())), strict=True))
