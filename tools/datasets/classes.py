"""Gives the classes that the data names their places among a model's outputs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradir.finetune.writing import CLASS_NAMES_KEY
from gradir.ir.errors import FeedError, suggest

_SHOWN_NAMES = 12


@dataclass(frozen=True)
class Classes:
    """A model's classes, as far as they are known."""

    count: int | None = None
    names: Sequence[str] = ()

    def named(self, found: Iterable[str]) -> Classes:
        """The model's own classes if the data uses their names, and else the data's, sorted."""
        names = set(found)
        if len(self.names) == self.count:
            spellings = {name.casefold(): name for name in names}
            own = [name.casefold() for name in self.names]
            if names.issubset(self.names):
                return self
            if len(spellings) == len(names) and spellings.keys() <= set(own):
                pairs = zip(own, self.names, strict=True)
                return Classes(self.count, [spellings.get(key, name) for key, name in pairs])
        are_numbers = all(name.isdecimal() for name in names)
        ordered = sorted(names, key=lambda name: (int(name) if are_numbers else 0, name))
        classes = Classes(len(ordered), ordered)
        if self.count not in (None, classes.count):
            cause = f"the model has {self.count} classes, but the data has {classes}"
            raise FeedError(cause, hint=_advice(ordered))
        return classes

    def indices(self, names: Iterable[str]) -> list[int]:
        places = {name: index for index, name in enumerate(self.names)}
        try:
            return [places[name] for name in names]
        except KeyError as error:
            cause = f"the held-out data has the class {error.args[0]!r}, which is not trained on"
            raise FeedError(cause, hint=suggest(error.args[0], self.names)) from None

    def __str__(self) -> str:
        more = ", ..." if len(self.names) > _SHOWN_NAMES else ""
        return f"{self.count} ({', '.join(self.names[:_SHOWN_NAMES])}{more})"


def _advice(names: Sequence[str]) -> str:
    if len(names) < 2:
        return "it needs at least two"
    advice, spellings = f"give --head {len(names)}", dict[str, str]()
    for name in names:
        if (other := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            return f"spell {other!r} and {name!r} alike if they are one class, or else {advice}"
    return advice


def names_in_metadata(metadata: Mapping[str, str]) -> list[str]:
    """The class names that an earlier tuning stored. Another tool's entry may be anything."""
    try:
        names = json.loads(metadata.get(CLASS_NAMES_KEY, ""))
    except ValueError:
        return []
    return list(map(str, names)) if isinstance(names, list) else []


def names_in_config(config: Mapping[str, Any]) -> list[str]:
    """The class names of a Hugging Face config.json, in the order of their indices."""
    table = config.get("id2label")
    if not isinstance(table, dict) or table.keys() != set(map(str, range(len(table)))):
        return []
    return [str(table[str(index)]) for index in range(len(table))]
