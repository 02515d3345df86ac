"""Arrays that stay on the device, at fixed addresses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from gradir.ir import Array, Target
from gradir.passes.backends import Backend
from gradir.runtime.dlpack import DeviceArray, Feed
from gradir.runtime.gpus import using

_ALIGNMENT = 64  # a cache line; NumPy promises less, which slows vector code


class HostBuffer:
    """Memory that is bound to onnxruntime once, and then read and written in place."""

    def __init__(self, initial: Array) -> None:
        self._array = _aligned_copy(initial)
        self.value = ort.OrtValue.ortvalue_from_numpy(self._array)

    def read(self) -> Array:
        return self._array.copy()

    def write(self, array: Feed) -> None:
        self._array[...] = array


class DeviceBuffer:
    """The same on a GPU. A copy is complete when its method returns."""

    def __init__(self, initial: Array, target: Target) -> None:
        self._target, self._is_empty = target, not initial.size
        with using(target):
            array = np.asarray(initial, order="C")
            self.value = ort.OrtValue.ortvalue_from_numpy(array, target.kind, target.index)

    def read(self) -> Array:
        with using(self._target):
            return np.asarray(self.value.numpy())

    def write(self, array: Feed) -> None:
        source = array.value if isinstance(array, DeviceArray) else np.asarray(array, order="C")
        if not self._is_empty:
            with using(self._target):
                self.value.update_inplace(source)

    def copy(self) -> Any:
        """The contents as a new `OrtValue` on the same GPU."""
        value, target = self.value, self._target
        with using(target):
            copy = ort.OrtValue.ortvalue_from_shape_and_type(
                value.shape(), value.element_type(), target.kind, target.index
            )
            if not self._is_empty:
                copy.update_inplace(value)
        return copy


Buffer: TypeAlias = HostBuffer | DeviceBuffer


def make_buffer(initial: Array, backend: Backend) -> Buffer:
    return HostBuffer(initial) if backend.is_host else DeviceBuffer(initial, backend.target)


class StateBuffers:
    """Two sets of buffers: a step reads one and writes the other, and then they swap.

    onnxruntime does not know of aliases, so writing in place would give wrong gradients. With two
    sets, a step that fails or is interrupted also leaves the state as it was, and one that
    onnxruntime repeats, as it does to capture a CUDA graph, still advances it only once.
    """

    def __init__(self, values: Mapping[str, Array], backend: Backend) -> None:
        self.sets = [
            {name: make_buffer(value, backend) for name, value in values.items()} for _ in range(2)
        ]
        self.side = 0
        """Which set holds the state."""

    @property
    def current(self) -> Mapping[str, Buffer]:
        return self.sets[self.side]

    def swap(self) -> None:
        if self.sets[0]:  # without state, a second side would only cost a second capture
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
