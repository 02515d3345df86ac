"""A data set of image files, which are decoded batch by batch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from gradir.ir import Array, Tensor
from gradir.ir.errors import FeedError
from gradir.runtime.cores import allowed_cores
from gradir.runtime.datasets import Dataset
from gradir.tools.datasets.decoding import read_image
from gradir.tools.datasets.folders import ImageFile
from gradir.tools.datasets.preprocessing import Preprocessing, Size

_GREY_OR_RGB = (1, 3)


@dataclass(frozen=True)
class ImageInput:
    """A model's input of images, with its channels first, last or left out."""

    name: str
    tensor: Tensor
    channel_axis: int | None

    @classmethod
    def among(cls, inputs: Mapping[str, Tensor]) -> ImageInput:
        listed = ", ".join(f"{name!r} ({x.type})" for name, x in inputs.items()) or "none"
        if len(inputs) != 1:
            raise FeedError(f"a folder of images fills one input, but the model has {listed}")
        ((name, x),) = inputs.items()
        if x.type.is_float or x.dtype == np.uint8:
            if x.ndim == 3:
                return cls(name, x, None)
            axes = [axis for axis in (1, 3) if x.ndim == 4 and x.shape[axis] in _GREY_OR_RGB]
            if axes or (x.ndim == 4 and not isinstance(x.shape[1], int)):
                return cls(name, x, min(axes, default=1))
        hint = "images are (batch, channels, height, width) or have their 1 or 3 channels last"
        raise FeedError(f"the input {listed} does not take images", hint=hint)

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None or self.tensor.shape[self.channel_axis] == 1 else 3

    @property
    def size(self) -> Size | None:
        """The height and width, if the model fixes them."""
        height, width = self.tensor.shape[2:] if self.channel_axis == 1 else self.tensor.shape[1:3]
        return (height, width) if isinstance(height, int) and isinstance(width, int) else None

    def arrange(self, images: Array) -> Array:
        """From (batch, height, width, channels)."""
        axis = self.channel_axis
        images = images[..., 0] if axis is None else np.moveaxis(images, -1, axis)
        return np.ascontiguousarray(images, self.tensor.dtype)


class Images(Dataset):
    """Image files, and `columns` with a row for each of them, such as its label."""

    def __init__(
        self,
        files: Sequence[ImageFile],
        image_input: ImageInput,
        preprocessing: Preprocessing,
        columns: Mapping[str, Array],
    ) -> None:
        self._paths = [file.path for file in files]
        self._input, self._preprocessing, self._columns = image_input, preprocessing, columns
        listing = [(file.name, file.path.stat().st_size) for file in files]
        self.fingerprint = hashlib.sha256(ascii((listing, preprocessing)).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._paths)

    def take(self, rows: Array, epoch: int) -> dict[str, Array]:
        with ThreadPoolExecutor(len(allowed_cores())) as pool:  # Pillow releases the GIL
            pixels = np.stack(list(pool.map(self._read, rows)))
        if self._input.tensor.type.is_float:
            pixels = self._preprocessing.normalize(pixels)
        columns = {name: column[rows] for name, column in self._columns.items()}
        return {self._input.name: self._input.arrange(pixels), **columns}

    def _read(self, row: int) -> Array:
        return self._preprocessing.resize(read_image(self._paths[row], self._input.channels))
