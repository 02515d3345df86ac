"""The CUDA driver: a device's properties, its memory, kernel launches and timing."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

from gradir.extras import require_extra
from gradir.ir import CUDA, Target
from gradir.runtime.bridge import Launch
from gradir.runtime.compiler import ToolchainError
from gradir.runtime.gpus import capturing

_CALLS_PER_TIMING, _TIMINGS = 3, 2
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


@cache
def _bindings() -> Any:
    return require_extra("cuda.bindings.driver", "cuda", "launching generated kernels")


def call(function: str, *arguments: Any) -> Any:
    """Call the driver and return its result, if it has one. A failure raises."""
    status, *results = getattr(_bindings(), function)(*arguments)
    if status:
        raise ToolchainError(f"{function} failed with {status.name}")
    return results[0] if results else None


class Device:
    """One GPU. Its memory and timer must be used inside `gpus.using`, as must a `Module`."""

    def __init__(self, index: int) -> None:
        call("cuInit", 0)
        self._target, self._handle = Target(CUDA.kind, index), call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        self.driver_version: int = call("cuDriverGetVersion")
        self.unused_modules: list[Any] = []

    @contextmanager
    def memory(self, size: int, fill: int = 0) -> Iterator[int]:
        """The address of `size` temporary bytes."""
        address = call("cuMemAlloc", max(size, 1))
        try:
            call("cuMemsetD8", address, fill, size)
            yield int(address)
        finally:
            call("cuMemFree", address)

    def time(self, launch: Launch, addresses: Sequence[int]) -> float:
        """The seconds that a launch takes when a CUDA graph replays it."""
        with capturing(self._target), ExitStack() as cleanup:

            def create(kind: str, *arguments: Any) -> Any:
                handle = call(f"cu{kind}Create", *arguments)
                cleanup.callback(call, f"cu{kind}Destroy", handle)
                return handle

            # Capturing a blocking stream would forbid the default stream to other libraries.
            stream = create("Stream", _NON_BLOCKING)
            start, end = create("Event", 0), create("Event", 0)
            call("cuCtxSynchronize")
            launch(addresses, int(stream))  # loads whatever a capture could not
            mode = _bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            call("cuStreamBeginCapture", stream, mode)
            try:
                for _ in range(_CALLS_PER_TIMING):
                    launch(addresses, int(stream))
            finally:
                graph = call("cuStreamEndCapture", stream)
                cleanup.callback(call, "cuGraphDestroy", graph)
            replay = call("cuGraphInstantiate", graph, 0)
            cleanup.callback(call, "cuGraphExecDestroy", replay)
            milliseconds = []
            for _ in range(_TIMINGS):
                call("cuEventRecord", start, stream)
                call("cuGraphLaunch", replay, stream)
                call("cuEventRecord", end, stream)
                call("cuEventSynchronize", end)
                milliseconds.append(call("cuEventElapsedTime", start, end))
        return float(min(milliseconds)) / 1000 / _CALLS_PER_TIMING

    def _attribute(self, name: str) -> int:
        attribute = getattr(_bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))


@cache
def device(index: int) -> Device:
    return Device(index)


class Module:
    """Compiled kernels on a GPU, which stay loaded while any of their launches is alive."""

    def __init__(self, device: Device, binary: bytes) -> None:
        # A finalizer may run during a capture, so unloading waits for the next load.
        while device.unused_modules:
            with suppress(IndexError):  # another thread took the last one
                call("cuModuleUnload", device.unused_modules.pop())
        self._handle = call("cuModuleLoadData", binary)
        weakref.finalize(self, device.unused_modules.append, self._handle)

    def kernel(self, name: str, blocks: int, threads: int) -> Launch:
        """The launch of a kernel whose parameters are all pointers."""
        function = call("cuModuleGetFunction", self._handle, name.encode())
        return partial(self._launch, function, blocks, threads)

    def _launch(
        self, function: Any, blocks: int, threads: int, addresses: Sequence[int], stream: int
    ) -> None:
        parameters = tuple(addresses), (ctypes.c_void_p,) * len(addresses)
        call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0)
