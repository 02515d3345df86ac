"""Reads the examples in .txt and .jsonl files, one from each line that is not blank."""

from __future__ import annotations

import io
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gradir.ir.errors import FileError, first_line, suggest

SUFFIXES = (".txt", ".jsonl", ".ndjson")
_TEXT_FIELDS = [
    ("text", "text_pair"),
    ("text",),
    ("prompt", "completion"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
]
_LABEL_FIELDS = ("label", "labels", "target", "class", "category")


class Line(NamedTuple):
    place: str
    """The file and the line's number, for messages."""
    texts: tuple[str, ...]
    """One text, or a pair."""
    label: Any = None


@dataclass(frozen=True)
class Fields:
    """The fields of a .jsonl file that hold the text and the label. By default, the usual ones."""

    texts: Sequence[str] = ()
    label: str | None = None

    def completed(self, first: Mapping[str, Any], place: str, *, need_label: bool) -> Fields:
        """With the defaults filled in from a file's first object."""
        label = self.label or next((name for name in _LABEL_FIELDS if name in first), None)
        listed = ", ".join(map(repr, first)) or "none"
        if need_label and label is None:
            hint = f"name it with --label-field; the fields are {listed}"
            raise FileError(f"{place} has no field called 'label'", hint=hint)
        strings = [key for key, value in first.items() if isinstance(value, str) and key != label]
        strings = ["text"] if "text" in first else strings
        texts = self.texts or _usual_fields(first) or (strings if len(strings) == 1 else ())
        if not texts:
            hint = f"name it with --text-field; the fields are {listed}"
            raise FileError(f"{place} has no field called 'text'", hint=hint)
        return Fields(texts, label if need_label else None)


def read_lines(path: Path, fields: Fields, *, need_labels: bool) -> Iterator[Line]:
    if path.suffix.lower() != ".txt":
        return _read_objects(path, fields, need_labels)
    if need_labels:
        hint = 'use --loss next-token, or .jsonl with lines like {"text": "...", "label": "..."}'
        raise FileError(f"{path} is plain text, which has no labels", hint=hint)
    return (Line(place, (line,)) for place, line in _filled_lines(path))


def _read_objects(path: Path, given: Fields, need_labels: bool) -> Iterator[Line]:
    fields = None
    for place, line in _filled_lines(path):
        record = _parse(line, place)
        fields = fields or given.completed(record, place, need_label=need_labels)
        names = given.texts or _usual_fields(record) or fields.texts  # only some may be pairs
        label = _field(record, fields.label, place) if fields.label else None
        if isinstance(label, str):
            label = unicodedata.normalize("NFC", label.strip())
        yield Line(place, tuple(_text(record, name, place) for name in names), label)


def _usual_fields(record: Mapping[str, Any]) -> Sequence[str]:
    filled = {name for name, value in record.items() if value is not None}
    return next((names for names in _TEXT_FIELDS if filled.issuperset(names)), ())


def _parse(line: str, place: str) -> Mapping[str, Any]:
    hint = 'each line holds one whole object, such as {"text": "..."}'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{place} is not valid JSON: {error.msg} at column {error.colno}"
        raise FileError(cause, hint=hint) from None
    except (ValueError, RecursionError) as error:  # an endless number, or endless brackets
        raise FileError(f"{place} cannot be read: {first_line(error)}") from None
    if not isinstance(record, dict | str):
        raise FileError(f"{place} is not a JSON object", hint=hint)
    return {"text": record} if isinstance(record, str) else record


def _field(record: Mapping[str, Any], name: str, place: str) -> Any:
    if name not in record:
        raise FileError(f"{place} has no field {name!r}", hint=suggest(name, record))
    return record[name]


def _text(record: Mapping[str, Any], name: str, place: str) -> str:
    if not isinstance(text := _field(record, name, place), str):
        raise FileError(f"{place}: {name!r} must be a string, not {json.dumps(text)[:40]}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FileError(f"{place}: {name!r} holds half of an escaped character") from None
    return text


def _filled_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place."""
    content = path.read_bytes()
    encoding = json.detect_encoding(content)  # UTF-8, 16 or 32, with or without a byte-order mark
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(error.object[: error.start + 1].splitlines())
        cause = f"{path}, line {number} is not valid {error.encoding.upper()}"
        raise FileError(cause, hint="save the file as UTF-8") from None
    if text.startswith("version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the data", hint="run git lfs pull")
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if "\0" in line:
            raise FileError(f"{path}, line {number} holds a NUL character, so it is not text")
        line = line.removesuffix("\n").lstrip("\ufeff")  # files that were joined keep their marks
        if line.strip():
            yield f"{path}, line {number}", line
