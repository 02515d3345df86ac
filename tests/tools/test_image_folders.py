"""train on folders of images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gradir as gr
from gradir.tools.datasets import images
from gradir.tools.datasets.decoding import read_image
from gradir.tools.datasets.folders import list_images
from gradir.tools.datasets.preprocessing import Preprocessing
from tests.support.commands import last_means
from tests.support.onnx_files import class_names, cross_entropy, run_file, save_model, weights_of
from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("default::UserWarning")
TRAIN = "train m.onnx -o t.onnx --kernels portable --loss cross-entropy --optimizer sgd --data d"
MEASURE = f"{TRAIN} --lr 1e-12"
COLOURS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
RNG = np.random.default_rng(0)
W = RNG.normal(size=(72, 5)) / 4
PIXELS = np.uint8([c + RNG.integers(50, size=(4, 6, 3)) for c in COLOURS.values() for _ in "abc"])
LABELS = np.repeat(range(3), 3)


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def save_folder(folder):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        save_image(f"{folder}/{list(COLOURS)[label]}/{index}.png", pixels)


def save_linear(shape="N, 3, 4, 6", classes=3):
    text = f"""(float[{shape}] x) => (float[{shape[0]}, {classes}] y) {{
        flat = Flatten(x)  y = MatMul(flat, w) }}"""
    save_model("m.onnx", text, w=W[:, :classes])


def loss_for(inputs):
    return pytest.approx(cross_entropy(inputs.reshape(9, -1) @ W[:, :3], LABELS), rel=1e-3)


@pytest.fixture(autouse=True)
def files(gradir):
    save_linear()
    save_folder("d")


def test_the_preprocessing_comes_from_the_file_beside_the_model_or_from_flags(gradir):
    result, first = gradir(MEASURE), np.moveaxis(PIXELS, -1, 1)
    assert last_means(result)["loss"] == loss_for(first / 255)
    assert "only scaled to [0, 1]" in result.err
    config = {"size": 224, "image_mean": [0.1, 0.5, 0.3], "image_std": [0.5, 1, 2]}
    Path("preprocessor_config.json").write_text(json.dumps(config), "utf-8-sig")
    normalized = (PIXELS / 255 - [0.1, 0.5, 0.3]) / [0.5, 1, 2]
    assert last_means(gradir(MEASURE))["loss"] == loss_for(np.moveaxis(normalized, -1, 1))
    save_linear("N, 4, 6, 3")
    result = gradir(f"{MEASURE} --image-scale 1 --image-mean 100 --image-std 50 60 70")
    assert last_means(result)["loss"] == loss_for((PIXELS - 100.0) / [50, 60, 70])


def test_a_new_head_learns_the_classes_and_takes_any_batch(gradir):
    save_linear("1, 3, 4, 6", classes=5)
    shutil.rmtree("d")
    save_folder("d/Train")
    save_image("d/val/red/0.jpg", PIXELS[-1].repeat(3, 0))
    assert "give --head 3" in gradir.refuses(MEASURE)
    result = gradir(f"{TRAIN} --lr 0.1 --epochs 5 --head 3 --dynamic-batch")
    assert "9 images" in result.out and last_means(result)["validation_accuracy"] == 1
    assert class_names("t.onnx") == list(COLOURS)
    scores = run_file("t.onnx", x=np.moveaxis(PIXELS, -1, 1) / np.float32(255))["y"]
    np.testing.assert_equal(scores.argmax(1), LABELS)
    shutil.copy("t.onnx", "m.onnx")  # tuned again on one class, which keeps its place
    assert last_means(gradir(MEASURE.replace("data d", "data d/val")))["accuracy"] == 1
    assert class_names("t.onnx") == list(COLOURS)


def test_numbered_classes_are_sorted_as_numbers(gradir):
    for name, number in zip(COLOURS, ["10", "9", "1"], strict=True):
        Path("d", name).rename(Path("d", number))
    gradir(MEASURE)
    assert class_names("t.onnx") == ["1", "9", "10"]


def test_stray_files_are_left_out_and_nested_or_linked_ones_are_not(gradir):
    strays = ["d/.DS_Store", "d/red/._8.png", "d/red/Thumbs.db", "d/.ipynb_checkpoints/a.png"]
    for path in map(Path, [*strays, "d/__MACOSX/red/8.png", "d/notes/a.txt", "d/red/b.HEIC"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("not an image")
    Path("d/red/more").mkdir()
    Path("d/red/8.png").rename("d/red/more/8.PNG")
    Path("d/red/more/circle").symlink_to("..")
    Path("d/blue").rename("elsewhere")
    Path("d/blue").symlink_to("../elsewhere")
    result = gradir(MEASURE)
    assert "left out: 1 .txt, 1 .heic" in result.err
    assert last_means(result)["loss"] == loss_for(np.moveaxis(PIXELS, -1, 1) / 255)


def test_a_class_may_be_called_train(gradir):
    Path("d/red").rename("d/train")
    assert "--ignore-label has no effect" in gradir(f"{MEASURE} --ignore-label 255").err
    assert class_names("t.onnx") == ["blue", "green", "train"]


def test_images_are_read_as_a_viewer_shows_them():
    rgb, grey, exif = PIXELS[0], PIXELS[0, ..., 2], Image.Exif()
    exif[0x0112] = 6  # turn it clockwise
    save_image("turned.png", np.rot90(rgb), exif=exif)
    save_image("grey.png", grey)
    save_image("deep.png", grey * np.uint16(257))
    save_image("clear.png", np.dstack([rgb, np.uint8(grey > 220) * 255]))
    Image.fromarray(rgb).convert("CMYK").save("print.tiff")
    Image.fromarray(grey).convert("P").save("palette.gif", transparency=int(grey[0, 0]))
    expected = {
        "turned.png": rgb,
        "grey.png": np.dstack([grey] * 3),
        "deep.png": np.dstack([grey] * 3),
        "clear.png": np.where(grey[..., None] > 220, rgb, 255),
        "print.tiff": rgb,
        "palette.gif": np.dstack([np.where(grey == grey[0, 0], 255, grey)] * 3),
    }
    np.testing.assert_equal({k: np.asarray(read_image(Path(k), 3)) for k in expected}, expected)
    np.testing.assert_equal(np.asarray(read_image(Path("deep.png"), 1)), grey)


@pytest.mark.parametrize(
    "config, resized, box",
    [
        ({"size": 8, "crop_pct": 0.8}, (15, 10), (3, 1, 11, 9)),
        ({"size": {"height": 4, "width": 5}, "crop_size": None}, (5, 4), (0, 0, 5, 4)),
        ({"size": {"shortest_edge": 12}, "crop_size": 6}, (18, 12), (6, 3, 12, 9)),
        ({"size": 8, "crop_size": 6, "do_center_crop": False}, (8, 8), (0, 0, 8, 8)),
    ],
)
def test_a_config_says_how_to_resize_and_crop(config, resized, box):
    Path("c.json").write_text(json.dumps(config | {"resample": 3}))
    image = Image.fromarray(RNG.integers(256, size=(20, 30, 3), dtype=np.uint8))
    expected = np.asarray(image.resize(resized, Image.Resampling.BICUBIC).crop(box))
    np.testing.assert_equal(Preprocessing.read(Path("c.json")).resize(image), expected)


def test_only_a_batchs_own_images_are_decoded(monkeypatch):
    read = []
    monkeypatch.setattr(images, "read_image", lambda *call: read.append(call) or read_image(*call))
    grey = images.ImageInput.among({"x": gr.input("x", ("N", 1, 4, 6), "uint8")})
    files = list_images([Path("d")], need_classes=True)
    batch = images.Images(files, grey, Preprocessing((4, 6)), {}).take(np.array([7, 2]), 0)
    assert sorted(path.name for path, _ in read) == ["2.png", "7.png"]
    np.testing.assert_allclose(batch["x"][:, 0], PIXELS[[7, 2]] @ [0.299, 0.587, 0.114], atol=0.51)


def test_resuming_and_sharding_give_the_same_weights(gradir):
    line = f"{TRAIN} --lr 0.1 --batch-size 4 --image-mean 0.5 --seed 3"
    gradir(f"{line} --epochs 2 -o whole.onnx")
    gradir(line)
    done = run_python(*f"-m gradir {line} --epochs 2 --resume".split(), cwd=".", ranks=2)
    assert done.returncode == 0 and "resuming after step 3" in done.stderr, done.stderr
    np.testing.assert_allclose(weights_of("t.onnx")["w"], weights_of("whole.onnx")["w"], atol=1e-6)


@pytest.mark.parametrize("suffix, kept", [("png", 0), ("png", -30), ("jpg", -30), ("bmp", -30)])
def test_a_damaged_image_is_named(gradir, suffix, kept):
    path = Path(f"d/red/bad.{suffix}")
    save_image(path, RNG.integers(256, size=(32, 32, 3), dtype=np.uint8))
    path.write_bytes(path.read_bytes()[:kept])
    assert f"cannot read {path}: " in gradir.refuses(MEASURE)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--validation d/red", "the images in d/red have no classes"),
        ("--validation empty", "empty holds no images"),
        ("--validation other", "the class 'gren', which is not trained on\nhint: did you mean"),
        ("--head 4", "the model has 4 classes, but the data has 3 (blue, green, red)"),
        ("--image-size 5", "--image-size 5 5 does not fit input 'x'"),
        ("--image-mean 1 2", "mean has 2 values"),
        ("--preprocessor m.onnx", "m.onnx is not valid JSON"),
        ("--preprocessor bad.json", "bad.json has a setting that is not valid"),
        ("--max-length 5", "--max-length applies only to text"),
        ("--loss mse", "use --loss cross-entropy"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(gradir, flags, message):
    Path("empty").mkdir()
    Path("bad.json").write_text('{"size": "large"}')
    save_image("other/gren/0.png", PIXELS[0])
    assert message in gradir.refuses(f"{MEASURE} {flags}")
