"""Reads and writes files of named arrays: .npz, .npy and .safetensors. Nothing is unpickled."""

from __future__ import annotations

import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from gradir.files import PathLike, write_atomically
from gradir.ir import BFLOAT16, FLOAT32, Array
from gradir.ir.errors import FileError, GradirError, first_line

SUFFIXES = (".npz", ".npy", ".safetensors")
_ZIP_MAGIC = b"PK"
_SAFETENSORS_TYPES = {"BOOL", "BF16", "F16", "F32", "F64"}
_SAFETENSORS_TYPES |= {f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64)}


def read_arrays(path: PathLike) -> dict[str, Array]:
    """The arrays in a file, whatever its suffix. A lone array has the name "".

    An array of pickled objects is not read: it comes with its shape, and holds only None.
    """
    path = Path(path)
    with _reading(path, "an array file"), path.open("rb") as file:
        start = file.read(64)
    # Safetensors has no magic number, and may happen to start with another format's.
    if _is_safetensors(path):
        return read_safetensors(path)[0]
    if start.startswith(_ZIP_MAGIC):
        return _read_npz(path)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        with _reading(path, "a .npy file"):  # mapped, so that it may be larger than the memory
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
    if start.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the data", hint="run git lfs pull")
    if start and path.suffix == ".safetensors":
        return read_safetensors(path)[0]  # which says what is wrong with it
    cause = "is not a .npz, .npy or .safetensors file" if start else "is empty"
    raise FileError(f"{path} {cause}", hint="save the arrays with numpy.savez")


def read_safetensors(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata. bfloat16 becomes float32."""
    with (
        _reading(path, "a safetensors file"),
        path.open("rb"),  # the library's own errors do not say why a file cannot be opened
        safetensors.safe_open(path, "np") as file,
    ):
        arrays = {}
        for name in sorted(file.keys()):
            if (code := file.get_slice(name).get_dtype()) not in _SAFETENSORS_TYPES:
                raise FileError(f"{path} holds {code} values, which gradir cannot read")
            array = file.get_tensor(name)
            arrays[name] = array.astype(FLOAT32) if array.dtype == BFLOAT16 else array
        return arrays, file.metadata() or {}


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


def _read_npz(path: Path) -> dict[str, Array]:
    with _reading(path, "a .npz file"), path.open("rb") as file, np.load(file) as archive:
        if any(name.endswith("data.pkl") for name in archive.files):
            hint = "save its tensors with numpy.savez or safetensors"
            raise FileError(f"{path} was pickled by torch.save", hint=hint)
        arrays = {}
        for name in archive.files:
            try:
                member = archive[name]
            except ValueError as error:
                if not _is_pickled(error):
                    raise
                member = _unread(archive.zip, name)  # harmless, unless an input needs it
            if isinstance(member, np.ndarray):
                arrays[name] = member
    if all(array.dtype.hasobject for array in arrays.values()):
        raise FileError(f"{path} holds no arrays of numbers")
    return arrays


def _unread(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as member:
        is_old = np.lib.format.read_magic(member) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        )
        return np.broadcast_to(np.array(None), read(member)[0])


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
        with warnings.catch_warnings(action="ignore"):  # NumPy parses headers as Python source
            yield
    except GradirError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except MemoryError:
        raise FileError(f"{path} is damaged, or too large for this machine's memory") from None
    except Exception as error:  # zipfile, zlib, ast and safetensors each have their own
        if _is_pickled(error):
            hint = "save arrays of numbers with numpy.savez"
            raise FileError(f"{path} holds pickled Python objects", hint=hint) from None
        detail = first_line(error)[:200]
        raise FileError(f"{path} is truncated or damaged, or is not {what} ({detail})") from None
