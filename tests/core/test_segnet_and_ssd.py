"""SegNetBasic and SSD300: published counts, and plain loops as the reference for the box logic."""

import numpy as np
import pytest

import gradir as gr
from gradir.ir import CUDA, evaluate
from gradir.models import SSD300, SegNetBasic
from gradir.models.boxes import box_iou, match
from gradir.models.multibox import L2Normalization
from gradir.onnx import export
from tests.support.checks import assert_close, run_exported
from tests.support.cuda_kernels import KERNELS, kernels_needed


def count(layer):
    return sum(int(w.size) for w in layer.parameters.values())


def small_ssd():
    return SSD300(in_channels=1, classes=3, width=2, size=32, box_sizes=(10, 18, 26, 34))


def test_segnet_has_the_published_parameters():
    assert count(SegNetBasic()) == 1_416_075


def test_segnet_restores_sizes_that_do_not_halve_evenly():
    x = gr.input("x", ("batch", "height", "width", 2))
    logits = SegNetBasic(in_channels=2, classes=5, width=3, kernel_size=3)(x, training=False)
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 11, 21, 2))}
    graph = gr.Graph({"logits": logits})
    found = gr.compile(graph, device="cpu", threads=1).run(feeds)["logits"]
    assert found.shape == (2, 11, 21, 5)
    assert_close(found, evaluate(graph, feeds)["logits"], 1e-4)


def test_ssd300_has_the_published_boxes_and_parameters():
    model = SSD300()
    offsets, scores = model(gr.input("x", (2, 300, 300, 3)))
    assert (offsets.shape, scores.shape) == ((2, 8732, 4), (2, 8732, 21))
    assert count(model.head) == 3_341_550
    assert [grid.cells for grid in model.grids] == [38, 19, 10, 5, 3, 1]
    assert [round(grid.step * 300) for grid in model.grids] == [8, 16, 32, 64, 100, 300]
    pixels = model.default_boxes * 300
    assert_close(pixels[4], [-11, -3, 19, 27])
    extents = [(30, 30), (42.43, 42.43), (21.21, 42.43), (42.43, 21.21)]
    assert_close(pixels[:4, 2:] - pixels[:4, :2], extents, 1e-3)
    assert_close(pixels[-4], [18, 18, 282, 282])


@pytest.mark.parametrize("size", [16, 33, 64, 150, 200])
def test_ssd_predicts_one_row_for_each_default_box_at_any_size(size):
    model = SSD300(width=1, size=size)
    assert model(gr.input("x", (1, size, size, 3)))[0].shape == (1, len(model.default_boxes), 4)


def test_l2_normalization_has_a_finite_gradient_at_an_empty_pixel():
    x = gr.input("x", (1, 1, 2, 2))
    y = L2Normalization("norm", 2)(x)
    graph = gr.Graph({"y": y, "dx": gr.gradients(y, x)})
    found = run_exported(graph, {"x": np.float32([[[[0, 0], [3, 4]]]])})
    assert_close(found["y"][0, 0], [[0, 0], [12, 16]])
    assert_close(found["dx"][0, 0, 0], [2e6, 2e6])
    assert_close(found["dx"][0, 0, 1], [0.64, -0.48], 1e-4)


BOXES = np.float32(
    [
        [[0.1, 0.15, 0.45, 0.4], [0.8, 0.7, 0.86, 0.78], [0.2, 0.3, 0.9, 0.95]],
        [[0.5, 0.1, 0.9, 0.4], [0.2, 0.3, 0.9, 0.95], [0, 0, 0, 0]],
        [[0, 0, 0, 0]] * 3,
    ]
)
LABELS = np.array([[2, 0, 1], [1, -1, -1], [-1, -1, -1]])


def matched(model):
    targets, classes = match(model.default_boxes, gr.constant(BOXES), gr.constant(LABELS))
    return run_exported(gr.Graph({"targets": targets, "classes": classes}), {}).values()


def test_overlap_of_boxes():
    others = np.array([[1, 1, 3, 4], [0, 0, 2, 2], [5, 5, 6, 6]])
    assert_close(box_iou(np.array([0, 0, 2, 2]), others), [1 / 9, 1, 0])


