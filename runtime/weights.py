"""The large weights that never change. Plans read them where they lie, so all share one copy."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

import onnxruntime as ort
from onnx import helper

from gradir.ir import Array, Target, Tensor
from gradir.ir.arrays import Memory, release
from gradir.passes.lowering.freezing import fixed_value, is_filter
from gradir.passes.plan import Plan
from gradir.runtime.gpus import using

_LEAST_TOTAL_BYTES, _LEAST_BYTES = 16 << 20, 16 << 10
"""Smaller models leave their weights to onnxruntime, which packs a copy for each plan."""


class Weight:
    """A frozen array as an input of onnxruntime's. On the host it is not copied."""

    def __init__(self, array: Array, target: Target) -> None:
        self._array = array
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        cells = array.view(f"u{array.itemsize}")  # onnxruntime's NumPy knows no bfloat16
        self.value: Any = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(cells, code)
        if target.kind != "cpu":
            with using(target):
                on_device = ort.OrtValue.ortvalue_from_shape_and_type(
                    array.shape, code, target.kind, target.index
                )
                on_device.update_inplace(self.value)
            self.value = on_device
            release(array)


_weights: WeakValueDictionary[Hashable, Weight] = WeakValueDictionary()


def weight_on(target: Target, array: Array) -> Weight:
    """The same object for every plan of every session, for as long as one of them holds it."""
    key = target, Memory(array)
    if (weight := _weights.get(key)) is None:
        weight = _weights[key] = Weight(array, target)
    return weight


def shared_leaves(plan: Plan) -> set[Tensor]:
    """onnxruntime's own convolutions keep their filters, which they need in another layout."""
    graph, results = plan.graph, set(plan.graph.results)
    sizes = {
        y: value.nbytes
        for node in graph.nodes
        if (value := fixed_value(y := node.outputs[0], graph)) is not None
        and value.nbytes >= _LEAST_BYTES
        and value.flags.c_contiguous
        and y not in results
        and (plan.kernels == "generated" or not is_filter(y))
    }
    return set(sizes) if sum(sizes.values()) >= _LEAST_TOTAL_BYTES else set()
