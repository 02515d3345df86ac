"""A preprocessor_config.json gives the pixels that Hugging Face's own processor gives."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

from gradir.tools.datasets.preprocessing import Preprocessing


@pytest.mark.parametrize(
    "name, settings",
    [
        ("ConvNext", {}),
        ("ConvNext", {"size": 224}),
        ("ViT", {}),
        ("ViT", {"size": 32, "do_normalize": False, "do_rescale": False}),
        ("CLIP", {}),
        ("CLIP", {"size": 40, "crop_size": 33}),
        ("DeiT", {"size": 40, "crop_size": 32}),
        ("Beit", {"size": 40, "crop_size": 32, "do_center_crop": True}),
        ("Bit", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {}),
    ],
)
def test_the_pixels_agree(tmp_path, name, settings):
    """Older files give sizes as lone numbers, so `settings` are written as they are."""
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    path = tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(processor.to_json_string()) | settings))
    steps, rng = Preprocessing.read(path), np.random.default_rng(0)
    for size in [(301, 450), (97, 28)]:
        image = Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8))
        (expected,) = processor(image, return_tensors="np")["pixel_values"]
        found = np.moveaxis(steps.normalize(steps.resize(image)), -1, 0)
        np.testing.assert_allclose(found, expected, atol=1e-5)
