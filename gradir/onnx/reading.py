"""Reads ONNX files and their external data, and says clearly what is wrong with a bad one."""

from __future__ import annotations

import math
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser

from gradir.files import PathLike
from gradir.ir import Array, DType
from gradir.ir.errors import FileError
from gradir.onnx import limits

_LFS_POINTER = b"version https://git-lfs"
_LFS_HINT = "fetch the real file with `git lfs pull`"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint, a Keras model or an .npz file",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "a gzip archive",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
}
_PLAIN_TYPES = (
    "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE"
)
_DTYPES: dict[int, DType] = {
    code: helper.tensor_dtype_to_np_dtype(code)
    for code in map(TensorProto.DataType.Value, _PLAIN_TYPES.split())
}


def read_model(path: PathLike) -> ModelProto:
    """The model in a file, which is binary or in one of ONNX's text forms.

    External data stays on the disk, for `read_array`. Nothing here needs the ops to be known.
    """
    path = Path(path)
    contents = _read_bytes(path)
    if not contents:
        raise FileError(f"{path} is empty")
    if contents.startswith(_LFS_POINTER):
        raise FileError(f"{path} is a Git LFS pointer, not a model", hint=_LFS_HINT)
    for signature, description in _OTHER_FORMATS.items():
        if contents.startswith(signature):
            raise FileError(f"{path} is not an ONNX model: it looks like {description}")
    model = _parse_binary(contents) or _parse_text(contents, path)
    if model is None or not model.HasField("graph"):
        raise FileError(f"{path} is not an ONNX model, or it is truncated or damaged")
    if not model.opset_import:
        raise FileError(f"{path} names no opset: it is truncated, or older than opset 7")
    if not all(isinstance(text, str) for text in _strings(model)):
        raise FileError(f"{path} is damaged: it has a name that is not valid UTF-8")
    return model


def read_array(tensor: TensorProto, folder: Path) -> Array:
    """The read-only value of a tensor of a model that lies in `folder`."""
    label = f"tensor {tensor.name!r}" if tensor.name else "a constant"
    dtype = element_type(tensor.data_type, label)
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > limits.MAX_RANK:
        raise FileError(f"{label} has the impossible shape {list(tensor.dims)[:8]}")
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            array = _read_external(tensor, dtype, folder, label).reshape(tensor.dims)
        else:
            array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError):
        raise FileError(f"the data of {label} does not fit its shape {list(tensor.dims)}") from None
    array.flags.writeable = False
    return array


def element_type(code: int, label: str) -> DType:
    """NumPy's type for one of ONNX's."""
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else f"number {code}"
        raise FileError(
            f"{label} has the element type {name}, which gradir does not support",
            hint="tensors hold booleans, integers of 8 to 64 bits, or floats of 16 to 64 bits",
        )
    return _DTYPES[code]


def external_files(model: ModelProto, folder: Path) -> set[Path]:
    """The files that hold the model's external data."""
    return {
        folder / entry.value
        for tensor in tensors_in(model)
        for entry in tensor.external_data
        if entry.key == "location"
    }


def tensors_in(message: Message) -> Iterator[TensorProto]:
    """Every tensor anywhere inside a part of a model."""
    return (part for part in _parts(message) if isinstance(part, TensorProto))


def _parts(root: Message) -> Iterator[Any]:
    """Every message and string inside `root`. Weights are not touched, since that copies them."""
    stack: list[Any] = [root]
    while stack:
        message = stack.pop()
        yield message
        if isinstance(message, TensorProto):
            yield message.name
            stack += message.external_data
            continue
        for field, value in message.ListFields():
            if field.type == field.TYPE_MESSAGE:
                stack += [value] if isinstance(value, Message) else value
            elif field.type == field.TYPE_STRING and field.name != "doc_string":
                yield from [value] if isinstance(value, str | bytes) else value


def _strings(model: ModelProto) -> Iterator[str | bytes]:
    return (part for part in _parts(model) if not isinstance(part, Message))


def _read_bytes(path: Path) -> bytes:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise FileError(f"{path} is a folder, not an ONNX file")
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path} is not a regular file")
        if status.st_size > limits.MAX_PROTOBUF_BYTES:
            raise FileError(f"{path} is not an ONNX model: those hold at most 2 GB in one file")
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _parse_binary(contents: bytes) -> ModelProto | None:
    try:
        model = ModelProto.FromString(contents)
    except (DecodeError, UnicodeDecodeError):
        return None
    return model if model.HasField("graph") else None


def _parse_text(contents: bytes, path: Path) -> ModelProto | None:
    """The form is told by the text, since people name these files in many ways."""
    try:
        text = contents.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    if "ir_version" not in text and "irVersion" not in text:
        return None
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    try:
        if first.startswith("{"):
            return json_format.Parse(text, ModelProto())
        if first.startswith("<"):
            with warnings.catch_warnings(action="ignore"):
                return parser.parse_model(text)
        return text_format.Parse(text, ModelProto())
    except Exception as error:  # the three parsers' errors share no base class
        cause = error.args[0] if error.args else ""
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        summary = " ".join(cause.split())[:200]
        raise FileError(f"{path} is not a valid ONNX model in text form: {summary}") from None


def _read_external(tensor: TensorProto, dtype: DType, folder: Path, label: str) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _external_path(entries.get("location", ""), folder, label)
    count, offset = math.prod(tensor.dims), int(entries.get("offset") or 0)
    if offset < 0 or int(entries.get("length") or 0) not in (0, count * dtype.itemsize):
        raise ValueError
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FileError(f"{path} is a Git LFS pointer, not the weights", hint=_LFS_HINT)
            if offset + count * dtype.itemsize > os.fstat(file.fileno()).st_size:
                raise FileError(f"{path} is truncated: it ends before the data of {label} does")
            file.seek(offset)
            return np.fromfile(file, dtype.newbyteorder("<"), count).astype(dtype, copy=False)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _external_path(location: str, folder: Path, label: str) -> Path:
    """A model may read files in its own folder and below, and no others."""
    path = folder / location
    if not location or "\0" in location:
        raise FileError(f"{label} is stored externally, but names no file")
    resolved, home = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    is_plain = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not is_plain or not (resolved.is_relative_to(home) or _is_hub_blob(resolved, home)):
        raise FileError(
            f"the external data of {label}, {location!r}, lies outside the model's folder",
            hint="a model may read only files beside it or below; links count by their target",
        )
    if not os.path.isfile(resolved):
        raise FileError(
            f"the external data of {label} is missing: there is no file {path}",
            hint="copy it along with the model",
        )
    return path


def _is_hub_blob(resolved: Path, home: Path) -> bool:
    """Hugging Face's cache keeps a model's files in blobs/, and links to them from snapshots/."""
    store = resolved.parent
    return store.name == "blobs" and home.is_relative_to(store.with_name("snapshots"))
