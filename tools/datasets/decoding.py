"""Reads image files as a viewer shows them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gradir.extras import require_extra
from gradir.ir.errors import FileError, GradirError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image


def read_size(path: Path) -> tuple[int, int]:
    """The height and width. It finds whatever damage shows without decoding."""
    with _opened(path) as image:
        image.verify()
        return image.height, image.width


def read_image(path: Path, channels: int) -> Image:
    """Upright, in grey or RGB, with white behind whatever is transparent."""
    with _opened(path) as image:
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(image)
        if image.mode in ("I", "F") or image.mode.startswith("I;16"):
            image = Image.fromarray(_as_bytes(image, path))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")


def _as_bytes(image: Image, path: Path) -> np.typing.NDArray[np.uint8]:
    """Pillow's own conversion would clip 16 bits to 8, and make nearly everything white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 2**16 - 1
    if not 0 <= values.min() <= values.max() <= white:
        cause = f"{path} has values from {values.min()} to {values.max()}, not from 0 to {white}"
        raise FileError(cause, hint="save it with 8 or 16 bits, or give the data as arrays")
    return np.asarray(np.rint(values * (255 / white)), np.uint8)


@contextmanager
def _opened(path: Path) -> Iterator[Image]:
    pillow = require_extra("PIL.Image", "data", "a folder of images")
    try:
        with pillow.open(path) as image:
            yield image
    except (GradirError, MemoryError):
        raise
    except Exception as error:  # each decoder has its own kinds
        is_foreign = isinstance(error, pillow.UnidentifiedImageError)
        cause = "it is damaged, or not an image" if is_foreign else first_line(error)
        raise FileError(f"cannot read {path}: {cause}", hint="repair or remove it") from None
