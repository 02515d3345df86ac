"""Arrays that stay on the device, at fixed addresses."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnxruntime as ort

from gradir.ir import Array
from gradir.passes.backends import Backend

_ALIGNMENT = 64  # a cache line; NumPy promises less, which slows vector code


class Buffer:
    """Device memory that is bound to onnxruntime once, and then read and written in place."""

    def __init__(self, initial: Array, backend: Backend) -> None:
        array, target = _aligned_copy(initial), backend.target
        self.value = ort.OrtValue.ortvalue_from_numpy(array, target.kind, target.index)
        self._shared = array if backend.is_host else None

    def read(self) -> Array:
        return np.array(self.value.numpy()) if self._shared is None else self._shared.copy()

    def write(self, array: Array) -> None:
        if self._shared is not None:
            self._shared[...] = array
        elif array.size:
            self.value.update_inplace(np.asarray(array, order="C"))  # it may ignore strides


class StateBuffers:
    """Two sets of buffers: a step reads one and writes the other, and then they swap.

    onnxruntime does not know of aliases, so writing in place would give wrong gradients. With two
    sets, a step that fails or is interrupted also leaves the state as it was, and one that
    onnxruntime repeats, as it does to capture a CUDA graph, still advances it only once.
    """

    def __init__(self, values: Mapping[str, Array], backend: Backend) -> None:
        self.sets = [
            {name: Buffer(value, backend) for name, value in values.items()} for _ in range(2)
        ]
        self.side = 0
        """Which set holds the state."""

    @property
    def current(self) -> Mapping[str, Buffer]:
        return self.sets[self.side]

    def swap(self) -> None:
        self.side = 1 - self.side

    def read(self) -> dict[str, Array]:
        return {name: buffer.read() for name, buffer in self.current.items()}

    def write(self, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            self.current[name].write(value)


def _aligned_copy(array: Array) -> Array:
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    result = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result
