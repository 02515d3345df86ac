"""Lists the images in a folder that has a subfolder for each class."""

from __future__ import annotations

import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gradir.ir.errors import FileError

TRAINING = frozenset({"train", "training"})
HELD_OUT = (frozenset({"val", "valid", "validation"}), frozenset({"test"}))
"""The names of held-out data, the preferred ones first."""

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff"}
_SUFFIXES |= {".jp2", ".pbm", ".pgm", ".pnm", ".ppm", ".tga", ".webp"}
_SYSTEM_FILES = {"__macosx", "@eadir", "desktop.ini", "thumbs.db"}


class ImageFile(NamedTuple):
    path: Path
    name: str
    """Its path inside the data's folder."""
    label: str


def split_folder(folder: Path) -> tuple[Path, Path | None]:
    """Its subfolders train and val (or test), or else the folder itself and nothing."""
    parts = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    training, *held_out = (
        [path for name, path in parts.items() if name in names] for names in (TRAINING, *HELD_OUT)
    )
    # A class of vehicles may be called train too, but then it holds images and no classes.
    if not training or not any(path.is_dir() for path in _entries(training[0])):
        if training and any(held_out):
            raise _without_classes(training[0])
        return folder, None
    return training[0], next((paths[0] for paths in held_out if paths), None)


def list_images(folders: Sequence[Path], *, need_classes: bool) -> list[ImageFile]:
    """In the order of their paths. An image's class is the topmost subfolder that it lies in."""
    images = []
    for folder in folders:
        found, strays = [], []
        for path in _files_under(folder):
            name = unicodedata.normalize("NFC", path.relative_to(folder).as_posix())
            label, _, rest = name.partition("/")
            if path.suffix.lower() in _SUFFIXES and (rest or not need_classes):
                found.append(ImageFile(path, name, label if rest else ""))
            else:
                strays.append(path)
        if not found and any(path.suffix.lower() in _SUFFIXES for path in strays):
            raise _without_classes(folder)
        if not found:
            hint = f"it has {_count_kinds(strays)}" if strays else ""
            raise FileError(f"{folder} holds no images that gradir can read", hint=hint)
        if strays:
            cause = f"{folder} has files that are not images of a class, such as {strays[0]}"
            warnings.warn(f"{cause}; left out: {_count_kinds(strays)}", stacklevel=2)
        images += sorted(found, key=lambda image: image.name)
    return images


def _entries(folder: Path) -> list[Path]:
    """Without what operating systems and editors leave behind."""
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in visible if path.name.lower() not in _SYSTEM_FILES)


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) not in above:
        for path in _entries(folder):
            yield from _files_under(path, above | {real}) if path.is_dir() else [path]


def _count_kinds(paths: Sequence[Path]) -> str:
    kinds = Counter(path.suffix.lower() or "without a suffix" for path in paths)
    return ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())


def _without_classes(folder: Path) -> FileError:
    hint = f"put each class in a subfolder, such as {folder / 'cat'}"
    return FileError(f"the images in {folder} have no classes", hint=hint)
