"""Reads what --data and --validation name: arrays, folders of images, or text."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gradir.ir import Array, Graph, OptionError, Tensor
from gradir.ir.binding import recurrent_states
from gradir.ir.errors import FeedError
from gradir.tools.commands import data, flags, image_data, text_data
from gradir.tools.commands.examples import Examples, data_inputs
from gradir.tools.commands.objective import LABELS, NEXT_TOKEN
from gradir.tools.datasets.classes import Classes
from gradir.tools.datasets.token_inputs import TokenInputs

_OWN_FLAGS = {data.IMAGES: image_data.FLAGS, data.TEXT: text_data.FLAGS}
_COMPARED_ROWS = 64


def configure(parser: ArgumentParser) -> None:
    help = ".npz, .npy or .safetensors files with an array for each input; or a folder of images "
    help += "with a subfolder for each class; or .txt or .jsonl files with an example on each line"
    flags.add_list(parser, "--data", required=True, metavar=data.METAVAR, help=help)
    help = "held-out data to measure after each epoch (default: arrays named like x_val or x_test, "
    help += "or a subfolder val or test)"
    flags.add_list(parser, "--validation", metavar=data.METAVAR, help=help)
    image_data.configure(parser)
    text_data.configure(parser)


def read(objective: Graph, classes: Classes, args: Namespace) -> Examples:
    kind, *others = dict.fromkeys(map(data.kind_of, [*args.data, *args.validation]))
    if others:
        raise OptionError(f"the data must be of one kind, not both {kind} and {others[0]}")
    for owner, names in _OWN_FLAGS.items():
        for name in names:
            if owner != kind and getattr(args, name) is not None:
                flag = f"--{name.replace('_', '-')}"
                raise OptionError(f"{flag} applies only to {owner}, and the data is {kind}")
    paths, held_out = (list(map(Path, items)) for items in (args.data, args.validation))
    if kind == data.IMAGES:
        examples = image_data.read(paths, held_out, objective.inputs, classes, args)
    elif kind == data.TEXT:
        examples = text_data.read(paths, held_out, objective, classes, args)
    else:
        examples = _read_arrays(objective.inputs, args)
    if (count := len(examples.classes.names)) and args.ignore_label not in (None, *range(count)):
        warnings.warn("--ignore-label has no effect: no class has that number", stacklevel=2)
    return examples


def _read_arrays(inputs: Mapping[str, Tensor], args: Namespace) -> Examples:
    pool, held_out = data.split_held_out(data.read_data(args.data, inputs))
    if args.validation:
        held_out = data.read_data(args.validation, inputs)
        held_out = data.split_held_out(held_out)[1] or held_out
    match = _match_tokens if args.loss == NEXT_TOKEN else data.match
    training, validation = match(inputs, pool), match(inputs, held_out) if held_out else None
    return Examples(training, validation, states=recurrent_states(inputs))


def _match_tokens(inputs: Mapping[str, Tensor], pool: Mapping[str, Array]) -> dict[str, Array]:
    """The tokens to predict are the array called labels, and otherwise the ids themselves."""
    has_labels = any(data.is_called(LABELS, key) for key in pool)
    arrays = data.match(inputs if has_labels else data_inputs(inputs), pool)
    ids = arrays[TokenInputs.among(data_inputs(inputs)).ids]
    given, labels = ids[:_COMPARED_ROWS], arrays.setdefault(LABELS, ids)[:_COMPARED_ROWS]
    if labels.shape == given.shape and np.sum(labels[:, :-1] == given[:, 1:]) > np.sum(
        labels == given
    ):
        raise FeedError(
            "the labels are the ids shifted by one, and next-token would shift them again",
            hint="leave them out, or use --loss cross-entropy --class-axis -1",
        )
    return arrays
