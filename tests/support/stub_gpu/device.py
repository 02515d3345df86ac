"""A GPU as the stub libraries present it: host memory, streams and CUDA graphs, but no kernels."""

# ruff: noqa: N802 - a method answers the library's function of the same name

import ctypes
import threading
from collections import Counter, defaultdict
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import partial
from itertools import count

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype, _libc.aligned_alloc.argtypes = c_void_p, (c_size_t, c_size_t)
_libc.free.argtypes = (c_void_p,)
_OUT_OF_MEMORY, _NOT_PERMITTED_IN_CAPTURE = 2, 900
_MESSAGES = defaultdict(partial(ctypes.create_string_buffer, 64))
_MESSAGES[_OUT_OF_MEMORY].value = b"out of memory"
_MESSAGES[_NOT_PERMITTED_IN_CAPTURE].value = b"operation not permitted when stream is capturing"
_DEVICE_PROPERTIES = {308: 32, 320: 1024, 360: 9, 384: 1, 604: 2048}
"""By offset in CUDA 13's cudaDeviceProp: the threads of a warp and of a block, the major version,
the multiprocessors, and the threads of each."""
_CUDNN_DESCRIPTOR, _CUDNN_NUMBERS = 15, {3: c_long, 9: c_int, 23: c_int}  # attribute types
_COPIES = {1: "upload", 2: "download", 3: "copy"}


class StubGpu:
    """A stream does its work as late as CUDA allows: when someone waits for it.

    So a result that is read too early is stale, and an operand that is written too early is lost.
    """

    def __init__(self, libraries):
        self.answer = libraries.answer
        self._handles = count(256, 256)
        self._streams, self._graphs, self._sizes = defaultdict(list), {}, {}
        self._capture = None
        self._thread = threading.local()
        self.reset()
        for name in dir(self):
            if name.startswith("cu"):
                self.answer(name, getattr(self, name))
        self.answer("cudaMallocHost", self._allocate)
        self.answer("cudaFreeHost", lambda address: _libc.free(address))
        self.answer("cudaGetErrorString", lambda code: ctypes.addressof(_MESSAGES[code & 0xFFFF]))
        self.answer("cudnnGetErrorString", lambda: ctypes.addressof(_MESSAGES[0]))
        self.answer("cudnnGetVersion", lambda: 9_20_00)
        for name in ("cuDeviceGetCount", "cudaGetDeviceCount"):
            self.answer(name, lambda result: _store(result, c_int, 2))
        for name in ("cudaLaunchKernel", "__cudaLaunchKernel", "cudnnBackendExecute"):
            self.answer(name, self._count_kernel)
        for name in ("cudaMemGetInfo", "cuMemGetInfo_v2"):
            self.answer(name, self._memory_info)
        for name in ("cudaStreamCreateWithFlags", "cudaEventCreateWithFlags", "cudnnCreate"):
            self.answer(name, lambda result: _store(result, c_long, next(self._handles)))

    def reset(self):
        self.log = []
        """In order: "upload", "download", "copy", "capture", "replay", "wait" and "refused"."""
        self.kernels = 0
        self.capacity = 2**36
        self.waited_on = Counter()
        """How often each device was synchronised."""

    @property
    def allocated(self):
        return sum(self._sizes.values())

    @property
    def is_capturing(self):
        return self._capture is not None

    def enqueue(self, stream, work):
        is_captured = self._capture and self._capture[0] == stream
        (self._capture[1] if is_captured else self._streams[stream]).append(work)

    def cudaMalloc(self, result, size):
        if self.allocated + size > self.capacity:
            return _OUT_OF_MEMORY
        if not (refusal := self._refuse_in_capture()):
            self._allocate(result, size)
            self._sizes[c_long.from_address(result).value] = size
        return refusal

    def cudaFree(self, address):
        if not (refusal := self._refuse_in_capture()):
            self._drain(*self._streams)
            self._sizes.pop(address, None)
            _libc.free(address)
        return refusal

    def cudaMemcpy(self, target, source, size, kind):
        self.log.append(_COPIES.get(kind & 0xFF))
        self._drain(0)
        ctypes.memmove(target, source, size)
        return self._refuse_in_capture()

    def cudaMemcpyAsync(self, target, source, size, kind, stream):
        if kind & 0xFF == 1:  # pageable memory is staged at once
            source = ctypes.string_at(source, size)
        self.enqueue(stream, partial(ctypes.memmove, target, source, size))
        if kind & 0xFF == 2 and not self._capture:
            self._drain(stream)

    def cudaStreamSynchronize(self, stream):
        self._drain(stream)
        return self._refuse_in_capture()

    def cudaDeviceSynchronize(self):
        self.log.append("wait")
        self.waited_on[self._devices[-1]] += 1
        self._drain(*self._streams)
        return self._refuse_in_capture()

    def cudaStreamBeginCapture(self, stream):
        self.log.append("capture")
        self._capture = stream, []

    def cudaStreamIsCapturing(self, stream, result):
        _store(result, c_int, bool(self._capture and self._capture[0] == stream))

    def cudaStreamEndCapture(self, stream, result):
        graph = next(self._handles)
        self._graphs[graph], self._capture = self._capture[1], None
        _store(result, c_long, graph)

    def cudaGraphInstantiate(self, result, graph):
        _store(result, c_long, graph)

    def cudaGraphLaunch(self, graph, stream):
        self.log.append("replay")
        self._streams[stream] += self._graphs[graph]

    def cudaGetDeviceProperties(self, result):
        ctypes.memset(result, 0, 1008)
        for offset, value in _DEVICE_PROPERTIES.items():
            _store(result + offset, c_int, value)

    def cudaDeviceGetAttribute(self, result):
        _store(result, c_int, 0)

    def cudaGetDevice(self, result):
        _store(result, c_int, self._devices[-1])

    def cudaSetDevice(self, index):
        self._devices[-1] = c_int(index).value

    def cudnnBackendCreateDescriptor(self, kind, result):
        _store(result, c_long, next(self._handles))

    def cudnnBackendGetAttribute(self, descriptor, name, kind, wanted, found, values):
        """One engine, which has no notes and needs no memory."""
        kind = c_int(kind).value
        if found:
            _store(found, c_long, kind == _CUDNN_DESCRIPTOR or kind in _CUDNN_NUMBERS)
        if kind in _CUDNN_NUMBERS and wanted:
            _store(values, _CUDNN_NUMBERS[kind], 0)

    def cuDeviceGet(self, result, index):
        _store(result, c_int, index)

    def cuDevicePrimaryCtxRetain(self, result, device):
        _store(result, c_long, 1 + c_int(device).value)

    def cuCtxPushCurrent_v2(self, context):
        self._devices.append(context - 1)

    def cuCtxPopCurrent_v2(self):
        self._devices.pop()

    @property
    def _devices(self):
        """The thread's stack of current devices."""
        return vars(self._thread).setdefault("devices", [0])

    def _count_kernel(self):
        self.kernels += 1

    def _allocate(self, result, size):
        _store(result, c_long, _libc.aligned_alloc(256, size + -size % 256))

    def _memory_info(self, free, total):
        _store(free, c_size_t, max(self.capacity - self.allocated, 0))
        _store(total, c_size_t, self.capacity)

    def _drain(self, *streams):
        for stream in streams:
            while self._streams[stream]:
                self._streams[stream].pop(0)()

    def _refuse_in_capture(self):
        """onnxruntime captures in the global mode, which holds for all threads."""
        if self._capture:
            self.log.append("refused")
            return _NOT_PERMITTED_IN_CAPTURE
        return None


def _store(address, kind, value):
    kind.from_address(address).value = value
