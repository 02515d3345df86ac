"""Checkpoints: a session's state as safetensors, with a format version and a checksum."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from gradir.files import PathLike, write_atomically
from gradir.ir import FLOAT16, FLOAT32, Array, Graph, TensorType
from gradir.ir.errors import FileError
from gradir.ir.types import type_of_array
from gradir.ops.random import COUNTER, SEED
from gradir.passes.training import is_training_step
from gradir.runtime.arrays import read_safetensors
from gradir.runtime.session import Session

VERSION = 1
_VERSION_KEY = "gradir.checkpoint"
_RUN_KEY = "gradir.run"
_CHECKSUM_KEY = "gradir.crc32"


@dataclass(frozen=True)
class Checkpoint:
    state: Mapping[str, Array]
    run: str = ""
    """Where the training loop stood, as JSON. Empty if the loop did not write the checkpoint."""

    def write(self, path: Path) -> None:
        metadata = {_VERSION_KEY: str(VERSION), _RUN_KEY: self.run, _CHECKSUM_KEY: self._checksum()}
        write_atomically({path: safetensors.numpy.save(dict(self.state), metadata)})

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        state, metadata = read_safetensors(path)
        if _VERSION_KEY not in metadata:
            raise FileError(f"{path} holds arrays, but is not a gradir checkpoint")
        if metadata[_VERSION_KEY] != str(VERSION):
            raise FileError(
                f"{path} is a checkpoint of format {metadata[_VERSION_KEY]!r}, not {VERSION}",
                hint="a newer gradir may read it",
            )
        checkpoint = cls({k: x.copy() for k, x in state.items()}, metadata.get(_RUN_KEY, ""))
        if checkpoint._checksum() != metadata.get(_CHECKSUM_KEY):
            raise FileError(f"{path} is damaged: its checksum does not match its content")
        return checkpoint

    def require_fit(self, graph: Graph, path: Path) -> None:
        """Only a graph that trains must account for all of the state, moments included."""
        foreign = f"{path} belongs to another model or optimizer"
        for name, tensor in graph.variables.items():
            if name in (SEED, COUNTER) and name not in self.state:
                continue  # imported random ops had no state in release 0.1
            if name not in self.state:
                raise FileError(f"{foreign}: it has no {name!r}")
            if not _fits(found := type_of_array(self.state[name]), tensor.type):
                raise FileError(f"{foreign}: its {name!r} is {found}, not {tensor.type}")
        if is_training_step(graph):
            # Release 0.1 trained PyTorch's buffers, and so saved moments for them.
            untrained = graph.variables.keys() - graph.parameters.keys() - graph.updates.keys()
            for name in sorted(self.state.keys() - graph.variables.keys()):
                if name.rpartition(".")[0] not in untrained:
                    raise FileError(f"{foreign}: it has {name!r}, which this one lacks")

    def _checksum(self) -> str:
        crc = zlib.crc32(self.run.encode())
        for name, array in sorted(self.state.items()):
            crc = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), crc)
            crc = zlib.crc32(array.tobytes(), crc)
        return f"{crc:08x}"


def _fits(found: TensorType, wanted: TensorType) -> bool:
    """A float16 weight is float32 in a training step, except in those of release 0.1."""
    is_master = {found.dtype, wanted.dtype} == {FLOAT16, FLOAT32}
    return found.shape == wanted.shape and (is_master or found.dtype == wanted.dtype)


def save_checkpoint(session: Session, path: PathLike) -> None:
    """Write all of the session's state. The file is replaced whole or not at all."""
    Checkpoint(session.state).write(Path(path))


def load_checkpoint(session: Session, path: PathLike) -> None:
    """Restore a session's state. An inference session takes the part that it has."""
    checkpoint = Checkpoint.read(Path(path))
    checkpoint.require_fit(session.graph, Path(path))
    session.load_state(checkpoint.state)
