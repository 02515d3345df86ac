"""Feeds and outputs through DLPack, and the training loop that keeps a GPU busy."""

import ctypes
import os
import signal

import numpy as np
import onnxruntime as ort
import pytest

import gradir as gr
from gradir.runtime import CudaOptions, ShardedSession, evaluate, train
from tests.support import trainee
from tests.support.checks import assert_all_close
from tests.support.stub_gpu import on_stub_gpu
from tests.support.stub_gpu.kernels import NumpyToolchain

X = np.arange(6, dtype="f").reshape(2, 3)
BATCHES = [{k: v[i : i + 10] for k, v in trainee.DATA.items()} for i in range(0, 43, 10)]


class Foreign:
    """An array of another library, which offers DLPack and nothing else."""

    def __init__(self, array, device=None):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        self.options = options
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device or self._array.__dlpack_device__()


def on_gpu(array, index=0):
    return ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array), "cuda", index)


def doubler(device):
    return gr.compile(gr.Graph({"y": gr.input("x", ("n", 3)) * 2}), device=device)


def stepper(device="cuda", **options):
    return gr.compile(trainee.step(0.3), device=device, **options)


def state_after(batches):
    session = stepper()
    for batch in batches:
        session.run(batch)
    return session.state


@pytest.mark.parametrize("array", [X, X.astype("float64"), np.asfortranarray(X)])
@pytest.mark.parametrize("wrap", [Foreign, ort.OrtValue.ortvalue_from_numpy])
def test_host_arrays_come_through_dlpack(array, wrap):
    found = doubler("cpu").run({"x": wrap(array)}, on_device=True)["y"]
    np.testing.assert_array_equal(np.from_dlpack(found), 2 * X)


def test_batches_and_data_sets_come_through_dlpack():
    session = gr.compile(trainee.classifier())
    foreign = {name: Foreign(array) for name, array in trainee.DATA.items()}
    expected = evaluate(session, trainee.DATA, batch_size=43)
    assert evaluate(session, [foreign]) == evaluate(session, foreign, batch_size=43) == expected


@pytest.mark.parametrize(
    "device, cause",
    [((2, 1), "'x' is on cuda:1, but the session runs on cpu"), ((10, 0), "neither on the host")],
)
def test_an_array_on_another_device_is_refused(device, cause):
    with pytest.raises(gr.FeedError, match=cause):
        doubler("cpu").run({"x": Foreign(X, device)})


@on_stub_gpu
def test_arrays_on_the_gpu_never_pass_through_the_host(gpu, patch):
    NumpyToolchain(gpu, patch)
    session = doubler("cuda")
    results = [session.run({"x": on_gpu(X)}, on_device=True)["y"]]
    gpu.log.clear()
    for _ in range(3):
        results.append(session.run({"x": Foreign(results[-1])}, on_device=True)["y"])
    assert gpu.log == ["copy", "replay", "copy"] * 3
    assert {y.__dlpack_device__() for y in results} == {(2, 0)}
    np.testing.assert_array_equal([y.numpy() for y in results], [X * n for n in (2, 4, 8, 16)])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@on_stub_gpu
def test_every_kind_of_array_goes_in_and_out_on_the_gpu(gpu, patch, dtype, shape):
    NumpyToolchain(gpu, patch)
    x, array = gr.input("x", shape, dtype), np.ones(shape, dtype)
    session = gr.compile(gr.Graph({"x": x, "y": x.reshape(-1) if all(shape) else x}))
    feed = ort.OrtValue.ortvalue_from_numpy(array, "cuda")
    for name, found in session.run({"x": feed}, on_device=True).items():
        assert found.device_name() == "cuda", name
        np.testing.assert_array_equal(found.numpy().reshape(shape), array, strict=True)


@on_stub_gpu
def test_the_producers_work_comes_before_the_copy(gpu, patch):
    class Lazy(Foreign):
        def __dlpack__(self, *, stream):
            default = 0 if stream == 1 else stream  # DLPack's number for CUDA's default stream
            address = self._array.data_ptr()
            gpu.enqueue(default, lambda: ctypes.memmove(address, X.ctypes.data, X.nbytes))
            return self._array.__dlpack__()

    NumpyToolchain(gpu, patch)
    np.testing.assert_array_equal(doubler("cuda").run({"x": Lazy(on_gpu(0 * X))})["y"], 2 * X)


@on_stub_gpu
def test_a_wrong_array_on_the_gpu_is_refused(gpu, patch):
    class Withheld(Foreign):
        def __dlpack__(self, **options):
            raise BufferError("it requires a gradient")

    class Strided(Foreign):
        def __dlpack__(self, **options):
            return self._array.__dlpack__()

    session = doubler("cuda")
    for wrong, cause in [
        (on_gpu(X, 1), "'x' is on cuda:1, but the session runs on cuda\n"),
        (on_gpu(X.astype("float64")), "'x' must be float32, but is float64"),
        (on_gpu(X.T), "size 2 instead of 3 on axis 1"),
        (on_gpu(X[0]), "rank 1 instead of 2"),
        (Strided(np.asfortranarray(X), (2, 0)), "'x' is not contiguous"),
        (Withheld(X, (2, 0)), "'x' cannot be read through DLPack: it requires a gradient"),
    ]:
        with pytest.raises(gr.FeedError, match=cause):
            session.run({"x": wrong})


