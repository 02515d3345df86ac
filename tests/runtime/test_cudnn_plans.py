"""How cuDNN's plans are built and timed, with the driver and cuDNN mocked."""

import threading
from unittest.mock import MagicMock

import pytest

from gradir.ir import CUDA
from gradir.ir.errors import DeviceError
from gradir.runtime import CudaOptions, gpus
from gradir.runtime.cuda import cudnn_graphs, cudnn_plans, driver


def test_a_timing_captures_with_no_other_thread_on_the_gpu(monkeypatch):
    bindings, order = MagicMock(), []

    def use_the_gpu():
        with gpus.using(CUDA):
            order.append("other thread")

    def call(function, *arguments):
        order.append(function)
        if function == "cuStreamBeginCapture":
            other.start()
            other.join(0.2)
        return b"GPU" if function == "cuDeviceGetName" else 1

    other = threading.Thread(target=use_the_gpu)
    monkeypatch.setattr(gpus, "_call", lambda *arguments: None)
    monkeypatch.setattr(gpus, "_primary_context", lambda index: None)
    monkeypatch.setattr(driver, "_bindings", lambda: bindings)
    monkeypatch.setattr(driver, "call", call)
    with gpus.using(CUDA):
        driver.Device(0).time(lambda addresses, stream: None, [])
    other.join()
    assert order[-1] == "other thread"


def test_no_plan_is_built_on_the_stream_of_an_earlier_session(monkeypatch):
    cudnn, device, streams, built_on = MagicMock(), MagicMock(), {}, []

    def build_graph(problem, handle):
        built_on.append(streams.get(handle, 0))
        return MagicMock(get_execution_plan_count=lambda: 1)

    cudnn.set_stream = streams.__setitem__
    monkeypatch.setattr(cudnn_plans, "frontend", lambda: cudnn)
    monkeypatch.setattr(cudnn_plans, "build_graph", build_graph)
    for stream in (7, 8):
        plan = cudnn_plans.choose_plan(MagicMock(), device, CudaOptions(cudnn_search="heuristic"))
        plan.launch([16, 32], stream)
    assert built_on == [0, 0]


def test_a_cudnn_that_replays_from_freed_memory_is_refused(monkeypatch):
    cudnn = MagicMock()
    monkeypatch.setattr(cudnn_graphs, "require_extra", lambda *arguments: cudnn)
    cudnn.backend_version.return_value = 91500
    with pytest.raises(DeviceError, match="older than"):
        cudnn_graphs.frontend.__wrapped__()
    cudnn.backend_version.return_value = 91501
    assert cudnn_graphs.frontend.__wrapped__() is cudnn
