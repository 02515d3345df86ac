"""Appends gradients to a graph."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from gradir import ops
from gradir.autodiff.reverse import require_connected, require_differentiable, seed_for
from gradir.ir import Graph, GraphError, derived_from
from gradir.ir.naming import select_tensors
from gradir.ops.statistics import widened
from gradir.passes.attention import recognize_attention
from gradir.passes.precision import LossScaleLike, backward, with_precision
from gradir.passes.stabilized import drop_written_forms


def differentiate(
    graph: Graph,
    of: str,
    wrt: str | Iterable[str],
    *,
    cotangent: bool = False,
    suffix: str = "_grad",
    precision: str = "float32",
    loss_scale: LossScaleLike = "auto",
) -> Graph:
    """`graph` with an output `<name><suffix>` for each tensor that `wrt` names. Globs are allowed.

    The sum of the tensor `of` is differentiated. With `cotangent`, an added input `<of><suffix>`
    weights that sum. At any `precision` the gradients are still float32, and unscaled.
    """
    y = graph.tensor(of)
    patterns = [wrt] if isinstance(wrt, str) else list(wrt)
    known = {k: x for k, x in graph.named_tensors.items() if x.type.is_float or k in patterns}
    names = select_tensors(patterns, known, "tensor")
    for name in [*names, *([of] if cotangent else [])]:
        if name + suffix in graph.named_tensors:
            hint = "choose another suffix"
            raise GraphError(f"the graph already has a tensor named {name + suffix!r}", hint=hint)
    weights = [ops.input(of + suffix, y.shape, y.dtype)] if cotangent else []
    require_differentiable([y, *map(graph.tensor, names)])
    require_connected(y, [*map(graph.tensor, names)])
    keep = [of, *names]
    graph = with_precision(recognize_attention(drop_written_forms(graph, keep), keep), precision)
    with derived_from(y.origin):
        y, xs = graph.tensor(of).astype(y.dtype), [*map(graph.tensor, names)]
    found = backward(y, seed_for(y, *weights), xs, loss_scale, is_step=False)
    if cut_off := [name for name, dx in zip(names, found.gradients, strict=True) if dx is None]:
        others = f" and {len(cut_off) - 1} more" if cut_off[1:] else ""
        warnings.warn(
            f"the gradient by {cut_off[0]!r}{others} is always zero: every path to {of!r} "
            "leads through integers, rounding or a stopped gradient",
            stacklevel=2,
        )
    added = {
        name + suffix: ops.zeros_like(widened(x)) if dx is None else widened(dx)
        for name, x, dx in zip(names, xs, found.gradients, strict=True)
    }
    return graph.replace(
        outputs={**graph.outputs, **added, **found.outputs},
        inputs=[*graph.inputs.values(), *weights],
    )
