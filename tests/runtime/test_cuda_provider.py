"""Sessions on onnxruntime's CUDA provider, over stub libraries."""

import gc
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import gradir as gr
from gradir.ir import CUDA
from gradir.onnx.importer import import_model
from gradir.onnx.stateless import without_counter
from gradir.ops.random import dropout
from gradir.ops.trigonometry import Tan
from gradir.runtime import CudaOptions, devices, executable, loading
from gradir.runtime.gpus import SharedLock
from gradir.runtime.loading import ops_on_host
from tests.support.checks import assert_all_close
from tests.support.networks import image_batch, image_step
from tests.support.onnx_models import make_model
from tests.support.stub_gpu import on_stub_gpu
from tests.support.stub_gpu.kernels import NumpyToolchain

RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))


def executables(session):
    return list(session._program._executables.values())


def doubler(size=3, **options):
    return gr.compile(gr.Graph({"y": gr.input("x", (size,)) * 2}), device="cuda", **options)


def assert_only_replays(gpu, session, feeds, launches):
    """Every node is on the GPU, and once both sides are captured a step is a single launch."""
    for _ in range(2):
        session.run(feeds)
    (loaded,) = executables(session)
    parts = loaded.session.get_provider_graph_assignment_info()
    kinds = {node.op_type for part in parts for node in part.get_nodes()}
    assert kinds and not kinds & {"MemcpyFromHost", "MemcpyToHost"}
    assert (ops_on_host(loaded.session), gpu.log.count("capture")) == ([], 2)
    assert launches() > 0
    gpu.log.clear()
    before = launches()
    for _ in range(3):
        session.run(feeds)
    results = len(session.graph.outputs) + len(loaded.plan.graph.checks)
    assert gpu.log == [*["upload"] * len(feeds), "replay", *["download"] * results] * 3
    assert launches() == before


@pytest.mark.parametrize("precision", ["float32", "float16"])
@on_stub_gpu
def test_a_portable_step_is_placed_whole_and_replayed(gpu, patch, precision):
    # No kernel runs to compute the checks.
    patch.setattr(executable.Executable, "_report", lambda *arguments: None)
    session = gr.compile(image_step(precision=precision), kernels="portable")
    assert session.device == "cuda"
    assert_only_replays(gpu, session, image_batch(2), lambda: gpu.kernels)


@on_stub_gpu
def test_a_step_through_the_bridge_needs_no_python_after_capture(gpu, patch):
    toolchain = NumpyToolchain(gpu, patch)
    assert_only_replays(gpu, gr.compile(image_step()), image_batch(2), lambda: toolchain.launches)


@pytest.mark.parametrize("graphs", [False, True])
@on_stub_gpu
def test_capturing_a_graph_advances_the_state_once(gpu, patch, graphs):
    NumpyToolchain(gpu, patch)
    options = CudaOptions(graphs=graphs)
    cuda, cpu = (gr.compile(image_step(), device=d, cuda=options) for d in ("cuda", "cpu"))
    for seed, size in enumerate([2, 2, 3, 2, 2]):
        assert_all_close(cuda.run(image_batch(size, seed)), cpu.run(image_batch(size, seed)), 1e-4)
    assert_all_close(cuda.state, cpu.state, 1e-3)
    assert (cuda.state["optimizer.step"], gpu.log.count("capture")) == (5, 3 * graphs)


@on_stub_gpu
def test_a_graph_without_state_is_captured_once(gpu, patch):
    NumpyToolchain(gpu, patch)
    session = doubler()
    assert [session.run({"x": [n] * 3})["y"][0] for n in range(4)] == [0, 2, 4, 6]
    assert gpu.log.count("capture") == 1


@on_stub_gpu
def test_an_executable_that_is_run_directly_reads_each_runs_feeds(gpu, patch):
    NumpyToolchain(gpu, patch)
    session = doubler()
    session.run({"x": [0] * 3})
    run = executable.Executable(executables(session)[0].plan).run
    assert [run({"x": np.full(3, n, "f")})["y"][0] for n in range(4)] == [0, 2, 4, 6]


@pytest.mark.parametrize("shares_its_input", [False, True])
@on_stub_gpu
def test_a_node_on_the_host_is_not_captured_and_sees_each_runs_feeds(gpu, patch, shares_its_input):
    x, w = gr.input("x", (3,)), gr.input("w", (3,))
    outputs = {"y": Tan()(x), "z": -(x if shares_its_input else w)}
    session = gr.compile(gr.Graph(outputs, inputs=[x, w]))
    with pytest.warns(gr.FallbackWarning, match="not replayed .*: the host runs Tan"):
        for values in np.random.default_rng(0).random((4, 3), np.float32):
            found = session.run({"x": values, "w": values})["y"]
            np.testing.assert_allclose(found, np.tan(values), rtol=1e-5)
    assert "capture" not in gpu.log


