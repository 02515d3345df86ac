"""Reads ONNX files and their external data, and says clearly what is wrong with a bad one."""

from __future__ import annotations

import math
import mmap
import os
import secrets
import stat
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto, helper, numpy_helper, parser

from gradir import mapping
from gradir.files import PathLike
from gradir.ir import Array, DType
from gradir.ir.arrays import freeze
from gradir.ir.errors import FileError
from gradir.ir.mapped import Version
from gradir.onnx import limits
from gradir.onnx.splicing import RAW_DATA, Field, Piece, fields, splice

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
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_LEAST_STUB_BYTES = 1 << 14
_files: dict[str, Version] = {}
"""The large models that have been read, by the secret location that their stubs name."""


def read_model(path: PathLike) -> ModelProto:
    """The model in a file, which is binary or in one of ONNX's text forms.

    External data stays on the disk, for `read_array`. So do the weights inside a large file, which
    become *stubs* that look like external data. Nothing here needs the ops to be known.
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
    label = _label(tensor)
    dtype = element_type(tensor.data_type, label)
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > limits.MAX_RANK:
        raise FileError(f"{label} has the impossible shape {list(tensor.dims)[:8]}")
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            return read_bytes(tensor, folder).view(dtype).reshape(tensor.dims)
        return freeze(numpy_helper.to_array(tensor))
    except (ValueError, TypeError):
        raise _misfit(tensor) from None


def read_bytes(tensor: TensorProto, folder: Path) -> Array:
    """The bytes of a tensor of any element type, as ONNX packs them, in a read-only array."""
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, folder)
        packed = numpy_helper.from_array(numpy_helper.to_array(tensor))
        return freeze(np.frombuffer(packed.raw_data, np.uint8))
    except (ValueError, TypeError, KeyError):
        raise _misfit(tensor) from None


def byte_count(tensor: TensorProto) -> int:
    bits = _PACKED_BITS.get(TensorProto.DataType.Name(tensor.data_type)) or 8 * _itemsize(tensor)
    return -(-math.prod(tensor.dims) * bits // 8)


def refer_to(tensor: TensorProto, **entries: str | int) -> None:
    """Say that the tensor's data is external, and where."""
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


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
        if entry.key == "location" and entry.value not in _files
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
        is_large = status.st_size >= mapping.LEAST_MAPPED_BYTES
        return (is_large and _with_stubs(path)) or path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _with_stubs(path: Path) -> bytes | None:
    """The file without the data of its large tensors, or None if it is not a binary model."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        version = Version.of(path, os.fstat(file.fileno()))
        known = (key for key, other in _files.items() if other == version)
        location = next(known, f"#{secrets.token_hex(8)}")
        _files[location] = version

        def is_large(field: Field) -> bool:
            return field.end - field.start >= _LEAST_STUB_BYTES

        def cut_out(tensor: Field) -> Sequence[Piece]:
            for raw in fields(data, tensor.start, tensor.end):
                if raw.number == RAW_DATA:
                    stub = TensorProto()
                    refer_to(stub, location=location, offset=raw.start, length=raw.end - raw.start)
                    rest = data[tensor.start : raw.key], data[raw.end : tensor.end]
                    return [*rest, stub.SerializeToString()]
            return [data[tensor.start : tensor.end]]

        try:
            return b"".join(splice(data, is_large, cut_out))  # type: ignore[arg-type]
        except (ValueError, RecursionError):
            return None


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


def _read_external(tensor: TensorProto, folder: Path) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, label = entries.get("location", ""), _label(tensor)
    inside = _files.get(location)
    path = inside.path if inside else _external_path(location, folder, label)
    length, offset = byte_count(tensor), int(entries.get("offset") or 0)
    if min(offset, length) < 0 or int(entries.get("length") or 0) not in (0, length):
        raise ValueError
    try:
        if inside:  # not mapped, since programs commonly overwrite a model that they have loaded
            return mapping.copy_bytes(inside, offset, length)
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FileError(f"{path} is a Git LFS pointer, not the weights", hint=_LFS_HINT)
            if offset + length > os.fstat(file.fileno()).st_size:
                raise FileError(f"{path} is truncated: it ends before the data of {label} does")
        return mapping.map_bytes(path, offset, length, _itemsize(tensor))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def _itemsize(tensor: TensorProto) -> int:
    return int(helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _label(tensor: TensorProto) -> str:
    return f"tensor {tensor.name!r}" if tensor.name else "a constant"


def _misfit(tensor: TensorProto) -> FileError:
    return FileError(f"the data of {_label(tensor)} does not fit its shape {list(tensor.dims)}")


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