@pytest.mark.parametrize("graphs", [False, True])
@on_stub_gpu
def test_the_loop_equals_single_runs(gpu, patch, graphs):
    NumpyToolchain(gpu, patch)
    session = stepper(cuda=CudaOptions(graphs=graphs))
    history = train(session, BATCHES, epochs=2, progress=False)
    np.testing.assert_equal(session.state, state_after(BATCHES * 2))
    expected = train(stepper("cpu"), BATCHES, epochs=2, progress=False)
    np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-5)


@on_stub_gpu
def test_the_loop_uploads_and_reads_the_loss_while_a_step_runs(gpu, patch):
    NumpyToolchain(gpu, patch)
    session = stepper("cuda:1")
    train(session, BATCHES[:2], progress=False)
    gpu.reset()
    train(session, BATCHES[:3], progress=False)
    batch, check, loss = ["upload"] * 2, "download", "download"
    later = [*batch, "wait", check, "replay", loss]
    expected = [*batch, "replay", *later, *later, "wait", check, loss]
    first = gpu.log.index("upload")  # before and after the steps, the loop reads state
    assert gpu.log[first : first + len(expected)] == expected, gpu.log
    assert gpu.waited_on == {1: 3}


@pytest.mark.parametrize("place", [0, 3, 5])
@pytest.mark.parametrize("fault", ["label", "shape", "iterator"])
@on_stub_gpu
def test_a_failure_in_the_loop_keeps_all_steps_before_it(gpu, patch, place, fault):
    def batches(epoch):
        yield from BATCHES[:place]
        if fault == "iterator":
            raise gr.FeedError("the iterator broke")
        yield BATCHES[0] | {"labels": np.full(10 if fault == "label" else (10, 1), 3)}
        yield from BATCHES[place:]

    NumpyToolchain(gpu, patch)
    session = stepper()
    with pytest.raises(gr.FeedError, match="3, in row 0 of" if fault == "label" else fault):
        train(session, batches, progress=False)
    np.testing.assert_equal(session.state, state_after(BATCHES[:place]))


@on_stub_gpu
def test_the_loop_takes_the_branch_that_the_running_step_selects(gpu, patch):
    NumpyToolchain(gpu, patch)
    x, total, adds = gr.input("x", ()), gr.state("total", 0.0), gr.state("adds", True, "bool")
    following = gr.cond(adds, lambda: total + x, lambda: total * x)
    session = gr.compile(gr.Graph({"loss": following}, updates={total: following, adds: ~adds}))
    history = train(session, [{"x": n} for n in (1, 2, 3, 4)], progress=False)
    assert (session.state["total"], history["loss"]) == (20, [(1 + 2 + 5 + 20) / 4])


@on_stub_gpu
def test_the_loop_names_the_step_that_diverged(gpu, patch):
    NumpyToolchain(gpu, patch)
    ruinous = BATCHES[1] | {"x": BATCHES[1]["x"] * np.nan}
    with pytest.raises(gr.GradirError, match="not finite after step 2"):
        train(stepper(), [BATCHES[0], ruinous, *BATCHES], progress=False)


@on_stub_gpu
def test_the_data_may_use_the_session_between_batches(gpu, patch):
    def meddle(session):
        for number, batch in enumerate(BATCHES):
            assert session.state["optimizer.step"] == 2 * number
            session.load_state({"w1": session.state["w1"] / 2})
            session.run(BATCHES[0])
            yield batch

    NumpyToolchain(gpu, patch)
    cuda, cpu = stepper(), stepper("cpu")
    found, expected = (train(s, meddle(s), progress=False)["loss"] for s in (cuda, cpu))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert_all_close(cuda.state, cpu.state, 1e-4)


@on_stub_gpu
def test_an_interrupted_loop_resumes_bit_equal(gpu, patch, tmp_path):
    def batches(epoch):
        for number, batch in enumerate(BATCHES):
            if (epoch, number) == stop:
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    NumpyToolchain(gpu, patch)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = {"epochs": 2, "progress": False}
    whole, stop = stepper(), None
    expected = train(whole, batches, **options)
    options |= {"checkpoint": tmp_path / "run.safetensors", "resume": True}
    for stop in [(0, 2), (1, 0), (1, 4)]:
        with pytest.raises(KeyboardInterrupt):
            train(session := stepper(), batches, **options)
        assert session.state["optimizer.step"] == 5 * stop[0] + stop[1] + 1
    session, stop = stepper(), None
    assert train(session, batches, **options) == expected
    np.testing.assert_equal(session.state, whole.state)


@pytest.mark.parametrize("kind", ["plain", "sharded"])
@on_stub_gpu
def test_training_takes_data_on_the_gpu(gpu, patch, kind):
    NumpyToolchain(gpu, patch)
    make = gr.compile if kind == "plain" else ShardedSession
    host = {"x": trainee.X.astype("f"), "labels": trainee.DATA["labels"]}
    device = {name: on_gpu(array) for name, array in host.items()}
    options = {"epochs": 2, "progress": False}
    for ours, theirs in [(device, host), ([device], [host])]:
        found, expected = (train(make(trainee.step()), data, **options) for data in (ours, theirs))
        assert found == expected
