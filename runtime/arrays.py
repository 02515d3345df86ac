"""Reads and writes files of named arrays: .npz, .npy and .safetensors. Nothing is unpickled."""

from __future__ import annotations

import errno
import io
import mmap
import shutil
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
import safetensors.numpy

from gradir.files import PathLike, write_atomically
from gradir.ir import BFLOAT16, FLOAT32, Array, DType
from gradir.ir.arrays import blocks
from gradir.ir.errors import FileError, GradirError, first_line
from gradir.tensor_files import map_safetensors

SUFFIXES = (".npz", ".npy", ".safetensors")
_ZIP_MAGIC = b"PK"
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields after it
_MOST_LOADED_BYTES = 2**27
_CHUNK_BYTES = 2**20


def read_arrays(path: PathLike) -> dict[str, Array]:
    """The arrays in a file, whatever its suffix. A lone array has the name "".

    A large file is mapped, so that it may be larger than the memory.
    An array of pickled objects is not read: it comes with its shape, and holds only None.
    """
    path = Path(path)
    with _reading(path, "an array file"), path.open("rb") as file:
        start, is_safetensors = file.read(64), _is_safetensors(path)
    # Safetensors has no magic number, and may happen to start with another format's.
    if is_safetensors:
        return _read_safetensors_data(path)
    if start.startswith(_ZIP_MAGIC):
        return _read_npz(path)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        with _reading(path, "a .npy file"):
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
    if start.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the data", hint="run git lfs pull")
    if start and path.suffix == ".safetensors":
        return read_safetensors(path)[0]  # which says what is wrong with it
    cause = "is not a .npz, .npy or .safetensors file" if start else "is empty"
    raise FileError(f"{path} {cause}", hint="save the arrays with numpy.savez")


def read_safetensors(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The read-only arrays, mapped if the file is large, and the metadata."""
    # The library's own errors do not say why a file cannot be opened.
    with _reading(path, "a safetensors file"), path.open("rb"):
        try:
            return map_safetensors(path)
        except TypeError as error:
            raise FileError(f"cannot read {path}: {error}") from None


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write the format that the suffix names."""
    path, buffer = Path(path), io.BytesIO()
    require_array_path(path, len(arrays))
    if path.suffix == ".safetensors":
        buffer.write(safetensors.numpy.save({k: np.array(v, order="C") for k, v in arrays.items()}))
    elif path.suffix == ".npy":
        np.save(buffer, next(iter(arrays.values())))
    else:
        with zipfile.ZipFile(buffer, "w") as archive:  # savez refuses some names, such as "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_atomically({path: buffer.getvalue()})


def require_array_path(path: Path, count: int) -> None:
    if path.suffix not in SUFFIXES:
        raise FileError(f"cannot write arrays to {path}", hint=f"end it in {', '.join(SUFFIXES)}")
    if path.suffix == ".npy" and count != 1:
        raise FileError(f"{path} can hold one array, not {count}", hint="end it in .npz")


def _read_safetensors_data(path: Path) -> dict[str, Array]:
    """bfloat16 becomes float32."""
    arrays, _ = read_safetensors(path)
    is_large = sum(array.nbytes for array in arrays.values()) > _MOST_LOADED_BYTES
    for name, array in arrays.items():
        if not is_large:
            arrays[name] = array.astype(FLOAT32 if array.dtype == BFLOAT16 else array.dtype)
        elif array.dtype == BFLOAT16 and array.size:
            with _unpacking(path, "holds bfloat16", "float16 or float32") as file:
                file.writelines(block.astype(FLOAT32).data for block in blocks(array))
                arrays[name] = _mapped(file).view(FLOAT32).reshape(array.shape)
    return arrays


def _read_npz(path: Path) -> dict[str, Array]:
    with _reading(path, "a .npz file"), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("data.pkl") for member in members):
            hint = "save its tensors with numpy.savez or safetensors"
            raise FileError(f"{path} was pickled by torch.save", hint=hint)
        is_large = sum(member.file_size for member in members) > _MOST_LOADED_BYTES
        arrays = {}
        for member in members:
            with archive.open(member) as stream:
                if stream.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
                    continue
                stream.seek(0)
                shape, is_fortran, dtype = _read_header(stream)
                if dtype.hasobject:  # harmless, unless an input needs it
                    array = np.broadcast_to(np.array(None), shape)
                elif is_large and member.file_size > _CHUNK_BYTES:
                    cells = _map_rest(path, file, member, stream)
                    array = cells.view(dtype).reshape(shape, order="F" if is_fortran else "C")
                else:
                    stream.seek(0)
                    array = np.lib.format.read_array(stream)
            arrays[member.filename.removesuffix(".npy")] = array
    if all(array.dtype.hasobject for array in arrays.values()):
        raise FileError(f"{path} holds no arrays of numbers")
    return arrays


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _map_rest(path: Path, file: IO[bytes], member: zipfile.ZipInfo, stream: IO[bytes]) -> Array:
    """The bytes of an archive's member that its `stream` has not yet given."""
    if member.compress_type != zipfile.ZIP_STORED:
        with _unpacking(path, "is compressed", "numpy.savez, not savez_compressed") as unpacked:
            shutil.copyfileobj(stream, unpacked, _CHUNK_BYTES)
            return _mapped(unpacked)
    done = stream.tell()
    while stream.read(_CHUNK_BYTES):  # zipfile compares the checksum at the end
        pass
    content = _mapped(file)[member.header_offset :]
    start = _ZIP_LOCAL_HEADER.size + sum(_ZIP_LOCAL_HEADER.unpack_from(content.data))
    return content[start + done : start + member.file_size]


def _mapped(file: IO[bytes]) -> Array:
    """The file's bytes. They stay readable after it is closed."""
    file.flush()
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


@contextmanager
def _unpacking(path: Path, cause: str, remedy: str) -> Iterator[IO[bytes]]:
    """A nameless file for an array that cannot be mapped where it is."""
    folder, hint = tempfile.gettempdir(), f"to use it in place, save it with {remedy}"
    try:
        with tempfile.TemporaryFile() as file:
            message = f"{path} is large and {cause}, so it is unpacked in {folder}; {hint}"
            warnings.warn(message, stacklevel=1)
            yield file
    except OSError as error:
        message = f"{path} {cause}, and cannot be unpacked in {folder}: {error.strerror}"
        raise FileError(message, hint=f"{hint}; or set TMPDIR") from None


def _is_safetensors(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np"):
            return True
    except (safetensors.SafetensorError, OSError):
        return False


def _is_pickled(error: Exception) -> bool:
    return "allow_pickle" in str(error) or "Python objects" in str(error)


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            for category in (SyntaxWarning, DeprecationWarning):  # NumPy parses headers as Python
                warnings.simplefilter("ignore", category)
            yield
    except (GradirError, Warning):
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # zipfile, zlib, ast and safetensors each have their own
        if getattr(error, "errno", None) == errno.ENOMEM or "os error 12" in str(error):
            hint = "lift the limit on the address space (ulimit -v): a map needs no memory"
            raise FileError(f"cannot map {path} into memory", hint=hint) from None
        if isinstance(error, MemoryError):
            raise FileError(f"{path} is damaged, or too large for this machine's memory") from None
        if _is_pickled(error):
            hint = "save arrays of numbers with numpy.savez"
            raise FileError(f"{path} holds pickled Python objects", hint=hint) from None
        detail = first_line(error)[:200]
        raise FileError(f"{path} is truncated or damaged, or is not {what} ({detail})") from None
