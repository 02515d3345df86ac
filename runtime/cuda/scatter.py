"""The launches of a scatter-add in fixed point. scatter.cuh has the algorithm."""

from __future__ import annotations

import math

from gradir.ir import Node
from gradir.ir.dims import static_shape
from gradir.passes.cuda.ops import FixedPointScatterAdd
from gradir.runtime.codegen.rendering import storage_name
from gradir.runtime.cuda.grids import Grid, NodeCode
from gradir.runtime.cuda.renderer import THREADS

_ELEMENTS_PER_THREAD = 4


def scatter_code(node: Node) -> NodeCode:
    op, (updates, indices), (result,) = node.op, node.inputs, node.outputs
    assert isinstance(op, FixedPointScatterAdd)
    shape, element = static_shape(updates.shape), storage_name(updates.dtype)
    sizes = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :]), op.size
    is_shared = indices.ndim == 1
    places = op.size if is_shared else int(result.size)
    scatter = f"Scatter<{', '.join(map(str, sizes))}, {str(is_shared).lower()}>"
    parameters = f"const {element} *updates, const long long *indices, {element} *result"

    def each(count: int, statement: str) -> Grid:
        step = THREADS * _ELEMENTS_PER_THREAD
        definition = f"""({parameters}, {scatter} *__restrict__ scatter) {{
  for (int turn = 0; turn < {_ELEMENTS_PER_THREAD}; turn++) {{
    long long i = blockIdx.x * {step}ll + turn * {THREADS} + threadIdx.x;
    if (i < {count}) {statement};
  }}
}}"""
        return Grid(definition, -(-count // step), THREADS, [(place, 0) for place in range(4)])

    count = int(updates.size)
    grids = [
        each(max(count, places), "scatter->clear(i)"),
        each(int(indices.size), "scatter->claim(i, indices)"),
        each(count, "scatter->measure(i, indices, widen(updates[i]))"),
        each(count, "scatter->add(i, indices, widen(updates[i]))"),
        each(int(result.size), f"result[i] = narrow<{element}>(scatter->result(i))"),
    ]
    return NodeCode(grids, scratch_bytes=12 * count + 4 * places)
