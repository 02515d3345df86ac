"""Arrays that stay on the device, at fixed addresses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from gradir.ir import Array, Target
from gradir.ir.arrays import aligned_empty, blocks, release
from gradir.passes.backends import Backend
from gradir.runtime.dlpack import DeviceArray, Feed
from gradir.runtime.gpus import using


class HostBuffer:
    """Memory that is bound to onnxruntime once, and then read and written in place."""

    def __init__(self, initial: Array) -> None:
        self.shape = initial.shape
        self._array = aligned_empty(initial.shape, initial.dtype)
        self.fill(initial)
        self.value = ort.OrtValue.ortvalue_from_numpy(self._array)

    def read(self) -> Array:
        return self._array.copy()

    def view(self) -> Array:
        """The contents, read-only, until they are next written."""
        view = self._array.view()
        view.flags.writeable = False
        return view

    def write(self, array: Feed) -> None:
        self._array[...] = array

    def fill(self, array: Array) -> None:
        """As `write`, for an array of the same shape that may be a large part of a mapped file."""
        cells, start = self._array.reshape(-1), 0
        for block in blocks(array):
            cells[start : start + block.size] = block
            start += block.size


class DeviceBuffer:
    """The same on a GPU. A copy is complete when its method returns."""

    def __init__(self, initial: Array, target: Target) -> None:
        self.shape, self._target, self._is_empty = initial.shape, target, not initial.size
        with using(target):
            array = np.asarray(initial, order="C")
            self.value = ort.OrtValue.ortvalue_from_numpy(array, target.kind, target.index)
        release(initial)

    def read(self) -> Array:
        with using(self._target):
            return np.asarray(self.value.numpy())

    view = read

    def fill(self, array: Array) -> None:
        self.write(array)
        release(array)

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
    onnxruntime repeats, as it does to capture a CUDA graph, still advances it only once. A plan
    that ends in a `Commit` makes the same promise with one set.
    """

    def __init__(self, values: Mapping[str, Array], backend: Backend) -> None:
        self._backend = backend
        self.sets = [{name: make_buffer(value, backend) for name, value in values.items()}] * 2
        """One and the same, until a plan needs the spare set."""
        self.side = 0
        """Which set holds the state."""
        if not backend.is_host:  # a CUDA graph keeps its addresses, so they must not change later
            self.add_spare_set()

    @property
    def current(self) -> Mapping[str, Buffer]:
        return self.sets[self.side]

    @property
    def set_count(self) -> int:
        return 1 if self.sets[0] is self.sets[1] else 2

    def add_spare_set(self) -> None:
        if self.set_count == 1:
            spare = {k: make_buffer(x.view(), self._backend) for k, x in self.current.items()}
            self.sets[1 - self.side] = spare

    def swap(self) -> None:
        self.side = 1 - self.side

    def read(self) -> dict[str, Array]:
        return {name: buffer.read() for name, buffer in self.current.items()}

    def write(self, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            self.current[name].fill(value)
