"""Compares generated kernels with portable ones, and runs them where a stray access shows."""

import ctypes
import dataclasses
import os

import numpy as np
import pytest

import gradir as gr
from gradir.ir import transform
from gradir.ir.binding import size_names
from gradir.ir.dims import evaluate_dim
from gradir.ir.leaves import NamedLeaf
from gradir.runtime.bridge import Entry
from gradir.runtime.cpu import toolchain
from gradir.runtime.cpu.vectors import Vectors
from gradir.runtime.executable import Executable
from gradir.runtime.varying import sizes_of


def side_by_side(graphs):
    """One graph for several, with names behind their labels, so that the compiler starts once."""
    outputs, inputs = {}, []
    for label, graph in graphs.items():

        def rename(node, operands, label=label):
            if isinstance(node.op, NamedLeaf):
                return [dataclasses.replace(node.op, name=f"{label}/{node.op.name}")()]
            return None

        renamed = transform(graph, rename)
        inputs += renamed.inputs.values()
        outputs |= {f"{label}/{name}": y for name, y in renamed.outputs.items()}
    return gr.Graph(outputs, inputs=inputs)


def compiled(graph, kernels="generated", **options):
    return gr.compile(graph, device="cpu", kernels=kernels, **options)


def dynamic(graph, kernels="generated", **options):
    """A session that behaves as if all its named sizes had varied already, each on its own."""
    session, names = compiled(graph, kernels, **options), size_names(graph.inputs)
    samples = (sizes_of({k: 3 + n + i for i, k in enumerate(names)}) for n in range(3))
    session._size_logs["run"].samples = tuple(samples) if names else ()
    return session


def normal_feeds(graph, seed=0):
    rng = np.random.default_rng(seed)
    return {k: rng.normal(size=x.shape).astype(x.dtype) for k, x in graph.inputs.items()}


def with_special_values(array, rng):
    """A NaN, an infinity of each sign and a zero, if it is a float array with room for them."""
    changed = array.copy()
    if array.dtype.kind == "f" and array.size >= 8:
        changed.flat[rng.choice(array.size, 4, replace=False)] = np.nan, np.inf, -np.inf, 0
    return changed


@pytest.fixture(params=[None, Vectors(4, 2), Vectors(16, 4)], ids=["native", "4", "16"])
def any_vectors(request, monkeypatch):
    """The compiler can emulate another processor's vectors."""
    if request.param:
        monkeypatch.setattr(toolchain, "vectors_of", lambda compiler: request.param)


@pytest.fixture(autouse=True)
def exact_arrays(monkeypatch):
    """For `make test-sanitized`: onnxruntime's arenas would hide an overrun."""
    if "GRADIR_EXACT_ARRAYS" in os.environ:
        monkeypatch.setattr(toolchain, "_entry", _entry_on_copies)
        with_sizes = Executable.with_sizes

        def record(self, feeds, sizes):
            _sizes.update(sizes)
            return with_sizes(self, feeds, sizes)

        monkeypatch.setattr(Executable, "with_sizes", record)


_sizes = {}
"""Those of the run of a dynamic plan that is under way."""


def _entry_on_copies(node, rendered, functions, table):
    """Every array is allocated alone, and what a kernel has not written yet is NaN."""

    def value(dim):
        return int(evaluate_dim(dim, _sizes))

    def allocate(buffer):
        return np.full(value(buffer.nbytes), 0xFF, np.uint8)

    def pointers(arrays):
        return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))

    def launch(addresses, stream):
        results = iter(addresses[len(node.inputs) :])
        for nest, (routine, sources) in zip(node.op.nests, rendered, strict=True):
            buffers = [*routine.inputs.values(), *routine.results.values(), *routine.scratch]
            arrays = {buffer: allocate(buffer) for buffer in buffers}
            for buffer, place in zip(routine.inputs.values(), nest.operands, strict=True):
                ctypes.memmove(arrays[buffer].ctypes.data, addresses[place], arrays[buffer].size)
            for function, source in zip(routine.functions, sources, strict=True):
                run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(functions[source.text].address)
                sizes = np.array([value(dim) for dim in source.sizes], np.int64)
                given = pointers([arrays[buffer] for buffer in source.buffers])
                for task in reversed(range(value(function.task.extent))):
                    own = list(map(allocate, source.locals))
                    run(given, pointers(own), sizes.ctypes.data, task)
            for buffer in routine.results.values():
                ctypes.memmove(next(results), arrays[buffer].ctypes.data, arrays[buffer].size)
            overwritten = zip(nest.members, routine.inputs.values(), nest.operands, strict=False)
            for _, buffer, place in overwritten if nest.overwrites else ():
                ctypes.memmove(addresses[place], arrays[buffer].ctypes.data, arrays[buffer].size)

    return Entry(node, launch=launch, table=table)
