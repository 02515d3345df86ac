"""The Python side of the bridge, the custom op through which onnxruntime runs gradir's kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_int64, c_void_p
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import INT64, Array, Dim, Node, Symbolic
from gradir.ir.dims import evaluate_dim, names_in
from gradir.runtime.compiler import Compiler, Symbol

Launch: TypeAlias = Callable[[Sequence[int], int], None]
"""Takes the addresses of a node's operands, results and scratch memory, and the stream."""
_LaunchPointer = ctypes.CFUNCTYPE(c_void_p, POINTER(c_void_p), c_void_p)


@dataclass(frozen=True)
class Stage:
    """A compiled function that runs once for each task, on the host's threads."""

    function: Symbol
    tasks: Dim
    buffers: Sequence[tuple[int, Dim]]
    """For each: its place among the node's operands, results and scratch memory, and an offset."""
    local_bytes: Sequence[Dim]
    sizes: Sequence[Dim] = ()
    """Those that the function takes."""


class SizeTable:
    """The formulas that a dynamic plan's kernels need. Their values are fed with each run."""

    def __init__(self) -> None:
        self._places: dict[Symbolic, int] = {}

    def code(self, dim: Dim) -> int:
        """An integer stands for itself, and -1 - n for the value in place n."""
        return dim if isinstance(dim, int) else -1 - self._places.setdefault(dim, len(self._places))

    def values(self, sizes: Iterable[tuple[str, int]]) -> Array:
        named = dict(sizes)
        return np.array([evaluate_dim(dim, named) for dim in self._places], INT64)


class _Stage(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        *((name, c_int64) for name in ("tasks", "buffer_count", "local_count", "size_count")),
        *((name, POINTER(c_int64)) for name in ("buffers", "local_bytes", "sizes")),
    )


class _Entry(ctypes.Structure):
    _fields_ = (
        *(
            (name, c_int64)
            for name in ("input_count", "output_count", "stage_count", "reads_sizes")
        ),
        ("shapes", POINTER(c_int64)),
        ("stages", POINTER(_Stage)),
        ("launch", _LaunchPointer),
    )


class Entry:
    """What the bridge runs for one node. It must outlive the sessions that use it.

    Scratch memory is one more result of the node, so onnxruntime allocates and frees it.
    """

    def __init__(
        self,
        node: Node,
        *,
        stages: Sequence[Stage] = (),
        launch: Launch | None = None,
        scratch_bytes: Dim = 0,
        table: SizeTable | None = None,
    ) -> None:
        self.scratch_bytes, self._stages = scratch_bytes, stages
        shapes = [y.shape for y in node.outputs] + ([(scratch_bytes,)] if scratch_bytes else [])
        names = names_in(dim for x in node.inputs + node.outputs for dim in x.shape)
        self.table = table if any(name.span for name in names | node.op.size_names) else None
        """If there is one, its values follow the node's operands."""
        code = table.code if table else int
        self._struct = _Entry(
            len(node.inputs),
            len(shapes),
            len(stages),
            self.table is not None,
            _integers(code(n) for shape in shapes for n in (len(shape), *shape)),
            (_Stage * len(stages))(*(_as_struct(stage, code) for stage in stages)),
            _as_pointer(launch, len(node.inputs) + len(shapes)) if launch else _LaunchPointer(),
        )
        self.address = ctypes.addressof(self._struct)


def bridge_library() -> Path:
    """The compiled bridge, for onnxruntime to load."""
    source = files("gradir.runtime").joinpath("bridge.c").read_text()
    return Compiler.from_environment().load_for_good(source).path


def _integers(values: Iterable[int]) -> ctypes.Array[c_int64]:
    listed = list(values)
    return (c_int64 * len(listed))(*listed)


def _as_struct(stage: Stage, code: Callable[[Dim], int]) -> _Stage:
    counts = code(stage.tasks), len(stage.buffers), len(stage.local_bytes), len(stage.sizes)
    lists = [n for pair in stage.buffers for n in pair], stage.local_bytes, stage.sizes
    return _Stage(stage.function.address, *counts, *(_integers(map(code, dims)) for dims in lists))


def _as_pointer(launch: Launch, count: int) -> Any:
    message = ctypes.create_string_buffer(1024)

    def guarded(addresses: Any, stream: int | None) -> int | None:
        try:
            launch([address or 0 for address in addresses[:count]], stream or 0)
        except BaseException as error:  # ctypes would drop it, and the run would seem to succeed
            message.value = f"{type(error).__name__}: {error}".encode()[: len(message) - 1]
            return ctypes.addressof(message)
        return None

    return _LaunchPointer(guarded)
