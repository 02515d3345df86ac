"""The CUDA path: kernels by table, and values on a GPU."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import gradir as gr
from gradir.ir import CUDA
from gradir.onnx import export
from gradir.onnx.importer import import_model
from gradir.ops.slicing import Pad
from gradir.ops.trigonometry import Tan
from gradir.runtime import CudaOptions, train
from tests.support import trainee
from tests.support.checks import assert_all_close
from tests.support.cuda_kernels import KERNELS, kernels_needed
from tests.support.networks import image_batch, image_step
from tests.support.onnx_models import make_model
from tests.support.table import SIZES, each_row, sized, value_graph

EXACT = CudaOptions(tf32=False)


@each_row
def test_every_emitted_op_has_a_cuda_kernel(row):
    graph = value_graph(row)
    for form in (graph, gr.optimize(sized(graph, SIZES[1]), device="cuda")):
        missing = kernels_needed(export(form, CUDA).model) - KERNELS
        assert bool(missing) != row.on_cuda, missing


def test_a_training_step_needs_only_cuda_kernels():
    step = gr.optimize(image_step(), device="cuda", atrous="space-to-batch", sizes={"batch": 2})
    assert kernels_needed(export(step, CUDA, for_session=True).model) - KERNELS == set()


@pytest.mark.gpu
@each_row
def test_cuda_agrees_with_the_cpu(row):
    graph, feeds = value_graph(row), row.feeds("float32", SIZES[1], np.random.default_rng(0))
    expected = gr.compile(graph, device="cpu").run(feeds)
    assert_all_close(gr.compile(graph, device="cuda", cuda=EXACT).run(feeds), expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_training_on_cuda_follows_the_cpu(graphs):
    options = CudaOptions(tf32=False, graphs=graphs)
    cuda, cpu = (gr.compile(image_step(), device=d, cuda=options) for d in ("cuda", "cpu"))
    for seed, size in enumerate([2, 2, 3, 2, 2]):
        assert_all_close(cuda.run(image_batch(size, seed)), cpu.run(image_batch(size, seed)), 1e-4)
    assert_all_close(cuda.state, cpu.state, 1e-3)
    assert cuda.state["optimizer.step"] == 5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_integers_are_padded_without_the_op_that_cuda_lacks(device):
    values = np.arange(6).reshape(2, 3) + 2**60
    graph = gr.Graph({"y": Pad(((1, 0), (-1, 2)))(gr.input("x", ("n", 3), "int64"))})
    model = export(graph, CUDA).model
    assert kernels_needed(model) <= KERNELS
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for found in (session.run(None, {"x": values})[0], run_on(device, graph, x=values)["y"]):
        np.testing.assert_array_equal(found, np.pad(values[:, 1:], [(1, 0), (0, 2)]))


def run_on(device, graph, **feeds):
    return gr.compile(graph, device=device).run(feeds)


@pytest.mark.gpu
def test_a_training_step_is_replayed():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "runs are not replayed")
        session = gr.compile(image_step(), device="cuda", kernels="portable")
        losses = [session.run(image_batch(2))["loss"] for _ in range(6)]
    assert losses == sorted(set(map(float, losses)), reverse=True)


@pytest.mark.gpu
def test_a_node_on_the_host_sees_each_runs_feeds():
    x, w = gr.input("x", (3,)), gr.input("w", (3,))
    session = gr.compile(gr.Graph({"y": Tan()(x), "z": -w}), device="cuda")
    with pytest.warns(gr.FallbackWarning, match="the host runs Tan"):
        for values in np.random.default_rng(0).random((4, 3), np.float32):
            found = session.run({"x": values, "w": values})
            assert_all_close(found, {"y": np.tan(values), "z": -values}, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("counted", [False, True])
def test_imported_noise_is_new_in_every_run(counted):
    model = make_model("g (float[3] x) => (y) { noise = RandomNormalLike(x)  y = Add(x, noise) }")
    session = gr.compile(import_model(model, count_noise=counted), device="cuda")
    assert len({session.run({"x": [0] * 3})["y"][0] for _ in range(6)}) == 6


@pytest.mark.gpu
def test_arrays_stay_on_the_gpu_from_one_run_to_the_next():
    x, flags = gr.input("x", ("n", 3)), gr.input("flags", ("n", 3), "bool")
    session = gr.compile(gr.Graph({"y": gr.where(flags, x * 2, x), "next": ~flags}), device="cuda")
    start = np.arange(6, dtype="f").reshape(2, 3)
    results = [{"y": ort.OrtValue.ortvalue_from_numpy(start, "cuda"), "next": start > 2}]
    for _ in range(4):
        feeds = {"x": results[-1]["y"], "flags": results[-1]["next"]}
        results.append(session.run(feeds, on_device=True))
    assert results[-1]["y"].__dlpack_device__() == (2, 0)
    assert [result["y"].numpy().tolist() for result in results[::2]] == [
        (start * factor).tolist() for factor in (1, 2, 4)
    ]


@pytest.mark.gpu
def test_a_tensor_that_torch_is_still_computing_is_waited_for():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    session = gr.compile(gr.Graph({"y": gr.input("x", (4, 4)) + 1}), device="cuda")
    x = torch.zeros(4, 4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for done in range(1, 4):
            torch.cuda._sleep(100_000_000)
            y = session.run({"x": x.add_(1)}, on_device=True)["y"]
            assert torch.from_dlpack(y).unique().tolist() == [done + 1]
    for wrong, cause in [(x.T, "not contiguous"), (x.double(), "must be float32, but is float64")]:
        with pytest.raises(gr.FeedError, match=cause):
            session.run({"x": wrong})


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_the_training_loop_equals_single_runs(graphs):
    options = {"device": "cuda", "cuda": CudaOptions(graphs=graphs)}
    looped, single = (gr.compile(trainee.step(0.3), **options) for _ in range(2))
    batches = [{k: v[i : i + 10] for k, v in trainee.DATA.items()} for i in range(0, 43, 10)]
    history = train(looped, batches, epochs=3, progress=False)
    losses = [[single.run(batch)["loss"] for batch in batches] for _ in range(3)]
    expected = np.average(losses, axis=1, weights=[10, 10, 10, 10, 3])
    np.testing.assert_allclose(history["loss"], expected, rtol=1e-5)
    assert_all_close(looped.state, single.state, 1e-5)

    bad = batches[1] | {"labels": np.full(10, 3)}
    with pytest.raises(gr.FeedError, match="label is outside"):
        train(looped, [batches[0], bad, batches[2]], progress=False)
    single.run(batches[0])
    assert_all_close(looped.state, single.state, 1e-5)


@pytest.mark.gpu
def test_threads_compile_capture_and_drop_sessions_at_once():
    def losses(device):
        session = gr.compile(image_step(), device=device, cuda=EXACT, kernels="portable")
        return [session.run(image_batch(2 + seed // 3, seed))["loss"] for seed in range(6)]

    with warnings.catch_warnings(), ThreadPoolExecutor(3) as pool:
        warnings.filterwarnings("error", "runs are not replayed")
        found = list(pool.map(losses, ["cuda"] * 6))
    np.testing.assert_allclose(found, [losses("cpu")] * 6, rtol=1e-3)