@on_stub_gpu
def test_onnxruntime_itself_would_capture_around_a_node_on_the_host(gpu, patch):
    model = make_model("g (float[3] x, float[3] w) => (float[3] y, float[3] z) {y=Tan(x) z=Neg(w)}")
    assert not devices.cuda_problem(CUDA)
    providers = [("CUDAExecutionProvider", {"enable_cuda_graph": 1})]
    session = ort.InferenceSession(model.SerializeToString(), providers=providers)
    assert session.get_provider_options()["CUDAExecutionProvider"]["enable_cuda_graph"] == "1"
    assert loading.inputs_on_host(session) == ["x"]


@on_stub_gpu
def test_an_input_that_a_kernel_reads_on_the_host_is_not_frozen(gpu, patch):
    text = """g (float[3] x, float fill) => (float[5] y) <int64[2] pads = {1, 1}> {
        y = Pad(x, pads, fill) }"""
    patch.setattr("gradir.onnx.importer.walker.registered_converters", dict)
    session = gr.compile(import_model(make_model(text)))
    with pytest.warns(gr.FallbackWarning, match="the host reads 'fill'"):
        session.run({"x": [1, 2, 3], "fill": 7})
    assert "capture" not in gpu.log


@on_stub_gpu
def test_an_unused_input_does_not_prevent_capture(gpu, patch):
    x, unused = gr.input("x", (3,)), gr.input("unused", (3,))
    gr.compile(gr.Graph({"y": -x}, inputs=[x, unused])).run({"x": [1] * 3, "unused": [1] * 3})
    assert gpu.log.count("capture") == 1


@on_stub_gpu
def test_control_flow_is_not_captured(gpu, patch):
    x = gr.input("x", ())
    session = gr.compile(gr.Graph({"y": gr.cond(x > 0, lambda: x * 2, lambda: -x)}))
    session.run({"x": 1})
    assert "capture" not in gpu.log
    assert "not every run launches the same work" in str(executables(session)[0].plan)


NOISY = "g (float[3] x) => (float[3] y) { noise = RandomNormalLike(x)  y = Add(x, noise) }"


@on_stub_gpu
def test_imported_noise_is_new_in_every_replay(gpu, patch):
    NumpyToolchain(gpu, patch)
    session = gr.compile(import_model(make_model(NOISY)))
    assert len({session.run({"x": [0] * 3})["y"][0] for _ in range(6)}) == 6
    assert gpu.log.count("replay") == 6


@pytest.mark.skipif(RELEASE < (1, 32), reason="CUDA lacks BitShift and BitwiseXor")
@pytest.mark.parametrize("op", ["RandomNormalLike(x)", "Bernoulli(x)", "Multinomial(x)"])
@on_stub_gpu
def test_portable_noise_is_placed_whole_and_replayed(gpu, patch, op):
    model = make_model(f"g (float[2, 3] x) => (y) {{ y = {op} }}")
    session = gr.compile(import_model(model), kernels="portable")
    assert_only_replays(gpu, session, {"x": np.zeros((2, 3))}, lambda: gpu.kernels)


@on_stub_gpu
def test_noise_that_onnxruntime_draws_is_not_captured(gpu, patch):
    opaque = import_model(make_model(NOISY), count_noise=False)
    stateless = without_counter(gr.Graph({"y": dropout(gr.input("x", (3,)), 0.5)}))
    for graph in (opaque, stateless):
        session = gr.compile(graph)
        session.run({"x": [0] * 3})
        assert "may draw new random numbers" in str(executables(session)[0].plan)
    assert "capture" not in gpu.log


@on_stub_gpu
def test_a_kernel_that_refuses_capture_still_runs(gpu, patch):
    def refuse():
        if gpu.is_capturing:
            raise RuntimeError("operation not permitted when stream is capturing")

    NumpyToolchain(gpu, patch).on_launch = refuse
    session = doubler()
    with pytest.warns(gr.FallbackWarning, match="the capture fails"):
        assert [session.run({"x": [n] * 3})["y"][0] for n in (1, 2, 3)] == [2, 4, 6]


