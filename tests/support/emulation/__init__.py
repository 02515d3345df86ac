"""Runs plans for CUDA without a GPU: generated kernels compiled for the CPU, the rest in NumPy.

This tests indexing, barriers, alignment and arithmetic. It shows nothing about cuDNN itself, or
about races between blocks.
"""

import ctypes
import mmap
import subprocess
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gradir.ir import Op, rebuild, transform
from gradir.ir.evaluate import evaluate_node, evaluate_tensors
from gradir.ir.traversal import nested_nodes
from gradir.ir.types import is_float
from gradir.passes.fusion.nests import Fused
from gradir.runtime.cuda import nvrtc
from gradir.runtime.cuda.grids import HEADERS, header, source_file
from gradir.runtime.cuda.toolchain import generate

HERE = Path(__file__).parent
_LIBC = ctypes.CDLL(None)


def emulate(plans, tolerance=None):
    """For each plan, a function from feeds to its outputs, next state and checks.

    All their kernels go into one file, which NVRTC must compile too. With a `tolerance`, each
    kernel's results are also compared with NumPy's on the same operands.
    """
    code = generate(node for plan in plans for node in nested_nodes(plan.graph.nodes))
    source = source_file(grid for each in code.values() for grid in each.grids)
    assert nvrtc.compile_source(source, 90, b"--Ofast-compile=max").startswith(b"\x7fELF")
    module = Module(source)

    def replace(node, operands):
        if node in code:
            op = _Emulated(node, code[node], module, tolerance)
            return op.apply(*operands)
        return rebuild(node, operands, node.op.map_bodies(lambda body: transform(body, replace)))

    return [_runner(transform(plan.graph, replace)) for plan in plans]


def _runner(graph):
    def run(feeds):
        results = graph.outputs | {f"{name}.next": y for name, y in graph.updates.items()}
        known = {x: np.asarray(feeds[name]) for name, x in graph.inputs.items()}
        values = evaluate_tensors([*results.values(), *(y for _, y in graph.checks)], known)
        for (check, _), holds in zip(graph.checks, values[len(results) :], strict=True):
            if check.fatal and not holds:
                raise ValueError(check.message)
        return dict(zip(results, values, strict=False))

    return run


class _Emulated(Op):
    def __init__(self, node, code, module, tolerance):
        self.node, self.code, self.module, self.tolerance = node, code, module, tolerance

    def infer(self, *operands):
        return tuple(y.type for y in self.node.outputs)

    def evaluate(self, *operands):
        arrays = [_guarded(x.shape, x.dtype) for x in self.node.inputs + self.node.outputs]
        for array, operand in zip(arrays, operands, strict=False):
            array[...] = operand
        scratch = _guarded((self.code.scratch_bytes,), np.dtype(np.uint8))
        for grid in self.code.grids:
            addresses = grid.arguments([array.ctypes.data for array in (*arrays, scratch)])
            self.module.launch(grid.name, grid.blocks, grid.threads, addresses)
        given, results = arrays[: len(operands)], arrays[len(operands) :]
        if self.tolerance and isinstance(self.node.op, Fused):
            self._compare(given, results)
        return tuple(array.copy() for array in results)

    def _compare(self, operands, results):
        pairs = zip(results, evaluate_node(self.node, operands), strict=True)
        for nest in self.node.op.nests:
            # What is left of a sum that cancels is as inexact as its terms were in float32.
            floor = 1e-6 * max((_magnitude(operands[place]) for place in nest.operands), default=0)
            for found, expected in islice(pairs, len(nest.results)):
                limit = self.tolerance * _magnitude(expected) + floor
                np.testing.assert_allclose(np.float64(found), np.float64(expected), 0, limit)


def _magnitude(array):
    values = np.abs(np.float64(array))
    return np.max(values, where=np.isfinite(values), initial=0) if is_float(array.dtype) else 0


def _guarded(shape, dtype):
    """An array of NaN bits, aligned to 16 bytes, that ends just before an unreadable page."""
    count = int(np.prod(shape))
    size = -(-count * dtype.itemsize // 16) * 16
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    memory[:pages] = 0xFF
    assert not _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + pages), mmap.PAGESIZE, 0)
    return memory[pages - size :][: count * dtype.itemsize].view(dtype).reshape(shape)


class Module:
    """Kernels that are compiled for the CPU."""

    def __init__(self, source):
        _threads()
        self._library = _compile(f'#include "cuda.h"\n{source}', "-O0")

    def launch(self, name, blocks, threads, addresses):
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        fault = _threads().launch(self._library[name], pointers, len(addresses), blocks, threads)
        assert not fault, fault


@cache
def _threads():
    library = _compile('#include "threads.cpp"', "-O2", ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    return library


def _compile(source, optimization, mode=ctypes.RTLD_LOCAL):
    with TemporaryDirectory() as folder:
        for name in HEADERS:
            if not (HERE / name).exists():
                Path(folder, name).write_text(header(name))
        Path(folder, "code.cpp").write_text(source)
        flags = [
            "-std=c++17",
            "-fPIC",
            "-w",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-fwrapv",
        ]
        compile = ["c++", optimization, *flags, f"-I{HERE}", "-c", "code.cpp"]
        subprocess.run(compile, cwd=folder, check=True)
        subprocess.run(["c++", "-shared", "code.o", "-o", "code.so"], cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "code.so")), mode)
