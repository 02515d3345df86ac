"""Generated CUDA from end to end, on onnxruntime's CUDA provider over stub libraries."""

import warnings
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import pytest

import gradir as gr
from gradir.extras import require_extra
from gradir.ir import CUDA
from gradir.ir.errors import FallbackWarning
from gradir.runtime import planning
from gradir.runtime.cuda.self_test import self_test_problem
from gradir.runtime.cuda.toolchain import CudaToolchain
from tests.runtime.test_cuda_provider import assert_only_replays
from tests.support.checks import assert_all_close
from tests.support.networks import image_batch, image_step
from tests.support.stub_gpu import on_stub_gpu
from tests.support.stub_gpu.emulated import EmulatedToolchain


def new_machine(gpu, patch, cache):
    patch.setenv("GRADIR_CACHE", cache)
    patch.setattr(planning, "_LEAST_STEP_FLOPS", 0)
    self_test_problem.cache_clear()
    planning._warn_once.cache_clear()
    return EmulatedToolchain(gpu, patch)


@on_stub_gpu
def test_the_self_test_runs_once_and_then_steps_are_only_replayed(gpu, patch):
    with (
        TemporaryDirectory() as cache,
        warnings.catch_warnings(action="error", category=FallbackWarning),
    ):
        toolchain = new_machine(gpu, patch, cache)
        assert self_test_problem(CUDA) is None and toolchain.launches > 0
        toolchain = new_machine(gpu, patch, cache)
        assert self_test_problem(CUDA) is None and toolchain.launches == 0
        gpu.log.clear()
        session, reference = gr.compile(image_step()), gr.compile(image_step(), device="cpu")
        assert_only_replays(gpu, session, image_batch(2), lambda: toolchain.launches)
        for _ in range(5):
            reference.run(image_batch(2))
        assert_all_close(session.state, reference.state, 1e-3)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("values", "self-test fails on cuda: .* trains differently"),
        ("call", "self-test fails on cuda: TypeError"),
        ("library", "do not load: OSError"),
        ("extra", "pip install"),
    ],
)
@on_stub_gpu
def test_a_broken_installation_stays_portable_and_says_why(gpu, patch, fault, cause):
    with TemporaryDirectory() as cache:
        toolchain = new_machine(gpu, patch, cache)
        if fault == "values":
            toolchain.library_factor = 1.1
        elif fault == "call":
            patch.setattr("gradir.runtime.cuda.toolchain.choose_plan", Mock(side_effect=TypeError))
        elif fault == "library":
            patch.setattr(CudaToolchain, "versions", Mock(side_effect=OSError))
        else:
            patch.setattr(
                CudaToolchain, "versions", lambda _: require_extra("absent", "cuda", "it")
            )
        with pytest.warns(FallbackWarning, match=cause):
            plan = gr.plan(image_step(), sizes={"batch": 2})
        assert plan.kernels == "portable"
        with pytest.raises(gr.DeviceError, match=cause):
            gr.compile(image_step(), kernels="generated").run(image_batch(2))
    self_test_problem.cache_clear()
