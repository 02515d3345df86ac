"""The values of each epoch, and the file that lists them."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gradir.files import require_writable, write_atomically
from gradir.ir.errors import FileError

History: TypeAlias = dict[str, list[Any]]
"""For each name, a float or an array for each epoch."""
_SUFFIXES = (".csv", ".jsonl")


def record_epoch(history: History, epoch: int, values: Mapping[str, Any]) -> None:
    """A value is NaN for the epochs that did not measure it, as before validation was added."""
    for name in {**history, **values}:
        column = history.setdefault(name, [])
        column += [math.nan] * (epoch - len(column)) + [values.get(name, math.nan)]


class HistoryFile:
    """A row for each epoch. Rows are appended, so that another program can follow the file."""

    def __init__(self, path: Path) -> None:
        if path.suffix not in _SUFFIXES:
            hint = f"end it in {' or '.join(_SUFFIXES)}"
            raise FileError(f"cannot write a history to {path}", hint=hint)
        require_writable(path)
        self._path, self._names, self._epochs = path, list[str](), 0

    def update(self, history: History, epochs: int) -> None:
        if list(history) != self._names or not self._path.exists():
            self._names = list(history)
            header = _csv_line(["epoch", *history]) if self._path.suffix == ".csv" else ""
            write_atomically({self._path: (header + self._rows(history, 0, epochs)).encode()})
        else:
            try:
                with self._path.open("ab") as file:
                    file.write(self._rows(history, self._epochs, epochs).encode())
            except OSError as error:
                raise FileError(f"cannot write {self._path}: {error.strerror}") from None
        self._epochs = epochs

    def _rows(self, history: History, start: int, end: int) -> str:
        lines = []
        for epoch in range(start, end):
            values = [
                column[epoch] if epoch < len(column) else math.nan for column in history.values()
            ]
            if self._path.suffix == ".csv":
                lines.append(_csv_line([epoch + 1, *(np.asarray(x).tolist() for x in values)]))
            else:
                row = dict(zip(history, map(_as_json, values), strict=True))
                lines.append(json.dumps({"epoch": epoch + 1, **row}) + "\n")
        return "".join(lines)


def _csv_line(cells: list[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _as_json(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so they become null."""
    return np.where(np.isfinite(value), value, np.array(None)).tolist()
