"""The NVIDIA driver, and the rule by which the threads of a process share its GPUs.

While onnxruntime captures a CUDA graph, an allocation, a blocking copy or a wait in any other
thread is an error that also ruins the capture. So all work on a GPU is done inside `using`, and
a capture inside `capturing`, which waits for the others and holds them off.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

from gradir.ir import CPU, Target
from gradir.ir.errors import DeviceError


class SharedLock:
    """A readers-writer lock that prefers writers. A thread may nest the two in any order."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: set[int] = set()
        self._writers: list[int] = []
        """In order of arrival. The first one has the lock once there are no readers."""

    @contextmanager
    def shared(self) -> Iterator[None]:
        me = threading.get_ident()
        if me in self._readers or me in self._writers:
            yield
            return
        try:
            self._start_reading(me)
            yield
        finally:
            self._stop_reading(me)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        me = threading.get_ident()
        if me in self._writers:
            yield
            return
        was_reading = me in self._readers
        self._writers.append(me)
        try:
            self._stop_reading(me)  # or two readers that want to write would wait for each other
            with self._changed:
                self._changed.wait_for(lambda: self._writers[0] == me and not self._readers)
            yield
        finally:
            with self._changed:
                self._writers.remove(me)
                self._changed.notify_all()
            if was_reading:
                self._start_reading(me)

    def _start_reading(self, thread: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._writers)
            self._readers.add(thread)

    def _stop_reading(self, thread: int) -> None:
        with self._changed:
            self._readers.discard(thread)
            self._changed.notify_all()


_lock = SharedLock()
_owners: WeakSet[Any] = WeakSet()


@contextmanager
def using(target: Target) -> Iterator[None]:
    """Make `target` the thread's device, and keep captures out. For the CPU it does nothing."""
    if target == CPU:
        yield
        return
    with _lock.shared():
        # onnxruntime copies and waits on whichever device is current, and a replay selects none.
        _call("cuCtxPushCurrent_v2", _primary_context(target.index))
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@contextmanager
def capturing(target: Target) -> Iterator[None]:
    """As `using`, with no other thread on any GPU."""
    with _lock.exclusive(), using(target):
        alive = list(_owners)
        yield
        alive.clear()


def outlive_captures(owner: Any) -> None:
    """Put off the destruction of an object that frees device memory, while a capture is on."""
    with _lock.shared():
        _owners.add(owner)


def count_gpus() -> int:
    """Raises an `OSError` if there is no driver."""
    count = ctypes.c_int(0)
    failed = _driver().cuInit(0) or _driver().cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def gpu_identities() -> list[bytes]:
    """The UUID of each visible GPU. Unlike its number, it is the same in every process."""
    try:
        count = count_gpus()
    except OSError:
        return []
    identities = []
    for index in range(count):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        _call("cuDeviceGet", ctypes.byref(device), index)
        _call("cuDeviceGetUuid_v2", uuid, device)
        identities.append(uuid.raw)
    return identities


def free_memory(target: Target) -> int:
    """The bytes of a GPU that no process has taken."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with using(target):
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


@cache
def _driver() -> ctypes.CDLL:
    """Through ctypes, since portable kernels run without the packages of the cuda extra."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise DeviceError(f"{function} failed with CUDA error {status}")
