import os

import onnxruntime as ort
import pytest

from gradir.ir import CUDA
from gradir.runtime.devices import cuda_problem


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := cuda_problem(CUDA)):
        pytest.skip(problem)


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
