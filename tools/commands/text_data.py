"""Reads the files of text that a command is given, as its flags say."""

from __future__ import annotations

import re
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from gradir.ir import Graph, OptionError, Tensor
from gradir.ir.errors import FeedError, FileError
from gradir.tools.commands import flags
from gradir.tools.commands.examples import Examples, data_inputs
from gradir.tools.commands.objective import LABELS, NEXT_TOKEN, NO_LABEL, TARGET
from gradir.tools.datasets.classes import Classes
from gradir.tools.datasets.labels import class_indices, has_named_classes, numbers
from gradir.tools.datasets.lines import Fields, Line, read_lines
from gradir.tools.datasets.sidecars import choose_file, find_beside, read_settings
from gradir.tools.datasets.texts import Texts
from gradir.tools.datasets.token_inputs import TokenInputs
from gradir.tools.datasets.tokenizing import Tokenizer

FLAGS = ("tokenizer", "max_length", "text_field", "label_field")
_USUAL_LENGTH = 512
_NEXT_TOKEN_BATCH_SIZE = 8  # the logits of one long line take 100 MB
_POSITION_TABLE = re.compile(r"\b(wpe|position_embeddings?|embed_positions)\.weight$")


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    help = "the model's tokenizer.json (default: the one beside it)"
    add("--tokenizer", type=Path, metavar="FILE", help=help)
    help = f"the most tokens in a sequence (default: {_USUAL_LENGTH}, or the model's limit)"
    add("--max-length", type=flags.at_least(2), metavar="N", help=help)
    help = "in .jsonl, the field of the text, or those of a pair (default: text)"
    add("--text-field", nargs="+", metavar="NAME", help=help)
    add("--label-field", metavar="NAME", help="in .jsonl, the field of the label (default: label)")


def read(
    files: Sequence[Path],
    held_out: Sequence[Path],
    objective: Graph,
    classes: Classes,
    args: Namespace,
) -> Examples:
    inputs = data_inputs(objective.inputs)
    config = read_settings(find_beside(args.model, "config.json"))
    tokenizer = _tokenizer(objective, inputs, config, args)
    pad_id = config["pad_token_id"] if _is_index(config.get("pad_token_id")) else tokenizer.pad_id
    answer = _answer(objective.inputs, args)
    lines = _read_lines(files, answer is not None, args)
    is_named = answer == LABELS and has_named_classes(lines)
    classes = classes.named(line.label for line in lines) if is_named else Classes(classes.count)

    def dataset(lines: Sequence[Line], paths: Sequence[Path]) -> Texts:
        if answer == TARGET:
            columns = {TARGET: numbers(lines, objective.inputs[TARGET])}
        else:
            columns = {LABELS: class_indices(lines, classes, args.ignore_label)} if answer else {}
        if args.loss != NEXT_TOKEN:
            return Texts(tokenizer.truncated(lines), inputs, pad_id, columns)
        if not (windows := tokenizer.windows(lines)):
            raise FileError(f"{_listed(paths)} has no line of two or more tokens")
        ignored = NO_LABEL if args.ignore_label is None else args.ignore_label
        return Texts(windows, inputs, pad_id, columns, (LABELS, ignored))

    training, validation = dataset(lines, files), None
    if held_out:
        held_lines = _read_lines(held_out, answer is not None, args)
        if answer == LABELS:
            has_named_classes([lines[0], *held_lines])
        validation = dataset(held_lines, held_out)
    summary = f"{len(training)} sequences, of {training.token_count} tokens in all"
    batch_size = _NEXT_TOKEN_BATCH_SIZE if args.loss == NEXT_TOKEN else None
    return Examples(training, validation, summary, classes, batch_size)


def _answer(inputs: Mapping[str, Tensor], args: Namespace) -> str | None:
    """The input that takes each line's label, if there is one."""
    answer = None if args.loss == NEXT_TOKEN else next(iter(inputs.keys() & {LABELS, TARGET}), None)
    if answer == LABELS and inputs[LABELS].ndim != 1:
        cause = f"a line has one label, and the loss needs {inputs[LABELS].type}"
        raise FeedError(cause, hint="for a language model, use --loss next-token")
    if args.label_field and not answer:
        raise OptionError(f"--label-field does not apply: --loss {args.loss} reads no labels")
    return answer


def _read_lines(paths: Sequence[Path], need_labels: bool, args: Namespace) -> list[Line]:
    if len(args.text_field or ()) > 2:
        raise OptionError("--text-field takes one field, or the two of a pair")
    if args.text_field and all(path.suffix.lower() == ".txt" for path in paths):
        warnings.warn(f"--text-field has no effect on {_listed(paths)}", stacklevel=2)
    fields = Fields(args.text_field or (), args.label_field)
    lines = [line for path in paths for line in read_lines(path, fields, need_labels=need_labels)]
    if not lines:
        raise FileError(f"{_listed(paths)} holds no text")
    return lines


def _tokenizer(
    objective: Graph, inputs: Mapping[str, Tensor], config: Mapping[str, Any], args: Namespace
) -> Tokenizer:
    names = TokenInputs.among(inputs)
    for name in sorted(inputs.keys() - set(astuple(names))):
        cause = f"text gives no value for input {name!r} ({inputs[name].type})"
        raise FeedError(cause, hint="give the data as arrays, with one for each input")
    if not (path := choose_file(args.tokenizer, args.model, "tokenizer.json")):
        raise OptionError("text needs a tokenizer", hint="give --tokenizer tokenizer.json")
    if names.mask is None and args.loss != NEXT_TOKEN:
        warnings.warn("the model takes no attention mask, so it sees the padding", stacklevel=2)
    fixed = inputs[names.ids].shape[1]
    limit = fixed if isinstance(fixed, int) else _most_positions(objective, config)
    if limit and (args.max_length or 0) > limit:
        raise OptionError(f"--max-length is {args.max_length}, but the model takes {limit} tokens")
    usual = fixed if isinstance(fixed, int) else min(limit or _USUAL_LENGTH, _USUAL_LENGTH)
    if usual < 2:
        hint = "export it with a dynamic or longer sequence axis"
        raise FeedError(f"input {names.ids!r} takes only one token at a time", hint=hint)
    return Tokenizer(path, args.max_length or usual)


def _most_positions(model: Graph, config: Mapping[str, Any]) -> int | None:
    """By the model's table of positions, or by its config.json."""
    tables = (x for name, x in model.state.items() if _POSITION_TABLE.search(name) and x.ndim == 2)
    stated = [config.get("max_position_embeddings"), config.get("n_positions")]
    return min((n for n in [*map(len, tables), *stated] if _is_index(n) and n), default=None)


def _is_index(value: object) -> bool:
    return isinstance(value, int) and value >= 0


def _listed(paths: Sequence[Path]) -> str:
    return " and ".join(map(str, paths))
