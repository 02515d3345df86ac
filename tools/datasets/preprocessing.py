"""How an image becomes a model's input: resizing, cropping and normalisation."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gradir.ir import Array
from gradir.ir.errors import FileError, first_line
from gradir.tools.datasets.sidecars import read_settings

if TYPE_CHECKING:
    from PIL.Image import Image

Size: TypeAlias = tuple[int, int]
"""A height and a width."""

_BILINEAR, _FILTERS = 2, range(6)  # Pillow's numbers, which the files use too
_STEPS = ["resize", "center_crop", "rescale", "normalize", "convert_rgb", "flip_channel_order"]
_UNCROPPED_FROM = 384  # from this size on, ConvNeXt's processor ignores crop_pct


@dataclass(frozen=True)
class Preprocessing:
    """The steps of a Hugging Face image processor. The defaults only scale to [0, 1]."""

    size: Size | None = None
    """Of the result, which is cut from the centre of the resized image."""
    resized: Size | int | None = None
    """What the image is resized to, or only its shorter side. By default it is `size`."""
    resample: int = _BILINEAR
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    is_bgr: bool = False

    @classmethod
    def read(cls, path: Path) -> Preprocessing:
        """From a preprocessor_config.json."""
        config = read_settings(path)
        if not config.keys() & {"size", "crop_size", "image_mean", "rescale_factor"}:
            hint = "give a preprocessor_config.json, or --image-size, --image-mean and --image-std"
            raise FileError(f"{path} does not describe the preprocessing of images", hint=hint)
        if _processor(config).startswith("MobileViT"):
            flips = config.pop("do_flip_channels", True)  # its name in older files
            config = {"do_normalize": False, "do_flip_channel_order": flips} | config
        _warn_of_gaps(config, path)
        try:
            (size, resized), (scale, mean, std) = _sizes(config), _normalization(config)
            is_bgr = bool(config.get("do_flip_channel_order"))
            return cls(size, resized, _filter(config), scale, mean, std, is_bgr)
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            cause = f"{path} has a setting that is not valid: {first_line(error)}"
            raise FileError(cause) from None

    def at_size(self, size: Size) -> Preprocessing:
        """For a result of another size, which shows the same part of each image."""
        if self.size is None or self.resized is None:
            return replace(self, size=size)
        rows, columns = (new / old for new, old in zip(size, self.size, strict=True))
        if isinstance(self.resized, int):
            return replace(self, size=size, resized=round(self.resized * max(rows, columns)))
        resized = round(self.resized[0] * rows), round(self.resized[1] * columns)
        return replace(self, size=size, resized=resized)

    def resize(self, image: Image) -> Array:
        """The bytes of the resized and cropped image, as (height, width, channels)."""
        height, width = self.size or (image.height, image.width)
        resized = self.resized or (height, width)
        if isinstance(resized, int):
            shorter = min(image.size)
            resized = resized * image.height // shorter, resized * image.width // shorter
        top, left = (resized[0] - height) // 2, (resized[1] - width) // 2
        image = image.resize(resized[::-1], self.resample)
        return np.atleast_3d(np.asarray(image.crop((left, top, left + width, top + height))))

    def normalize(self, pixels: Array) -> Array:
        """From bytes with the channels last."""
        mean, std = (np.array(values, np.float32) for values in (self.mean, self.std))
        values = (pixels * np.float32(self.scale) - mean) / std
        return np.asarray(values[..., ::-1] if self.is_bgr else values)

    def __str__(self) -> str:
        size = " by ".join(map(str, self.size or ()))
        how = "resized" if self.resized in (None, self.size) else "resized and cropped"
        mean, std = (" ".join(f"{x:.4g}" for x in values) for values in (self.mean, self.std))
        return f"{how} to {size}, with scale {self.scale:.4g}, mean {mean} and std {std}"


def _processor(config: Mapping[str, Any]) -> str:
    return str(config.get("image_processor_type") or config.get("feature_extractor_type"))


def _warn_of_gaps(config: Mapping[str, Any], path: Path) -> None:
    others = {key for key in config if key.startswith("do_") and key[3:] not in _STEPS}
    for key in sorted(filter(config.get, others | {"rescale_offset", "include_top"})):
        warnings.warn(f"{path} sets {key}, which gradir does not apply", stacklevel=3)
    if config.get("do_normalize") and not config.keys() >= {"image_mean", "image_std"}:
        warnings.warn(f"{path} sets do_normalize, but lacks image_mean or image_std", stacklevel=3)


def _sizes(config: Mapping[str, Any]) -> tuple[Size | None, Size | int | None]:
    is_cropped = config.get("do_center_crop", True) and "crop_size" in config
    crop = _height_and_width(config["crop_size"]) if is_cropped else None
    if "size" not in config or not config.get("do_resize", True):
        return crop, None
    size = config["size"]
    if "crop_pct" in config and not crop:
        side = _height_and_width(size)[0]
        return (side, side), int(
            side / float(config["crop_pct"])
        ) if side < _UNCROPPED_FROM else None
    # A lone number is the shorter side before a crop, except to these two.
    crops_shorter_side = crop and not _processor(config).startswith(("Beit", "DeiT"))
    keeps_shape = "shortest_edge" in size if isinstance(size, dict) else crops_shorter_side
    resized = _height_and_width(size)
    return crop or resized, resized[0] if keeps_shape else resized


def _height_and_width(size: Any) -> Size:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    height, width = map(int, np.broadcast_to(size, 2))
    if min(height, width) < 1:
        raise ValueError(f"the size {size}")
    return height, width


def _filter(config: Mapping[str, Any]) -> int:
    if (resample := config.get("resample", _BILINEAR)) not in _FILTERS:
        raise ValueError(f"resample {resample!r}")
    return int(resample)


def _normalization(config: Mapping[str, Any]) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    scale = float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1.0
    given = config if config.get("do_normalize", True) else {}
    mean = tuple(map(float, np.ravel(given.get("image_mean", 0))))
    std = tuple(map(float, np.ravel(given.get("image_std", 1))))
    if not all(std):
        raise ValueError("image_std 0")
    return scale, mean, std
