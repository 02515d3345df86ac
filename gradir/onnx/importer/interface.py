"""The inputs of an imported model, and what a file of gradir's own says about its state."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import safetensors
from onnx import ModelProto, TensorProto, ValueInfoProto

from gradir.ir import Array, Dim, TensorType, as_dim
from gradir.ir.arrays import frozen_copy
from gradir.ir.binding import conform
from gradir.ir.dims import data_dependent_dim, names_in
from gradir.ir.errors import FeedError, FileError
from gradir.onnx import conventions, limits
from gradir.onnx.importer.weights import Kind, Weight
from gradir.onnx.reading import element_type
from gradir.tensor_files import map_safetensors

_NOT_NAMES = {"", "?", "-1", "None", "none", "null"}  # exporters write these for unrelated sizes
_CACHE = re.compile(r"past(_key_values?|_keys?|_values?)?([._](\d|self)|$)")


def input_type(info: ValueInfoProto) -> TensorType:
    """An axis without a size or a name is named after its place, as in `image_0`."""
    label = f"input {info.name!r}"
    if not info.type.HasField("tensor_type"):
        raise FileError(f"{label} is not a tensor; sequences, maps and optionals are not supported")
    tensor_type = info.type.tensor_type
    if not tensor_type.HasField("shape") or len(tensor_type.shape.dim) > limits.MAX_RANK:
        raise FileError(f"{label} has no known rank", hint="declare its shape; sizes may be names")
    if tensor_type.elem_type == TensorProto.BFLOAT16:
        raise FileError(f"{label} has the element type bfloat16, which only inner tensors may have")
    shape: list[Dim] = []
    for axis, dim in enumerate(tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            is_named = dim.dim_param not in _NOT_NAMES
            shape.append(as_dim(dim.dim_param if is_named else f"{info.name}_{axis}"))
    return TensorType(element_type(tensor_type.elem_type, label), tuple(shape))


def input_types(infos: Sequence[ValueInfoProto]) -> dict[str, TensorType]:
    """The length of a key-value cache is a size that may be 0.

    A cache is known by its name, and by having one size that the other inputs do not tell.
    """
    types = {info.name: input_type(info) for info in infos}
    caches = [name for name, type in types.items() if _CACHE.match(name) and type.ndim >= 3]
    told = names_in(d for name, type in types.items() if name not in caches for d in type.shape)
    for name in caches:
        if len(own := names_in(types[name].shape) - told) == 1:
            text = own.pop().text
            types[name] = types[name].with_sizes({text: data_dependent_dim(text)})
    return types


def declared_state(model: ModelProto) -> dict[str, Kind] | None:
    """The parameters and other state of a file that gradir wrote. None for any other file."""
    properties = {entry.key: entry.value for entry in model.metadata_props}
    if conventions.FORMAT_KEY not in properties:
        return None
    _check_format(properties[conventions.FORMAT_KEY], "the model")
    kinds: dict[str, Kind] = {}
    for key, kind in (
        (conventions.PARAMETERS_KEY, Kind.PARAMETER),
        (conventions.STATE_KEY, Kind.STATE),
    ):
        try:
            names = json.loads(properties.get(key, ""))
        except (ValueError, RecursionError):
            names = None
        if not _are_names(names):
            raise FileError(f"the metadata {key} is damaged")
        kinds |= dict.fromkeys(names, kind)
    return kinds


def as_declared(
    model: ModelProto, kinds: Mapping[str, Kind], weights: Mapping[str, Weight]
) -> dict[str, Weight]:
    """The arrays of a file that gradir wrote, with the kinds, names and order that they had."""
    aliases = _notes(model, conventions.ALIASES_KEY)
    guesses = _notes(model, conventions.GUESSES_KEY)
    return {
        name: replace(
            weights[name],
            kind=kinds.get(name, Kind.CONSTANT),
            aliases=tuple(aliases.get(name, ())),
            guess="; ".join(guesses.get(name, ())),
        )
        for name in {**kinds, **weights}
        if name in weights
    }


def _notes(model: ModelProto, key: str) -> Mapping[str, list[str]]:
    try:
        notes = json.loads(next((e.value for e in model.metadata_props if e.key == key), "{}"))
    except (ValueError, RecursionError):
        notes = None
    if not isinstance(notes, dict) or not all(map(_are_names, notes.values())):
        raise FileError(f"the metadata {key} is damaged")
    return notes


def _are_names(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def read_state(path: Path, inputs: Sequence[ValueInfoProto]) -> Mapping[str, Array]:
    """The initial values of a training step's state, from the file beside it."""
    if not path.is_file():
        raise FileError(
            f"it is a training step, and its state file {path} is missing",
            hint="copy the two files together",
        )
    try:
        arrays, metadata = map_safetensors(path)
        _check_format(metadata.get(conventions.FORMAT_KEY, "1"), str(path))
        if missing := {info.name for info in inputs}.difference(arrays):
            raise FileError(f"{path} belongs to another model: it lacks {min(missing)!r}")
        return {
            info.name: frozen_copy(conform(repr(info.name), arrays[info.name], input_type(info)))
            for info in inputs
        }
    except FeedError as error:
        raise FileError(f"{path} belongs to another model: {error.cause}") from None
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise FileError(f"its state file {path} is damaged: {error}") from None


def _check_format(version: str, label: str) -> None:
    if version not in map(str, range(1, conventions.FORMAT_VERSION + 1)):
        raise FileError(
            f"{label} has the format version {version:.20}, "
            f"and this gradir reads up to version {conventions.FORMAT_VERSION}",
            hint="upgrade gradir",
        )
