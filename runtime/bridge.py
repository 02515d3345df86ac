"""The Python side of the bridge, the custom op through which onnxruntime runs gradir's kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_int64, c_void_p
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeAlias

from gradir.ir import Node
from gradir.ir.dims import static_shape
from gradir.runtime.compiler import Compiler, Symbol

Launch: TypeAlias = Callable[[Sequence[int], int], None]
"""Takes the addresses of a node's operands, results and scratch memory, and the stream."""
_LaunchPointer = ctypes.CFUNCTYPE(c_void_p, POINTER(c_void_p), c_void_p)


@dataclass(frozen=True)
class Stage:
    """A compiled function that runs once for each task, on the host's threads."""

    function: Symbol
    tasks: int
    buffers: Sequence[tuple[int, int]]
    """For each: its place among the node's operands, results and scratch memory, and an offset."""
    local_bytes: Sequence[int]


class _Stage(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        *((name, c_int64) for name in ("tasks", "buffer_count", "local_count")),
        *((name, POINTER(c_int64)) for name in ("buffers", "local_bytes")),
    )


class _Entry(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("input_count", "output_count", "stage_count")),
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
        scratch_bytes: int = 0,
    ) -> None:
        self.scratch_bytes, self._stages = scratch_bytes, stages
        shapes = [static_shape(y.shape) for y in node.outputs]
        shapes += [(scratch_bytes,)] if scratch_bytes else []
        self._struct = _Entry(
            len(node.inputs),
            len(shapes),
            len(stages),
            _integers(n for shape in shapes for n in (len(shape), *shape)),
            (_Stage * len(stages))(*map(_as_struct, stages)),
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


def _as_struct(stage: Stage) -> _Stage:
    counts = stage.tasks, len(stage.buffers), len(stage.local_bytes)
    buffers = _integers(n for pair in stage.buffers for n in pair)
    return _Stage(stage.function.address, *counts, buffers, _integers(stage.local_bytes))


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
