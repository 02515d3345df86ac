"""What saving does to the files that are there."""

import os

import numpy as np
import pytest
from safetensors.numpy import save

import gradir as gr
from gradir.files import write_atomically


def step(value):
    w = gr.parameter("w", value)
    return gr.training_step(gr.Graph({"loss": w * w}), gr.optim.SGD(0.25))


@pytest.mark.parametrize(
    "theirs",
    [
        save({"weight": np.ones(3)}),
        save({"weight": np.ones(3)}, {"format": "pt"}),
        save({"w": np.ones(3)}, {"gradir.checkpoint": "1"}),
        b"version https://git-lfs.github.com/spec/v1\n",
    ],
    ids=["plain", "torch", "checkpoint", "pointer"],
)
def test_safetensors_that_are_not_a_steps_state_are_kept(tmp_path, theirs):
    (tmp_path / "model.safetensors").write_bytes(theirs)
    with pytest.raises(gr.FileError, match="gradir did not write"):
        gr.save(step(1.0), tmp_path / "model.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [theirs]


def test_an_earlier_steps_state_is_replaced(tmp_path):
    for value in (1.0, 2.0):
        gr.save(step(value), tmp_path / "model.onnx")
    assert gr.load(tmp_path / "model.onnx").state["w"] == 2


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "file").write_bytes(b"old")
    path.chmod(mode)
    write_atomically({path: b"new"})
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(tmp_path, exists):
    (tmp_path / "store").mkdir()
    link, target = tmp_path / "link", tmp_path / "store" / "file"
    link.symlink_to("store/file")
    if exists:
        target.write_bytes(b"old")
    write_atomically({link: b"new"})
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert os.listdir(target.parent) == ["file"]


@pytest.mark.parametrize("target, message", [("link", "not a regular"), ("no/file", "no folder")])
def test_a_link_that_leads_nowhere_is_refused(tmp_path, target, message):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(gr.FileError, match=message):
        write_atomically({tmp_path / "link": b"new"})
