"""Data as people save it, data that is ambiguous, and data that is damaged."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save, save_file

import gradir as gr
from gradir.runtime.arrays import read_arrays
from gradir.tools.commands.data import match, read_data, split_held_out
from tests.support.onnx_files import LABELS, X, save_mlp

IMAGES = X.reshape(6, 1, 4, 5)
Y = np.array([0, 2, 1, 1, 0, 2])
INPUTS = {
    "pixels": gr.input("pixels", ("N", 1, 4, 5)),
    "labels": gr.input("labels", ("N",), "int64"),
}
TRAIN = "train m.onnx -o t.onnx --loss cross-entropy --optimizer sgd --lr 0.1 --data"


@pytest.mark.parametrize(
    "arrays",
    [
        {"pixels": IMAGES, "labels": Y, "unused": Y + 1},
        {"x": IMAGES.astype(">f8"), "y": Y.astype(np.int32)},
        {"X": IMAGES[:, 0], "Y": Y[:, None]},
        {"images": np.moveaxis(IMAGES, 1, -1), "target": Y.astype(float), "ids": Y + 1},
        {"arr_0": np.asfortranarray(IMAGES), "arr_1": np.eye(3)[Y]},
        {"photos": IMAGES, "classes": Y, "names": np.array(["a", "b", None])},
        {"x_train": IMAGES, "y_train": Y, "x_test": -IMAGES, "y_test": Y + 1},
        {"trainImages": IMAGES, "trainLabels": Y, "valImages": -IMAGES, "valLabels": Y + 1},
        {"x_test": IMAGES, "y_test": Y},
    ],
    ids=" ".join,
)
def test_ordinary_files_just_work(gradir, arrays):
    np.savez_compressed("d.npz", **arrays)
    training, held_out = split_held_out(read_data(["d.npz"], INPUTS))
    np.testing.assert_equal(match(INPUTS, training), {"pixels": IMAGES, "labels": Y})
    if len(arrays) == 4:
        np.testing.assert_equal(match(INPUTS, held_out), {"pixels": -IMAGES, "labels": Y + 1})


@pytest.mark.parametrize(
    "items",
    [
        ["x.npy", "lr=1:y.npy"],
        ["labels=lr=1:y.npy", "pixels=x.npy"],
        ["d.safetensors:a", "labels=d.safetensors:c"],
    ],
)
def test_arrays_can_come_from_several_files(gradir, items):
    np.save("x.npy", IMAGES)
    np.save("lr=1:y.npy", Y)
    save_file({"a": IMAGES, "b": Y + 1, "c": Y}, "d.safetensors")
    np.testing.assert_equal(
        match(INPUTS, read_data(items, INPUTS)), {"pixels": IMAGES, "labels": Y}
    )


def test_one_example_needs_no_batch_axis():
    assert match({"pixels": INPUTS["pixels"]}, {"a": IMAGES[0]})["pixels"].shape == (1, 1, 4, 5)
    assert match({"pixels": INPUTS["pixels"]}, {"a": IMAGES[0, 0]})["pixels"].shape == (1, 1, 4, 5)


def test_bfloat16_is_read_as_float32(tmp_path):
    header = json.dumps({"x": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "d").write_bytes(len(header).to_bytes(8, "little") + header + b"\xc0\x3f\x00\xc0")
    np.testing.assert_equal(read_arrays(tmp_path / "d"), {"x": [1.5, -2]})


@pytest.mark.parametrize("start", [b"PK", b"\x93N"])
def test_safetensors_may_start_like_another_format(tmp_path, start):
    header = json.dumps({"x": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}).encode()
    header = header.ljust(int.from_bytes(start, "little"))
    (tmp_path / "d").write_bytes(start.ljust(8, b"\0") + header + b"\x01\x02")
    np.testing.assert_equal(read_arrays(tmp_path / "d"), {"x": [1, 2]})


@pytest.mark.parametrize("dtype", [object, str])
def test_labels_are_not_chosen_over_a_column_of_class_names(gradir, dtype):
    np.savez("d.npz", x=IMAGES, species=Y.astype(dtype), fold=Y + 1)
    with pytest.raises(gr.FeedError, match=r"(?s)'species' may be meant .* say labels=FILE:fold"):
        match(INPUTS, read_data(["d.npz"], INPUTS))
    chosen = read_data(["d.npz:x", "labels=d.npz:fold"], INPUTS)
    np.testing.assert_equal(match(INPUTS, chosen)["labels"], Y + 1)


def test_labels_that_are_chosen_over_a_column_of_file_names_get_a_warning(gradir):
    np.savez("d.npz", x=IMAGES, files=list("abcdef"), species=Y)
    with pytest.warns(UserWarning, match="taken from 'species', since 'files' holds no numbers"):
        match(INPUTS, read_data(["d.npz"], INPUTS))


def test_channels_in_the_other_place_are_not_guessed():
    with pytest.raises(gr.FeedError, match=r"channels seem to be last: save numpy\.moveaxis"):
        match({"x": gr.input("x", ("N", 3, "H", "W"))}, {"x": np.zeros((2, 8, 8, 3))})


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"a": X, "b": -X, "labels": LABELS}, "several arrays fit input 'x'"),
        ({"x": X}, "no array is clearly meant for input 'labels'"),
        ({"x": X[:, :3], "y": LABELS}, "shape (30, 3) does not fit input 'x' (f32[N, 4])"),
        ({"x": X.reshape(30, 2, 2), "y": LABELS}, "reshape(-1, 4)"),
        ({"x": X, "y": LABELS[1:]}, "'x' has 30, 'labels' has 29"),
        ({"x": X, "y": LABELS + 1}, "outside the range of the 3 classes"),
        ({"x": X, "y": LABELS + 0.5}, "would not survive"),
        ({"x": X, "y": np.full((30, 3), 1 / 3)}, "one class index"),
        ({"x": X, "y": LABELS.astype(str)}, "number the classes from 0"),
        ({"x": X, "labels": LABELS.astype(object), "fold": LABELS}, "pickled Python objects"),
        ({"x": X, "y": LABELS.astype(object), "fold": LABELS}, "number the classes from 0"),
        ({"x": X.astype(object), "noise": X, "y": LABELS}, "'x' of shape (30, 4) must hold"),
        ({"x": X[:0], "y": LABELS[:0]}, "no examples"),
        ({"x": X * np.nan, "y": LABELS}, "NaN in the data"),
    ],
)
def test_what_is_ambiguous_or_wrong_gets_its_cause(gradir, arrays, message):
    save_mlp("m.onnx")
    np.savez("d.npz", **arrays)
    assert message in gradir.refuses(f"{TRAIN} d.npz")


@pytest.mark.filterwarnings("default")
def test_bytes_for_a_float_input_get_a_warning(gradir):
    save_mlp("m.onnx")
    np.save("x.npy", np.full((2, 4), 255, np.uint8))
    assert gradir("run m.onnx --data x.npy").err.startswith("gradir: warning: 'x' holds bytes")


def content_of(write, *arguments, **arrays):
    write(buffer := io.BytesIO(), *arguments, **arrays)
    return buffer.getvalue()


def torch_archive(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data/data.pkl", pickle.dumps([1]))


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"1,2,3,4\n", "is not a .npz"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (content_of(np.save, {"x": X}), "pickled Python objects"),
        (content_of(torch_archive), "torch.save"),
        (content_of(np.save, X).replace(b"(30, 4), }     ", b"(3000000, 4), }"), "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(gradir, content, message):
    save_mlp("m.onnx")
    if content is not None:
        Path("d").write_bytes(content)
    assert message in gradir.refuses(f"{TRAIN} d")


@pytest.mark.parametrize(
    "whole",
    [
        content_of(np.save, X[:3]),
        content_of(np.savez, x=X[:3]),
        content_of(np.savez_compressed, x=X[:3]),
        save({"x": X[:3]}),
    ],
    ids=["npy", "npz", "compressed", "safetensors"],
)
def test_damage_gives_one_message_or_a_whole_output(gradir, whole):
    save_mlp("m.onnx")
    rng, refused = np.random.default_rng(0), 0
    for trial in range(25):
        content = np.frombuffer(whole, np.uint8).copy()
        content[rng.integers(len(whole), size=2)] = rng.integers(256, size=2)
        Path("d").write_bytes(whole[: rng.integers(len(whole))] if trial % 4 == 0 else content)
        result = gradir.attempt("run m.onnx --data d -o y.npy")
        if result.status == 0:
            assert np.load("y.npy").shape[1:] == (3,)
            Path("y.npy").unlink()
        else:
            assert result.status == 1 and result.err.count("gradir: error:") == 1
            refused += 1
        assert sorted(path.name for path in Path().iterdir()) == ["d", "m.onnx"]
    assert refused > 10
