"""Takes feeds that are on a GPU already, from any library that exports DLPack."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnxruntime as ort
from onnx.helper import tensor_dtype_to_np_dtype

from gradir.ir import CPU, CUDA, Array, DType, Target, TensorType
from gradir.ir.binding import conform, host_array, require_shape
from gradir.ir.errors import FeedError, first_line
from gradir.runtime.gpus import using

_DEVICE_KINDS = {1: CPU.kind, 2: CUDA.kind, 3: CPU.kind}  # DLDeviceType; 3 is pinned host memory
_DEFAULT_STREAM = 1
"""DLPack's number for CUDA's legacy default stream, on which onnxruntime copies."""


@dataclass(frozen=True)
class DeviceArray:
    """A view of another library's array. Work on the default stream sees its final contents."""

    value: Any
    """An `OrtValue`."""
    shape: tuple[int, ...]
    dtype: DType


Feed: TypeAlias = Array | DeviceArray


def conform_feed(target: Target, label: str, value: Any, wanted: TensorType) -> Feed:
    """`value`, checked for a session on `target`. Only arrays on the host are converted."""
    place = _device_of(label, value)
    if place == CPU:
        return conform(label, value, wanted)
    if place != target:
        hint = "move it there, or to the host"
        raise FeedError(f"{label} is on {place}, but the session runs on {target}", hint=hint)
    array = _view(label, value, place)
    require_shape(label, array.shape, wanted)
    if array.dtype != wanted.dtype:
        hint = "arrays on a GPU are not converted"
        raise FeedError(f"{label} must be {wanted.dtype}, but is {array.dtype}", hint=hint)
    return array


def to_host(label: str, value: Any) -> Array:
    """`value` as a NumPy array, wherever it is."""
    place = _device_of(label, value)
    if place == CPU:
        return host_array(label, value)
    with using(place):
        return host_array(label, _view(label, value, place).value.numpy())


def length_of(value: Any) -> int:
    """The size of a feed's first axis."""
    if isinstance(value, Sized):
        return len(value)
    place = _device_of("a feed", value)
    return (host_array("a feed", value) if place == CPU else _view("a feed", value, place)).shape[0]


def _device_of(label: str, value: Any) -> Target:
    if not hasattr(value, "__dlpack_device__"):
        return CPU
    try:
        kind, index = value.__dlpack_device__()
    except Exception:  # JAX's for an array on several devices, which NumPy can still gather
        return CPU
    if kind not in _DEVICE_KINDS:
        raise FeedError(f"{label} is neither on the host nor on a CUDA GPU (DLPack device {kind})")
    return CPU if _DEVICE_KINDS[kind] == CPU.kind else Target(CUDA.kind, index)


def _view(label: str, value: Any, place: Target) -> DeviceArray:
    view = value if isinstance(value, ort.OrtValue) else _imported(label, value, place)
    return DeviceArray(view, tuple(view.shape()), tensor_dtype_to_np_dtype(view.element_type()))


def _imported(label: str, value: Any, place: Target) -> Any:
    try:
        with using(place):  # the producer makes the stream wait for its own work
            return ort.OrtValue.from_dlpack(value.__dlpack__(stream=_DEFAULT_STREAM))
    except Exception as error:  # each library has errors of its own
        if "contiguous" in str(error):
            hint = "make a contiguous copy on the device"
            raise FeedError(f"{label} is not contiguous in row-major order", hint=hint) from None
        raise FeedError(f"{label} cannot be read through DLPack: {first_line(error)}") from None
