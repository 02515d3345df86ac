"""Reads the data files that a command is given, and finds each input's array in them."""

from __future__ import annotations

import errno
import math
import os
import re
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence, Set
from pathlib import Path

import numpy as np

from gradir.ir import Array, Graph, Tensor
from gradir.ir.binding import bind
from gradir.ir.caches import cache_inputs
from gradir.ir.errors import FeedError, FileError, OptionError, suggest
from gradir.runtime.arrays import read_arrays
from gradir.tools.commands import flags
from gradir.tools.commands.fitting import fit, fits, holds_numbers
from gradir.tools.commands.objective import LABELS, TARGET
from gradir.tools.commands.sizes import example_sizes
from gradir.tools.datasets.folders import HELD_OUT, TRAINING
from gradir.tools.datasets.lines import SUFFIXES as TEXT_SUFFIXES

METAVAR = "[INPUT=]FILE[:ARRAY]"
ARRAYS, IMAGES, TEXT = "arrays", "a folder of images", "text"
_SAMPLED_ROWS = 2**16
_MOST_RANDOM_NUMBERS = 2**31
_QUESTIONS = {"x", "input", "inputs", "image", "images", "data", "features"}
_ANSWERS = {"y", "label", "labels", "target", "targets"}


def add_data(parser: ArgumentParser) -> None:
    help = ".npz, .npy or .safetensors files with an array for each input (default: random numbers)"
    flags.add_list(parser, "--data", metavar=METAVAR, help=help)


def kind_of(item: str) -> str:
    """What an argument of --data names."""
    if os.path.isdir(item):
        return IMAGES
    if not (path := _parse(item)[1]).exists():
        raise FileError(f"cannot read {path}: {os.strerror(errno.ENOENT)}")
    if path.suffix.lower() not in TEXT_SUFFIXES:
        return ARRAYS
    if path != Path(item):
        hint = "fields are chosen with --text-field and --label-field"
        raise OptionError(f"{path} is text, so it is given by its path alone", hint=hint)
    return TEXT


def read_feeds(graph: Graph, args: Namespace) -> dict[str, Array]:
    """One set of inputs: those of --data, or else random ones of the sizes that --size gives."""
    for item in args.data:
        if (kind := kind_of(item)) != ARRAYS:
            cause = f"{item} is {kind}, which only train reads"
            raise FileError(cause, hint="save the model's inputs with numpy.savez")
    if args.data:
        return match(graph.inputs, read_data(args.data, graph.inputs))
    sizes = example_sizes(graph, dict(args.size), batch=2, takes_data=True)
    generator = np.random.default_rng(0)
    feeds = {}
    for name, tensor in graph.inputs.items():
        shape = [int(size) for size in tensor.type.with_sizes(sizes).shape]
        if math.prod(shape) > _MOST_RANDOM_NUMBERS:
            raise FeedError(f"input {name!r} of shape {tuple(shape)} is too large to make up")
        if "mask" in name:
            values = np.ones(shape)
        else:  # 0 and 1 are valid as nearly any index or label
            draw = generator.normal if tensor.type.is_float else generator.integers
            values = np.asarray(draw(0, 1 if tensor.type.is_float else 2, shape))
        feeds[name] = values.astype(tensor.dtype)
    return feeds


def data_paths(items: Sequence[str]) -> list[Path]:
    return [_parse(item)[1] for item in items]


def read_data(items: Sequence[str], inputs: Mapping[str, Tensor]) -> dict[str, Array]:
    """The arrays of all files, by the input that they were given for or else their own names."""
    pool: dict[str, Array] = {}
    files = {path: read_arrays(path) for path in dict.fromkeys(data_paths(items))}
    for item in items:
        wanted, path, key = _parse(item)
        arrays = {name or path.stem: array for name, array in files[path].items()}
        if key and key not in arrays:
            raise FeedError(f"{path} has no array {key!r}", hint=suggest(key, arrays))
        arrays = {key: arrays[key]} if key else arrays
        if wanted and wanted not in inputs:
            raise FeedError(f"there is no input named {wanted!r}", hint=suggest(wanted, inputs))
        if wanted and len(arrays) != 1:
            raise FeedError(f"{path} holds {_listed(arrays)}", hint=f"choose one: {item}:ARRAY")
        for name, array in arrays.items():
            if pool.setdefault(wanted or name, array) is not array:
                hint = "choose with --data INPUT=FILE:ARRAY"
                raise FeedError(f"two of the data's arrays are named {wanted or name!r}", hint=hint)
    return pool


