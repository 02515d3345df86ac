"""Data that is read on demand, or mapped from a file larger than the memory."""

import sys
import tempfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import gradir as gr
from gradir import optim
from gradir.ir.arrays import mapping_of
from gradir.runtime import Dataset, ShardedSession, arrays, train
from tests.support.processes import run_python
from tests.support.trainee import DATA, RUN, step


class Table(Dataset):
    def __init__(self, lengths=None, fingerprint=""):
        self.lengths, self.fingerprint, self.taken = lengths, fingerprint, []

    def __len__(self):
        return len(DATA["x"])

    def take(self, rows, epoch):
        self.taken.append((epoch, rows.tolist()))
        return {"name": "ignored"} | {name: array[rows] for name, array in DATA.items()}


def test_a_dataset_trains_as_its_arrays_do_and_resumes_without_reading_the_past(tmp_path):
    options = RUN | {"checkpoint": tmp_path / "run.safetensors", "resume": True}
    train(gr.compile(step()), Table(), on_step=lambda at: at.step == 7 and at.stop(), **options)
    assert train(gr.compile(step()), data := Table(), **options) == train(
        gr.compile(step()), DATA, **RUN
    )
    assert len(data.taken) == 13


def test_another_fingerprint_warns(tmp_path):
    options = {"checkpoint": tmp_path / "run.safetensors", "resume": True, "progress": False}
    train(gr.compile(step()), Table(fingerprint="a"), **options)
    with pytest.warns(UserWarning, match="the data differs"):
        train(gr.compile(step()), Table(fingerprint="b"), **options)


def test_batches_by_length_cover_every_example_and_vary_by_epoch():
    lengths = np.random.default_rng(0).integers(100, size=43)
    session = ShardedSession(step(), accumulate=2)
    train(session, data := Table(lengths), epochs=2, batch_size=3, progress=False)
    first, second = ([rows for epoch, rows in data.taken if epoch == n] for n in (0, 1))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(43))
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
    assert len(first) == 15 and np.mean([np.ptp(lengths[rows]) for rows in first]) < 25
    with pytest.raises(gr.FeedError, match="43 examples, but its lengths have shape"):
        train(session, Table(lengths[1:]))


SAVED = {
    "x": np.arange(6000, dtype="f").reshape(500, 12),
    "columns": np.asfortranarray(np.arange(3000.0).reshape(500, 6)),
    "few": np.arange(3, dtype="i1"),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A few kilobytes count as large."""
    monkeypatch.setattr(arrays, "_MOST_LOADED_BYTES", 1000)
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 1000)
    return tmp_path / "data.npz"


def test_a_large_archive_is_mapped_and_its_checksum_compared(path):
    np.savez(path, **SAVED)
    np.testing.assert_equal(found := arrays.read_arrays(path), SAVED)
    assert mapping_of(found["x"]) and mapping_of(found["columns"])
    x = gr.input("x", ("batch", 12))
    graph = gr.Graph({"loss": gr.mean(x * gr.parameter("w", 1.0))})
    history = train(gr.compile(gr.training_step(graph, optim.SGD(0.0))), found, progress=False)
    assert history["loss"] == [pytest.approx(2999.5)]
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    (damaged := path.with_name("damaged.npz")).write_bytes(content)
    with pytest.raises(gr.FileError, match="damaged"):
        arrays.read_arrays(damaged)


def test_a_compressed_one_is_unpacked_or_says_what_to_save(path, monkeypatch):
    np.savez_compressed(path, **SAVED)
    with pytest.warns(UserWarning, match="is compressed, so it is unpacked"):
        np.testing.assert_equal(found := arrays.read_arrays(path), SAVED)
    assert mapping_of(found["x"])
    monkeypatch.setattr(tempfile, "tempdir", str(path.with_name("missing")))
    with pytest.raises(gr.FileError, match=r"cannot be unpacked.*\n.*numpy\.savez, not savez_comp"):
        arrays.read_arrays(path)


def test_large_bfloat16_data_is_widened_outside_the_memory(path):
    halves = SAVED["x"].astype(ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"x": halves, "few": SAVED["few"]}, path)
    with pytest.warns(UserWarning, match="holds bfloat16"):
        found = arrays.read_arrays(path)
    np.testing.assert_equal(found, {"x": halves.astype("f"), "few": SAVED["few"]})
    assert mapping_of(found["x"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_data_larger_than_a_memory_limit_trains(tmp_path):
    shape = (8192, 8192)  # 256 MiB, of which the disk holds nothing
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f", shape)[-1] = 8192
    script = """
import re, resource, gradir as gr
from gradir.runtime.arrays import read_arrays

def allow(limit, field):
    used = int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
    resource.setrlimit(limit, ((used << 10) + (128 << 20),) * 2)

loss = gr.mean(gr.input("x", ("batch", 8192)) * gr.parameter("w", 1.0))
step = gr.training_step(gr.Graph({"loss": loss}), gr.optim.SGD(0.0))
session = gr.compile(step, device="cpu", threads=1, kernels="portable")
allow(resource.RLIMIT_DATA, "VmData")
print(gr.runtime.train(session, {"x": read_arrays("x.npy")[""]}, checkpoint="run"), flush=True)
allow(resource.RLIMIT_AS, "VmSize")
read_arrays("x.npy")
"""
    done = run_python("-c", script, cwd=tmp_path)
    assert done.stdout.strip() == "{'loss': [1.0]}", done.stderr
    assert "cannot map x.npy" in done.stderr and "ulimit -v" in done.stderr
