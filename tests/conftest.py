import gc
import os
from tempfile import TemporaryDirectory

import onnxruntime as ort
import pytest

from gradir.ir import CUDA
from gradir.runtime.devices import cuda_problem
from gradir.runtime.gpus import free_memory
from gradir.runtime.loading import Settings

GPU_BYTES_PER_WORKER = 3 * 2**30  # a CUDA context, the libraries' handles, and one test's sessions


def pytest_configure(config):
    """Each run starts with an empty cache of its own, which workers and subprocesses inherit."""
    if not hasattr(config, "workerinput"):
        folder = TemporaryDirectory(prefix="gradir-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["GRADIR_CACHE"] = folder.name
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or NumPy's idle threads spin on other workers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := cuda_problem(CUDA)):
        pytest.skip(problem)


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """No more workers than the GPU has room for."""
    workers = yield
    if cuda_problem(CUDA):
        return workers
    return max(1, min(workers, free_memory(CUDA) // GPU_BYTES_PER_WORKER))


@pytest.fixture(autouse=True, scope="session")
def exact_and_frugal_on_cuda():
    """Unless a test asks, float32 is not rounded to TF32, and cuDNN tries no large workspaces."""
    changes = {"tf32": False, "cudnn_search": "heuristic", "cudnn_max_workspace": False}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in changes.items():
            patch.setitem(vars(Settings.cuda), name, value)
        yield


@pytest.fixture(autouse=True, scope="module")
def free_the_gpu():
    """A session in a reference cycle, such as a traceback's, holds its arena until a collection."""
    yield
    if not cuda_problem(CUDA):
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def share_the_cores():
    """Idle onnxruntime threads sleep, and parallel workers take one thread unless a test asks."""
    original = ort.InferenceSession.__init__

    def initialize(self, model, sess_options=None, *args, **kwargs):
        options = sess_options or ort.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if "PYTEST_XDIST_WORKER" in os.environ:
            options.intra_op_num_threads = options.intra_op_num_threads or 1
        original(self, model, options, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ort.InferenceSession, "__init__", initialize)
        yield
