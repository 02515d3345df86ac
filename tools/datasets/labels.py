"""Turns the labels of lines into arrays."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np

from gradir.ir import Array, Tensor, product
from gradir.ir.errors import FeedError
from gradir.tools.datasets.classes import Classes
from gradir.tools.datasets.lines import Line


def has_named_classes(lines: Sequence[Line]) -> bool:
    """Whether the labels are names, and not indices. All must be of the first one's kind."""
    are_names = isinstance(lines[0].label, str)
    for line in lines:
        if line.label == "":
            raise FeedError(f"{line.place} has an empty label")
        if are_names != isinstance(line.label, str):
            like = f"{_shown(lines[0])}, as on {lines[0].place}"
            raise FeedError(
                f"{line.place}: the label {_shown(line)} is of another kind than {like}"
            )
    return are_names


def class_indices(lines: Sequence[Line], classes: Classes, ignored: int | None) -> Array:
    if isinstance(lines[0].label, str):
        return np.array(classes.indices(line.label for line in lines), np.int64)
    valid = range(classes.count or 2**63)
    for line in lines:
        if not isinstance(line.label, int | float) or line.label % 1 != 0:
            hint = "for numbers to predict, use --loss mse"
            cause = f"{line.place}: the label {_shown(line)} is not the name or index of a class"
            raise FeedError(cause, hint=hint)
        if int(line.label) not in valid and line.label != ignored:
            hint = "classes are numbered from 0; see also --head and --ignore-label"
            cause = f"the label {_shown(line)} is outside the range of the {classes.count} classes"
            raise FeedError(f"{line.place}: {cause}", hint=hint)
    return np.array([line.label for line in lines], np.int64)


def numbers(lines: Sequence[Line], target: Tensor) -> Array:
    """For a regression: each label is a number, or a list of them."""
    rows = []
    for line in lines:
        values = line.label if isinstance(line.label, list) else [line.label]
        are_numbers = all(isinstance(x, int | float) and abs(x) < np.inf for x in values)
        if not (are_numbers and target.ndim and len(values) == product(target.shape[1:])):
            cause = f"the label {_shown(line)} does not fit the prediction {target.type}"
            raise FeedError(f"{line.place}: {cause}")
        rows.append(values)
    return np.array(rows, float).reshape(len(rows), *map(int, target.shape[1:]))


def _shown(line: Line) -> str:
    return json.dumps(line.label, ensure_ascii=False)[:40]
