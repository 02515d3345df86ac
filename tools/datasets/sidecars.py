"""The files that are published beside a model, such as config.json and tokenizer.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from gradir.ir.errors import FileError, first_line


def find_beside(model: Path, name: str) -> Path | None:
    """The file `name` in the model's folder, or above it if that is a repository's onnx/."""
    folder = model.absolute().parent
    places = [model.parent, *([folder.parent] if folder.name == "onnx" else [])]
    return next((place / name for place in places if (place / name).is_file()), None)


def choose_file(given: Path | None, model: Path, name: str) -> Path | None:
    """The file that a flag names, also by its folder; by default the one beside the model."""
    if given is None:
        return find_beside(model, name)
    return given / name if given.is_dir() else given


def read_settings(path: Path | None) -> dict[str, Any]:
    """The entries of a JSON object that are not null. Without a file there are none."""
    if path is None:
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise FileError(f"{path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(settings, dict):
        raise FileError(f"{path} must hold a JSON object")
    return {key: value for key, value in settings.items() if value is not None}
