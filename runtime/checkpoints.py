"""Checkpoints: a session's state as safetensors, with a format version and a checksum."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gradir.files import PathLike, write_atomically
from gradir.ir import FLOAT16, FLOAT32, Array, Graph
from gradir.ir.arrays import blocks, have_equal_bytes, release
from gradir.ir.errors import FileError
from gradir.ir.types import type_of_array
from gradir.ops.random import SEED
from gradir.passes.training import is_training_step
from gradir.runtime.arrays import read_safetensors
from gradir.runtime.migration import from_format_1
from gradir.runtime.session import Session
from gradir.tensor_files import safetensors_writer

VERSION = 2
_VERSION_KEY, _CHECKSUM_KEY = "gradir.checkpoint", "gradir.crc32"
_RUN_KEY, _FROZEN_KEY, _SIZES_KEY = "gradir.run", "gradir.frozen", "gradir.sizes"
_CHECKED_KEYS = {"1": [_RUN_KEY], "2": [_RUN_KEY, _FROZEN_KEY, _SIZES_KEY]}
_RUN_ARRAY = "gradir.run/"


@dataclass(frozen=True)
class Checkpoint:
    state: Mapping[str, Array]
    frozen: Mapping[str, str] = field(default_factory=dict)
    """The digest of each state tensor that is left out."""
    sizes: str = ""
    """The input sizes that the session has met, which decide its plans and so its rounding."""
    run: Mapping[str, Any] = field(default_factory=dict)
    """Where the training loop stood, as JSON values and arrays. Empty if it was not the writer."""

    def write(self, path: Path) -> str:
        """Stream it out, and return its checksum."""
        arrays: dict[str, Array] = {}  # the library limits the size of the metadata

        def refer_to(array: Array) -> dict[str, int]:
            arrays[f"{_RUN_ARRAY}{len(arrays)}"] = np.asarray(array)
            return {_RUN_ARRAY: len(arrays) - 1}

        metadata = {
            _VERSION_KEY: str(VERSION),
            _RUN_KEY: json.dumps(self.run, default=refer_to),
            _FROZEN_KEY: json.dumps(self.frozen),
            _SIZES_KEY: self.sizes,
        }
        tensors = {**self.state, **arrays}
        metadata[_CHECKSUM_KEY] = _checksum(tensors, metadata)
        write_atomically({path: safetensors_writer(tensors, metadata)})
        for array in tensors.values():
            release(array)
        return metadata[_CHECKSUM_KEY]

    @classmethod
    def read(cls, path: Path, graph: Graph | None = None) -> Checkpoint:
        """Map it in. State of an older format is brought up to date for `graph`."""
        state, metadata = _read_verified(path)
        if metadata[_VERSION_KEY] == "1":
            state, run = from_format_1(state, metadata.get(_RUN_KEY, ""), graph)
            return cls(state, run=run)

        def resolve(entry: dict[str, Any]) -> Any:
            if entry.keys() != {_RUN_ARRAY}:
                return entry
            return state.pop(f"{_RUN_ARRAY}{entry[_RUN_ARRAY]}").copy()

        run = json.loads(metadata[_RUN_KEY], object_hook=resolve)
        return cls(state, json.loads(metadata[_FROZEN_KEY]), metadata[_SIZES_KEY], run)

    def require_fit(self, graph: Graph, path: Path) -> None:
        """Only a graph that trains must account for all of the state, moments included."""
        foreign = f"{path} belongs to another model or optimizer"
        for name, tensor in graph.variables.items():
            if name not in self.state and name not in self.frozen:
                raise FileError(f"{foreign}: it has no {name!r}")
            found = type_of_array(self.state[name]) if name in self.state else tensor.type
            # A float16 weight is float32 in a training step.
            is_master = {found.dtype, tensor.dtype} == {FLOAT16, FLOAT32}
            if found.shape != tensor.shape or not (is_master or found.dtype == tensor.dtype):
                raise FileError(f"{foreign}: its {name!r} is {found}, not {tensor.type}")
        unknown = {*self.state, *self.frozen} - graph.variables.keys()
        if unknown and is_training_step(graph):
            raise FileError(f"{foreign}: it has {min(unknown)!r}, which this one lacks")

    def require_frozen(self, digests: Digests, path: Path) -> None:
        """The state that it leaves out must be the session's already."""
        for name, digest in self.frozen.items():
            if name in digests and digests[name] != digest:
                raise FileError(
                    f"{path} was trained with other values of {name!r}, which it does not hold",
                    hint="start from the model that its run started from",
                )

    def restore(self, session: Session) -> None:
        """Frozen state that the session has already stays, and so do its compiled plans."""
        graph, changed = session.graph, {}
        for name in graph.variables.keys() & self.state.keys():
            old, new = graph.state[name], self.state[name]
            if name in graph.updates:
                changed[name] = new
            elif old.dtype != new.dtype or not have_equal_bytes(old, new):
                changed[name] = new.copy()  # or the session would depend on the file
                release(new)
        session.load_state(changed)


