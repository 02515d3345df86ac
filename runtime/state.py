"""Changing state, kept on the device."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnxruntime as ort

from gradir.ir import Array, Target


class StateBuffers:
    """Two sets of buffers: a step reads one and writes the other, and then they swap.

    onnxruntime does not know of aliases, so writing in place would give wrong gradients. With two
    sets, a step that fails or is interrupted also leaves the state as it was.
    """

    def __init__(self, values: Mapping[str, Array], target: Target) -> None:
        self.sets = [
            {name: _on_device(value, target) for name, value in values.items()} for _ in range(2)
        ]
        self.current = 0

    def swap(self) -> None:
        self.current = 1 - self.current

    def read(self) -> dict[str, Array]:
        return {name: np.array(buffer.numpy()) for name, buffer in self.sets[self.current].items()}

    def write(self, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            if value.size:
                self.sets[self.current][name].update_inplace(value)


def _on_device(value: Array, target: Target) -> ort.OrtValue:
    return ort.OrtValue.ortvalue_from_numpy(np.array(value), target.kind, target.index)
