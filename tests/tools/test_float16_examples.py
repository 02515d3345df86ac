"""The segmentation and detection examples, briefly, and the scores that they report."""

import importlib

import numpy as np
import pytest

from gradir.models.boxes import Detections
from tests.support.processes import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.mark.parametrize(("name", "least"), [("segmentation", 0.08), ("detection", 0.0)])
def test_an_example_trains_in_float16_and_draws(example, name, least, tmp_path):
    picture = tmp_path / "picture.png"
    flags = ["--scenes", "320", "--held-out", "20", "--epochs", "2", "--threads", "1"]
    score, state = example(name).main([*flags, "--output", str(picture)])
    assert score > least
    assert (state["optimizer.step"], state["loss_scale.skipped"]) == (40, 0)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_boxes_enclose_the_pixels_of_their_digits(example):
    _, digits = example("digits").load_digits()
    scenes = example("scenes").compose_scenes(digits, 20, 32, heights=(10, 16))
    for mask, boxes, labels in zip(scenes.masks, scenes.boxes, scenes.labels, strict=True):
        for (top, left, bottom, right), label in zip(np.int64(boxes * 32), labels, strict=True):
            inside = mask[top:bottom, left:right]
            assert label == -1 or set(inside.flat) - {-1, 10} == {label}
            inside[:] = 10
        assert (mask == 10).all()


def test_mean_iou_leaves_out_unsure_pixels(example):
    masks, predicted = np.array([0, 0, 1, 1, -1]), np.array([0, 1, 1, 1, 0])
    assert example("scenes").mean_iou(predicted, masks) == pytest.approx((1 / 2 + 2 / 3) / 2)


def test_average_precision_counts_a_box_once(example):
    scenes = example("scenes")
    a, b, c = [0, 0, 0.2, 0.2], [0.5, 0.5, 1, 1], [0, 0.5, 0.4, 1]
    truth = scenes.Scenes(None, None, np.array([[a, b, c]]), np.array([[3, 3, 7]]))
    found = Detections(np.array([a, a, b, b]), np.array([3, 3, 3, 7]), np.array([9, 8, 7, 6]) / 10)
    assert scenes.mean_average_precision([found], truth) == pytest.approx((1 + 2 / 3) / 2 / 2)