def split_held_out(pool: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """Tell `x_train` from `x_val`, or else from `x_test`. The second part may be empty."""

    def marked(words: Set[str]) -> dict[str, Array]:
        return {name: array for name, array in pool.items() if words & _words(name)}

    parts = [marked(words) for words in HELD_OUT]
    training = {k: array for k, array in pool.items() if not any(k in part for part in parts)}
    if not marked(TRAINING) and len(training) < max(map(len, parts)):
        return dict(pool), {}
    return training, next(filter(None, parts), {})


def match(inputs: Mapping[str, Tensor], pool: Mapping[str, Array]) -> dict[str, Array]:
    """Pair inputs with arrays by name, then by customary names, then by what alone fits."""
    if (caches := cache_inputs(inputs)) and pool.keys().isdisjoint(caches):
        others = {name: x for name, x in inputs.items() if name not in caches}
        return bind(inputs, match(others, pool))[0]  # which adds them, empty
    keys = {name: name for name in inputs if name in pool}
    for is_candidate in (_has_the_name, _has_a_customary_name, _has_the_type):
        while True:
            free = [key for key in pool if key not in keys.values()]
            options = {
                name: [key for key in free if is_candidate(name, inputs, key, pool[key])]
                for name in inputs
                if name not in keys
            }
            sure = [(name, found[0]) for name, found in options.items() if len(found) == 1]
            sure = [pair for pair in sure if sum(key == pair[1] for _, key in sure) == 1]
            if not sure:
                break
            keys |= sure
            if is_candidate is _has_the_type:
                _check_rivals(sure, {key: pool[key] for key in free})
    for name, found in options.items():
        if len(options) == len(free) == 1:  # the last of each: say why it does not fit
            keys[name] = free[0]
            continue
        cause = "several arrays fit" if len(found) > 1 else "no array is clearly meant for"
        raise FeedError(
            f"{cause} input {name!r} ({inputs[name].type}); the data has {_listed(pool)}",
            hint=f"choose with {name}=FILE:ARRAY",
        )
    return {
        name: fit(name, tensor, keys[name], pool[keys[name]]) for name, tensor in inputs.items()
    }


def is_called(name: str, key: str) -> bool:
    """Whether an array has this name, apart from its spelling and from words such as train."""
    return _words(name) == _words(key).difference(TRAINING, *HELD_OUT)


def _check_rivals(pairs: Sequence[tuple[str, str]], pool: Mapping[str, Array]) -> None:
    """Labels that are text fit nothing, so another column may be the only one that fits."""
    for name, key in pairs:
        for rival, array in pool.items():
            is_column = array.shape[:1] == pool[key].shape[:1] and not holds_numbers(array)
            if not (is_column and name in (LABELS, TARGET)):
                continue
            choice = f"say {name}=FILE:{key}"
            if _may_be_classes(array):
                cause = f"{rival!r} may be meant for input {name!r}, but it holds no numbers"
                raise FeedError(
                    cause, hint=f"number its classes from 0, or to use {key!r}, {choice}"
                )
            cause = f"input {name!r} is taken from {key!r}, since {rival!r} holds no numbers"
            warnings.warn(f"{cause}; if that is meant, {choice}", stacklevel=2)


def _may_be_classes(column: Array) -> bool:
    """Unless its entries all differ, as the names of files do. Pickled ones are never read."""
    sample = np.atleast_1d(column)[:_SAMPLED_ROWS]
    return column.dtype.hasobject or len(np.unique(sample, axis=0)) < len(sample)


def _has_the_name(name: str, inputs: Mapping[str, Tensor], key: str, array: Array) -> bool:
    return is_called(name, key)


def _has_a_customary_name(name: str, inputs: Mapping[str, Tensor], key: str, array: Array) -> bool:
    words = _words(key).difference(TRAINING, *HELD_OUT)
    if name in (LABELS, TARGET):
        return bool(words) and words <= _ANSWERS
    return bool(words) and words <= _QUESTIONS and len(inputs.keys() - {LABELS, TARGET}) == 1


def _has_the_type(name: str, inputs: Mapping[str, Tensor], key: str, array: Array) -> bool:
    return fits(name, inputs[name], array)


def _words(name: str) -> set[str]:
    """Of `X_train`, `trainX` or `train-images`."""
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _parse(item: str) -> tuple[str, Path, str]:
    """The input, file and array that an argument names. Any of them may contain `=` or `:`."""
    starts = [0, *(found.end() for found in re.finditer("=", item))]
    ends = [len(item), *(found.start() for found in re.finditer(":", item))]
    cuts = [(start, end) for start in starts for end in ends if os.path.isfile(item[start:end])]
    start, end = cuts[0] if cuts else (starts[-1], len(item))
    return item[: max(start - 1, 0)], Path(item[start:end]), item[end + 1 :]


def _listed(arrays: Mapping[str, Array]) -> str:
    shown = [f"{name!r} {array.dtype.name}{list(array.shape)}" for name, array in arrays.items()]
    return ", ".join(shown[:8]) + (", ..." if len(shown) > 8 else "")