@on_stub_gpu
def test_half_a_graph_is_never_replayed(gpu, patch):
    def interrupt():
        if gpu.is_capturing and gpu.log.count("capture") == 1:
            raise KeyboardInterrupt

    NumpyToolchain(gpu, patch).on_launch = interrupt
    session = doubler()
    with pytest.raises(gr.FeedError, match="KeyboardInterrupt"):
        session.run({"x": [1] * 3})
    assert [session.run({"x": [n] * 3})["y"][0] for n in (2, 3)] == [4, 6]


@on_stub_gpu
def test_a_capture_holds_off_other_threads_and_destructors(gpu, patch):
    toolchain, other, doomed = NumpyToolchain(gpu, patch), doubler(), [doubler(2**20)]
    other.run({"x": [0] * 3})
    doomed[0].run({"x": np.zeros(2**20, "f")})
    results = []
    thread = threading.Thread(target=lambda: results.append(other.run({"x": [4] * 3})["y"][0]))

    def disturb():
        if gpu.is_capturing and doomed:
            doomed.clear()
            gc.collect()
            thread.start()
            thread.join(0.2)

    toolchain.on_launch, held = disturb, gpu.allocated
    assert doubler().run({"x": [1] * 3})["y"][0] == 2
    thread.join()
    assert results == [8] and "refused" not in gpu.log and gpu.allocated < held


def test_readers_of_the_shared_lock_may_both_become_writers():
    lock, both_reading, inside = SharedLock(), threading.Barrier(2), []

    def upgrade(name):
        with lock.shared():
            both_reading.wait(timeout=60)
            with lock.exclusive(), lock.shared(), lock.exclusive():
                inside.append(name)
                time.sleep(0.01)
                inside.append(name)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(upgrade, "ab", timeout=60))
    assert "".join(inside) in ("aabb", "bbaa")


@on_stub_gpu
def test_threads_share_a_training_session(gpu, patch):
    NumpyToolchain(gpu, patch)
    total = gr.state("total", 0.0)
    session = gr.compile(gr.Graph({}, updates={total: total + gr.input("x", ())}))
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda x: session.run({"x": x}), range(30)))
    assert session.state["total"] == sum(range(30)) and "refused" not in gpu.log


@on_stub_gpu
def test_old_shapes_give_way_when_the_gpu_is_full(gpu, patch):
    x = gr.input("x", ("n", 2**18))
    session = gr.compile(gr.Graph({"y": gr.exp(gr.tanh(x)).sum(1)}), kernels="portable")
    batches = [{"x": np.zeros((n, 2**18), "f")} for n in range(16, 10, -1)]
    for batch in batches[:2]:
        session.run(batch)
    held = gpu.allocated
    session._program._drop_oldest()
    arena = held - gpu.allocated
    assert arena >= 2 * batches[1]["x"].nbytes  # each shape has its own
    gpu.capacity = gpu.allocated + 3 * arena
    with pytest.warns(RuntimeWarning, match="no room for all the input shapes"):
        for batch in batches:
            session.run(batch)
    assert 1 < len(executables(session)) < len(batches)


@on_stub_gpu
def test_the_options_reach_the_provider(gpu, patch):
    options = CudaOptions(tf32=False, graphs=False, cudnn_search="heuristic")
    session = gr.compile(gr.Graph({"y": -gr.input("x", ())}), device="cuda:1", cuda=options)
    session.run({"x": 1})
    found = executables(session)[0].session.get_provider_options()["CUDAExecutionProvider"]
    expected = {
        "device_id": "1",
        "use_tf32": "0",
        "enable_cuda_graph": "0",
        "cudnn_conv_algo_search": "HEURISTIC",
        "cudnn_conv_use_max_workspace": "1",
    }
    assert found.items() >= expected.items()


@on_stub_gpu
def test_a_silent_fallback_to_the_cpu_is_an_error(gpu, patch):
    session = doubler()
    patch.setattr(ort.InferenceSession, "get_providers", lambda _: ["CPUExecutionProvider"])
    with pytest.raises(gr.DeviceError, match="fell back from cuda to the CPU"):
        session.run({"x": [1] * 3})


@on_stub_gpu
def test_a_gpu_whose_cudnn_fails_is_not_chosen(gpu, patch):
    patch.setattr(devices, "cuda_problem", devices.cuda_problem.__wrapped__)
    gpu.answer("cudnnBackendFinalize", lambda: 3000)
    try:
        assert gr.compile(image_step()).device == "cpu"
        with pytest.raises(gr.DeviceError, match=r"a convolution fails \(CUDNN.*pip install"):
            doubler()
    finally:
        gpu.answer("cudnnBackendFinalize", lambda: 0)
