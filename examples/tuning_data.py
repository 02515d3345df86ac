"""Writes the data of new_head.sh and lora.sh: a folder of images, and two files of text.

The images are MNIST digits, as in digits.py. The text is from Python's language reference, by the
Python Software Foundation, as the standard library ships it.
"""

from __future__ import annotations

import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from digits import Digits, load_digits
from PIL import Image

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def write_images(digits: Digits, count: int, folder: Path) -> None:
    for index, (image, label) in enumerate(zip(digits.images[:count], digits.labels, strict=False)):
        path = folder / NAMES[label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[..., 0] * 255)).save(path)


def short_paragraphs() -> list[str]:
    """Those of prose, each on one line, in a fixed random order."""
    parts = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = {" ".join(part.split()) for part in parts if part[:1].isupper() and part.endswith(".")}
    short = sorted(paragraph for paragraph in prose if 60 < len(paragraph) < 200)
    return np.random.default_rng(0).permutation(short).tolist()


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
    training, held_out = load_digits()
    write_images(training, 800, out / "digits/train")
    write_images(held_out, 400, out / "digits/val")
    lines = short_paragraphs()
    (out / "train.txt").write_text("\n".join(lines[:48]), encoding="utf-8")
    (out / "val.txt").write_text("\n".join(lines[48:64]), encoding="utf-8")
    print(f"wrote digits/, train.txt and val.txt in {out}")