class Digests(Mapping[str, str]):
    """The digest of each array, computed when it is first asked for."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays, self._known = arrays, dict[str, str]()

    def __getitem__(self, name: str) -> str:
        if name not in self._known:
            array = self._arrays[name]
            digest = hashlib.sha256(json.dumps([array.dtype.name, array.shape]).encode())
            for block in blocks(array):
                digest.update(block.view(np.uint8).data)
            self._known[name] = digest.hexdigest()
        return self._known[name]

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def frozen_names(graph: Graph) -> list[str]:
    """The state that a checkpoint may leave out. The random seed belongs with its counter."""
    return [name for name in graph.variables if name not in graph.updates and name != SEED]


def without(state: Mapping[str, Array], names: Container[str]) -> dict[str, Array]:
    return {name: array for name, array in state.items() if name not in names}


def checksum_of(path: Path) -> str:
    """That of a checkpoint which is whole."""
    return _read_verified(path)[1][_CHECKSUM_KEY]


def save_checkpoint(session: Session, path: PathLike, *, save_frozen: bool = True) -> None:
    """Write the session's state. The file is replaced whole or not at all.

    Without `save_frozen`, it holds only the state that changes, and digests of the rest.
    """
    with session._lock:
        session._settle()
        state = session._views()
        digests = Digests({k: state[k] for k in frozen_names(session.graph) if not save_frozen})
        Checkpoint(without(state, digests), dict(digests), session._size_history).write(Path(path))


def load_checkpoint(session: Session, path: PathLike) -> None:
    """Restore a session's state. An inference session takes the part that it has."""
    path = Path(path)
    with session._lock:
        session._settle()
        checkpoint = Checkpoint.read(path, session.graph)
        checkpoint.require_fit(session.graph, path)
        if checkpoint.frozen:
            checkpoint.require_frozen(Digests(session._views()), path)
        checkpoint.restore(session)
        if checkpoint.sizes and is_training_step(session.graph):
            session._size_history = checkpoint.sizes


def _read_verified(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    tensors, metadata = read_safetensors(path)
    if _VERSION_KEY not in metadata:
        raise FileError(f"{path} holds arrays, but is not a gradir checkpoint")
    if metadata[_VERSION_KEY] not in _CHECKED_KEYS:
        raise FileError(
            f"{path} is a checkpoint of format {metadata[_VERSION_KEY]!r}, not 1 or {VERSION}",
            hint="a newer gradir may read it",
        )
    is_complete = metadata.keys() >= {*_CHECKED_KEYS[metadata[_VERSION_KEY]], _CHECKSUM_KEY}
    if not is_complete or _checksum(tensors, metadata) != metadata[_CHECKSUM_KEY]:
        raise FileError(f"{path} is damaged: its checksum does not match its content")
    return tensors, metadata


def _checksum(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    crc = zlib.crc32(
        "".join(metadata[key] for key in _CHECKED_KEYS[metadata[_VERSION_KEY]]).encode()
    )
    for name, array in sorted(tensors.items()):
        crc = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), crc)
        for block in blocks(array):
            crc = zlib.crc32(block.view(np.uint8).data, crc)
    return f"{crc:08x}"