def test_each_true_box_takes_its_best_default_box_and_those_it_overlaps_by_half():
    model = small_ssd()
    _, classes = matched(model)
    for boxes, labels, found in zip(BOXES, LABELS, classes, strict=True):
        expected = np.zeros_like(found)
        for box, label in zip(boxes[labels >= 0], labels, strict=False):
            overlap = box_iou(box, model.default_boxes)
            expected[(overlap >= 0.5) | (np.arange(len(overlap)) == overlap.argmax())] = label + 1
        assert_close(found, expected)
    assert (classes[0] == 1).sum() == 1 and (classes[0] == 2).sum() > 1


def test_decoding_the_targets_gives_each_true_box_once():
    model = small_ssd()
    targets, classes = matched(model)
    for found, boxes, labels in zip(
        model.decode(targets, np.eye(4)[classes] * 20), BOXES, LABELS, strict=True
    ):
        assert sorted(found.labels) == sorted(labels[labels >= 0])
        for box, label in zip(found.boxes, found.labels, strict=True):
            assert_close(box, boxes[list(labels).index(label)])


def test_offsets_are_in_tenths_of_the_box_and_fifths_of_a_logarithm():
    box, default = gr.constant([[[0.1, 0.0, 0.5, 0.8]]]), np.float32([[0, 0, 0.4, 0.4]])
    targets, _ = match(default, box, gr.constant([[0]]))
    assert_close(evaluate(gr.Graph({"t": targets}))["t"][0, 0], [2.5, 5, 0, np.log(2) / 0.2])


def test_the_loss_counts_three_of_the_hardest_negatives_for_each_positive():
    model, rng = small_ssd(), np.random.default_rng(0)
    targets, classes = matched(model)
    feeds = {k: np.float32(rng.normal(size=targets.shape)) for k in ["offsets", "scores"]}
    offsets, scores = (gr.input(name, targets.shape) for name in feeds)
    labels = gr.input("labels", LABELS.shape, "int64")
    loss = model.loss(offsets, scores, gr.constant(BOXES), labels)
    graph = gr.Graph({"loss": loss, "by_scores": gr.gradients(loss, scores)})
    found = run_exported(graph, feeds | {"labels": LABELS})

    picked = np.take_along_axis(feeds["scores"], classes[..., None], 2)[..., 0]
    confused = np.log(np.exp(feeds["scores"]).sum(2)) - picked
    counted = classes > 0
    error = np.abs(feeds["offsets"] - targets)[counted]
    total = np.where(error < 1, error**2 / 2, error - 0.5).sum()
    for row, losses, wanted in zip(counted, confused, 3 * counted.sum(1), strict=True):
        row[np.argsort(np.where(row, np.inf, -losses))[:wanted]] = True
    assert_close(found["loss"], (total + confused[counted].sum()) / (classes > 0).sum())
    assert_close(found["by_scores"].any(2), counted)

    nothing = run_exported(graph, feeds | {"labels": np.full_like(LABELS, -1)})
    assert nothing["loss"] == 0 and not nothing["by_scores"].any()


def test_ssd_refuses_what_does_not_fit_it():
    model = small_ssd()
    with pytest.raises(gr.ShapeError, match="images of 32x32"):
        model(gr.input("x", (1, 32, 48, 1)))
    with pytest.raises(gr.ShapeError, match="not a batch"):
        model.decode(np.zeros((94, 4)), np.zeros((94, 4)))
    with pytest.raises(gr.OptionError, match="6 maps need 7"):
        SSD300(box_sizes=[30, 60])


@pytest.mark.parametrize("name", ["segnet", "ssd"])
def test_float16_steps_need_only_kernels_that_cuda_has(name):
    x = gr.input("x", (3, 32, 32, 1))
    if name == "ssd":
        model = small_ssd()
        truth = gr.input("boxes", BOXES.shape), gr.input("labels", LABELS.shape, "int64")
        loss = model.loss(*model(x), *truth)
    else:
        logits = SegNetBasic(in_channels=1, width=2)(x, training=True)
        loss = gr.nn.cross_entropy(gr.input("labels", x.shape[:3], "int64"), logits)
    step = gr.training_step(gr.Graph({"loss": loss}), gr.optim.SGD(0.1), precision="float16")
    needed = kernels_needed(export(gr.passes.simplify(step), CUDA).model)
    assert ("Conv", "float16") in needed and ("Conv", "float32") not in needed
    assert needed <= KERNELS
