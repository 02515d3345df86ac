"""The CUDA path: kernels by table, the session's protocol by a stand-in, and values on a GPU."""

from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

import gradir as gr
from gradir.ir import CUDA
from gradir.onnx import export
from gradir.ops.slicing import Pad
from gradir.runtime import CudaOptions, devices
from tests.support.checks import assert_all_close
from tests.support.cuda_kernels import KERNELS, kernels_needed
from tests.support.networks import image_batch, image_step
from tests.support.table import SIZES, each_row, value_graph

EXACT = CudaOptions(tf32=False)


@each_row
def test_every_emitted_op_has_a_cuda_kernel(row):
    graph = value_graph(row)
    for form in (graph, gr.optimize(graph.with_sizes(SIZES[1]), device="cuda")):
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
    assert_follows_the_cpu(CudaOptions(tf32=False, graphs=graphs))


def assert_follows_the_cpu(options):
    cuda, cpu = (gr.compile(image_step(), device=d, cuda=options) for d in ("cuda", "cpu"))
    for seed, size in enumerate([2, 2, 3, 2, 2]):
        assert_all_close(cuda.run(image_batch(size, seed)), cpu.run(image_batch(size, seed)), 1e-4)
    assert_all_close(cuda.state, cpu.state, 1e-3)
    assert cuda.state["optimizer.step"] == 5


@pytest.fixture
def fake_gpu(monkeypatch):
    """The CPU, behaving as onnxruntime documents CUDA graphs: the first run of each graph id
    executes three times, and later ones use the buffers of that run whatever is bound."""
    gpu = SimpleNamespace(opened=[], accepts_graphs=True, works=True)
    from_numpy = ort.OrtValue.ortvalue_from_numpy

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **others):
            self.cuda, self.captured = providers[0][1] if len(providers) > 1 else {}, {}
            if self.cuda.get("enable_cuda_graph") and not gpu.accepts_graphs:
                raise RuntimeError("not all nodes are on CUDA")
            super().__init__(model, options, providers=providers[-1:], **others)
            gpu.opened += [self.cuda] if self.cuda else []

        def get_providers(self):
            return ["CUDAExecutionProvider"] * gpu.works + super().get_providers()

        def run_with_iobinding(self, binding, options):
            if self.cuda.get("enable_cuda_graph"):
                graph = options.get_run_config_entry("gpu_graph_id")
                for _ in range(2 * (graph not in self.captured)):
                    super().run_with_iobinding(binding)
                binding = self.captured.setdefault(graph, binding)
            super().run_with_iobinding(binding)

    monkeypatch.setattr(devices, "cuda_problem", lambda target: None)
    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", lambda array, *_: from_numpy(array))
    return gpu


def test_capturing_a_graph_advances_the_state_once(fake_gpu):
    assert_follows_the_cpu(CudaOptions())
    assert [options["enable_cuda_graph"] for options in fake_gpu.opened] == [1, 1]


def test_a_model_that_cannot_be_captured_still_runs(fake_gpu):
    fake_gpu.accepts_graphs = False
    assert_follows_the_cpu(CudaOptions())
    assert [options["enable_cuda_graph"] for options in fake_gpu.opened] == [0, 0]


def test_control_flow_is_not_captured(fake_gpu):
    x = gr.input("x", ())
    session = gr.compile(gr.Graph({"y": gr.cond(x > 0, lambda: x * 2, lambda: -x)}))
    assert [session.run({"x": value})["y"] for value in (1, -3)] == [2, 3]
    assert (session.device, fake_gpu.opened[0]["enable_cuda_graph"]) == ("cuda", 0)


def test_the_options_reach_the_provider(fake_gpu):
    options = CudaOptions(tf32=False, graphs=False, cudnn_search="heuristic")
    gr.compile(image_step(), device="cuda:1", cuda=options).run(image_batch(1))
    assert fake_gpu.opened == [
        {
            "device_id": 1,
            "use_tf32": 0,
            "enable_cuda_graph": 0,
            "cudnn_conv_algo_search": "HEURISTIC",
            "cudnn_conv_use_max_workspace": 1,
        }
    ]


def test_a_silent_fallback_to_the_cpu_is_an_error(fake_gpu):
    fake_gpu.works = False
    with pytest.raises(gr.DeviceError, match="fell back from cuda to the CPU"):
        gr.compile(image_step(), device="cuda").run(image_batch(1))


def test_integers_are_padded_without_the_op_that_cuda_lacks(fake_gpu):
    values = np.arange(6).reshape(2, 3) + 2**60
    graph = gr.Graph({"y": Pad(((1, 0), (-1, 2)))(gr.input("x", ("n", 3), "int64"))})
    assert kernels_needed(export(graph, CUDA).model) <= KERNELS
    found = gr.compile(graph, device="cuda").run({"x": values})
    assert_all_close(found, {"y": np.pad(values[:, 1:], [(1, 0), (0, 2)])})
