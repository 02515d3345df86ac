"""The launches of a fused op. Its nests share them, each on a range of blocks."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from gradir.ir import Node
from gradir.passes.fusion.nests import Fused, Nest
from gradir.runtime.codegen.evaluation import Routine
from gradir.runtime.codegen.loops import Buffer
from gradir.runtime.codegen.rendering import storage_name
from gradir.runtime.cuda.blocks import ceiling
from gradir.runtime.cuda.grids import Grid, NodeCode, name_of
from gradir.runtime.cuda.renderer import ALIGNMENT, THREADS, Source, render
from gradir.runtime.cuda.schedules import schedule

_LARGEST_SMALL_OFFSET = 2**30
"""It leaves room in 32 bits for the positions past the end."""


class Rendered(NamedTuple):
    routine: Routine
    sources: list[Source]
    """Of each of its functions."""


class _Part(NamedTuple):
    """One nest's share of a launch."""

    source: Source
    blocks: int
    places: Mapping[Buffer, tuple[int, int]]


def fused_code(node: Node, known: dict[Hashable, Rendered]) -> NodeCode:
    """`known` holds the nests that have been rendered already, by their signatures."""
    assert isinstance(node.op, Fused)
    launches: list[list[_Part]] = [[] for _ in range(node.op.launches)]
    next_result, scratch, scratch_bytes = len(node.inputs), len(node.inputs + node.outputs), 0
    for nest in node.op.nests:
        if nest.signature not in known:
            known[nest.signature] = _render(nest)
        routine, sources = known[nest.signature]
        numbers = [*nest.operands, *range(next_result, next_result + len(routine.results))]
        arrays = [*routine.inputs.values(), *routine.results.values()]
        places = {buffer: (number, 0) for buffer, number in zip(arrays, numbers, strict=True)}
        next_result += len(routine.results)
        for buffer in routine.scratch:
            places[buffer] = scratch, scratch_bytes
            scratch_bytes += ceiling(int(buffer.nbytes), ALIGNMENT) * ALIGNMENT
        for parts, function, source in zip(launches, routine.functions, sources, strict=False):
            parts.append(_Part(source, int(function.task.extent), places))
    return NodeCode([_grid(parts) for parts in launches if parts], scratch_bytes)


def _render(nest: Nest) -> Rendered:
    routine = Routine(nest)
    lanes = schedule(routine)
    is_large = max(int(node.outputs[0].size) for node in nest.body.nodes) > _LARGEST_SMALL_OFFSET
    return Rendered(routine, [render(function, lanes, is_large) for function in routine.functions])


def _grid(parts: Sequence[_Part]) -> Grid:
    """No result shares memory with an operand, so the compiler may start all loads early."""
    names: dict[tuple[int, int], str] = {}
    functions: dict[str, str] = {}
    parameters, calls, start = [], [], 0
    for source, blocks, places in parts:
        for buffer in source.buffers:
            if places[buffer] not in names:
                name = names[places[buffer]] = f"p{len(names)}"
                kind = "const " * (buffer not in source.written) + storage_name(buffer.dtype)
                parameters.append(f"{kind} *__restrict__ {name}")
        function = functions.setdefault(source.definition, name_of("nest", source.definition))
        arguments = [
            *(names[places[b]] for b in source.buffers),
            f"blockIdx.x - {start}",
            "shared.at",
        ]
        start += blocks
        calls.append(f"  if (blockIdx.x < {start}) return {function}({', '.join(arguments)});")
    shared_bytes = max(ALIGNMENT, *(part.source.shared_bytes for part in parts))
    shared = f"  __shared__ Vector<char, {shared_bytes}, {ALIGNMENT}> shared;"
    definition = "\n".join([f"({', '.join(parameters)}) {{", shared, *calls, "}"])
    helpers = [f"__device__ __forceinline__ void {name}{text}" for text, name in functions.items()]
    return Grid(definition, start, THREADS, list(names), helpers)
