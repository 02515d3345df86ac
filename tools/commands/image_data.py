"""Reads the folders of images that a command is given, as its flags say."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradir.ir import OptionError, Tensor
from gradir.ir.errors import FeedError
from gradir.tools.commands import flags
from gradir.tools.commands.examples import Examples, data_inputs
from gradir.tools.commands.objective import LABELS, TARGET
from gradir.tools.datasets.classes import Classes
from gradir.tools.datasets.decoding import read_size
from gradir.tools.datasets.folders import ImageFile, list_images, split_folder
from gradir.tools.datasets.images import ImageInput, Images
from gradir.tools.datasets.preprocessing import Preprocessing, Size
from gradir.tools.datasets.sidecars import choose_file

FLAGS = ("preprocessor", "image_size", "image_scale", "image_mean", "image_std")
_CONFIG = "preprocessor_config.json"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("folders of images").add_argument
    help = f"how to resize and normalise (default: the {_CONFIG} beside the model)"
    add("--preprocessor", type=Path, metavar="FILE", help=help)
    help = "one side of a square, or the height and width (default: the model's)"
    add("--image-size", type=flags.at_least(1), nargs="+", metavar="N", help=help)
    help = "what the pixels' bytes are multiplied by (default: 1/255)"
    add("--image-scale", type=flags.positive, metavar="FACTOR", help=help)
    help = "what is then subtracted, for all channels or for each"
    add("--image-mean", type=flags.finite, nargs="+", metavar="X", help=help)
    add("--image-std", type=flags.positive, nargs="+", metavar="X", help="what is then divided by")


def read(
    folders: Sequence[Path],
    held_out: Sequence[Path],
    inputs: Mapping[str, Tensor],
    classes: Classes,
    args: Namespace,
) -> Examples:
    has_labels = LABELS in inputs
    if TARGET in inputs or (has_labels and inputs[LABELS].ndim != 1):
        cause = "a folder gives each image one class, and the loss needs other targets"
        raise FeedError(
            cause, hint="use --loss cross-entropy with scores of shape (batch, classes)"
        )
    image_input = ImageInput.among(data_inputs(inputs))
    splits = [split_folder(folder) for folder in folders]
    held_out = [split_folder(folder)[1] or folder for folder in held_out]
    held_out = held_out or [part for _, part in splits if part]
    files = list_images([part for part, _ in splits], need_classes=has_labels)
    held_files = list_images(held_out, need_classes=has_labels)
    named = classes.named(file.label for file in files) if has_labels else Classes()
    sizes = {read_size(file.path) for file in [*files, *held_files]}
    preprocessing = _preprocessing(image_input, sizes, args)

    def dataset(files: Sequence[ImageFile]) -> Images:
        labels = (file.label for file in files)
        columns = {LABELS: np.array(named.indices(labels), np.int64)} if has_labels else {}
        return Images(files, image_input, preprocessing, columns)

    training = dataset(files)
    summary = f"{len(files)} images, {preprocessing}"
    return Examples(training, dataset(held_files) if held_files else None, summary, named)


def _preprocessing(image_input: ImageInput, sizes: set[Size], args: Namespace) -> Preprocessing:
    """The flags overrule the file, and a size that the model fixes does too."""
    config = choose_file(args.preprocessor, args.model, _CONFIG)
    steps = Preprocessing.read(config) if config else Preprocessing()
    given = {
        "scale": args.image_scale,
        "mean": args.image_mean and tuple(args.image_mean),
        "std": args.image_std and tuple(args.image_std),
    }
    given = {name: value for name, value in given.items() if value}
    steps = replace(steps, **given).at_size(_size(image_input, steps.size, sizes, args))
    if not image_input.tensor.type.is_float:
        if given:
            raise OptionError(f"--image-{min(given)} does not apply: the model takes bytes")
        return replace(steps, scale=1, mean=(0,), std=(1,))
    for name, values in {"mean": steps.mean, "std": steps.std}.items():
        if len(values) not in (1, image_input.channels):
            cause = f"the images' {name} has {len(values)} values"
            raise OptionError(
                f"{cause}, but the model takes {image_input.channels} channels",
                hint=f"give --image-{name} one value, or one for each channel",
            )
    if not config and not given:
        cause = f"there is no {_CONFIG} beside the model, so pixels are only scaled to [0, 1]"
        warnings.warn(f"{cause}; see --preprocessor, --image-mean and --image-std", stacklevel=2)
    return steps


def _size(
    image_input: ImageInput, configured: Size | None, found: set[Size], args: Namespace
) -> Size:
    if not args.image_size:
        if size := image_input.size or configured or (len(found) == 1 and min(found)):
            return size
        cause = "the images differ in size, and the model takes any"
        raise OptionError(cause, hint="choose one with --image-size")
    if len(args.image_size) > 2:
        raise OptionError("--image-size takes one side, or the height and the width")
    size = args.image_size[0], args.image_size[-1]
    if image_input.size not in (None, size):
        fixed = f"input {image_input.name!r} ({image_input.tensor.type})"
        raise OptionError(f"--image-size {size[0]} {size[1]} does not fit {fixed}")
    return size
