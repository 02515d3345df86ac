"""The CPU's toolchain: from fused ops to C, to shared libraries, to the bridge's entries."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from gradir.ir import Dim, Node, Op, Target
from gradir.ops.gather import ScatterAdd
from gradir.ops.products import MatMul
from gradir.passes.fusion.nests import Fused, Nest
from gradir.passes.lowering.channels_last import Depthwise, Tiled
from gradir.runtime.bridge import Entry, SizeTable, Stage, bridge_library
from gradir.runtime.codegen.evaluation import Routine
from gradir.runtime.codegen.loops import Buffer
from gradir.runtime.compiler import Compiler, Symbol, ToolchainError
from gradir.runtime.cores import allowed_cores
from gradir.runtime.cpu.depthwise import schedule_depthwise
from gradir.runtime.cpu.overwriting import schedule_overwrite
from gradir.runtime.cpu.pointwise import schedule_pointwise
from gradir.runtime.cpu.products import schedule_product
from gradir.runtime.cpu.renderer import NAME, Source, render
from gradir.runtime.cpu.scatter import schedule_scatter
from gradir.runtime.cpu.vectors import Vectors, ceiling
from gradir.runtime.loading import Settings

_SCHEDULES: Mapping[type[Op], Callable[[Routine, Vectors], None]] = {
    MatMul: schedule_product,
    Tiled: schedule_product,
    Depthwise: schedule_depthwise,
    ScatterAdd: schedule_scatter,
}
_LIBRARY_CHARACTERS = 120_000
"""Starting the compiler costs as much as a few kernels, and libraries build side by side."""
_ALIGNMENT = 64


class Rendered(NamedTuple):
    routine: Routine
    sources: list[Source]
    """Of each of its functions."""


class CpuToolchain:
    def __init__(self, target: Target) -> None:
        self._compiler = Compiler.from_environment()

    def problem(self) -> str | None:
        return _problem(self._compiler)

    def build(self, nodes: Sequence[Node], settings: Settings) -> Mapping[Node, Entry]:
        vectors = vectors_of(self._compiler)
        nests = {nest.signature: nest for node in nodes for nest in _nests(node)}
        rendered = {key: render_nest(nest, vectors) for key, nest in nests.items()}
        texts = dict.fromkeys(source.text for each in rendered.values() for source in each.sources)
        with ThreadPoolExecutor(len(allowed_cores())) as pool:
            loaded = pool.map(lambda batch: self._load(batch, vectors), _batches(texts))
            symbols = {text: symbol for batch in loaded for text, symbol in batch.items()}
        table = SizeTable()
        return {
            node: _entry(node, [rendered[nest.signature] for nest in _nests(node)], symbols, table)
            for node in nodes
        }

    def _load(self, texts: Sequence[str], vectors: Vectors) -> dict[str, Symbol]:
        names = {text: f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}" for text in texts}
        source = "\n".join(text.replace(NAME, name) for text, name in names.items())
        library = self._compiler.load(_prelude(vectors) + source)
        if "multiply(" in source:
            inner = self._compiler.load_for_good(_prelude(vectors) + _resource("multiply.c"))
            pointer = ctypes.c_void_p.in_dll(library.symbols, "multiply")
            pointer.value = inner.function("multiply_blocks").address
        return {text: library.function(name) for text, name in names.items()}


def render_nest(nest: Nest, vectors: Vectors) -> Rendered:
    routine, first = Routine(nest), next(iter(nest.members))
    schedule = _SCHEDULES[type(first.op)] if nest.has_anchor else schedule_pointwise
    (schedule_overwrite if nest.overwrites else schedule)(routine, vectors)
    return Rendered(routine, [render(function, vectors.lanes) for function in routine.functions])


@cache
def vectors_of(compiler: Compiler) -> Vectors:
    """Vectors wider than the processor's own would take almost twice as long."""
    macros = compiler.macros()
    if "__AVX512F__" in macros:
        return Vectors(16, panel=4)
    return (
        Vectors(8, panel=2)
        if "__AVX__" in macros
        else Vectors(4, 4 if "__aarch64__" in macros else 2)
    )


@cache
def _problem(compiler: Compiler) -> str | None:
    try:
        vectors_of(compiler)
        bridge_library()
    except ToolchainError as error:
        return error.cause
    return None


def _nests(node: Node) -> tuple[Nest, ...]:
    assert isinstance(node.op, Fused)
    return node.op.nests


def _entry(
    node: Node, rendered: Sequence[Rendered], symbols: Mapping[str, Symbol], table: SizeTable
) -> Entry:
    """The nests run one after another, and so share the scratch memory."""
    stages, next_result = [], len(node.inputs)
    ends: dict[Dim, None] = {0: None}
    for nest, (routine, sources) in zip(_nests(node), rendered, strict=True):
        places: dict[Buffer, tuple[int, Dim]] = {
            b: (place, 0) for b, place in zip(routine.inputs.values(), nest.operands, strict=True)
        }
        places |= {b: (place, 0) for place, b in enumerate(routine.results.values(), next_result)}
        next_result += len(routine.results)
        end: Dim = 0
        for buffer in routine.scratch:
            places[buffer] = len(node.inputs) + len(node.outputs), end
            end += ceiling(buffer.nbytes, _ALIGNMENT) * _ALIGNMENT
        ends[end] = None
        for function, source in zip(routine.functions, sources, strict=True):
            buffers, sizes = [places[b] for b in source.buffers], [b.nbytes for b in source.locals]
            tasks = function.task.extent
            stages.append(Stage(symbols[source.text], tasks, buffers, sizes, source.sizes))
    fixed = max(end for end in ends if isinstance(end, int))
    scratch_bytes = fixed + sum(end for end in ends if not isinstance(end, int))
    return Entry(node, stages=stages, scratch_bytes=scratch_bytes, table=table)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    for text in texts:
        if sum(map(len, batch)) > _LIBRARY_CHARACTERS:
            yield batch
            batch = []
        batch.append(text)
    if batch:
        yield batch


def _prelude(vectors: Vectors) -> str:
    return f"#define LANES {vectors.lanes}\n#define PANEL {vectors.panel}\n{_resource('prelude.h')}"


def _resource(name: str) -> str:
    return files("gradir.runtime.cpu").joinpath(name).read_text()
