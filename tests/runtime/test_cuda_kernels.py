"""Generated kernels and cuDNN on a GPU, against portable kernels on the CPU."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import CUDA
from gradir.runtime import CudaOptions
from gradir.runtime.cuda.self_test import sample_step, self_test_problem
from tests.support.checks import assert_all_close
from tests.support.cuda_cases import (
    FLOATS,
    LIBRARY_ROWS,
    MODELS,
    SCHEDULE_ROWS,
    assert_portable_values,
    assert_trains_as_portable,
    model_case,
    row_case,
    run_once,
    table_rows,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:running portable kernels")]
each_float = pytest.mark.parametrize("dtype", FLOATS)
each_kind = pytest.mark.parametrize("kernels", ["generated", "portable"])
SHARES = 6


def on_gpu(graph, kernels="generated", **options):
    return gr.compile(graph, device="cuda", kernels=kernels, **options)


def test_the_self_test_passes():
    assert self_test_problem(CUDA) is None


@each_float
@pytest.mark.parametrize("share", range(SHARES))
def test_every_op_gives_the_portable_values(share, dtype):
    failures = []
    for row in table_rows(dtype)[share::SHARES]:
        graph, feeds = row_case(row, dtype)
        try:
            assert_portable_values(run_once(on_gpu(graph), feeds), graph, feeds, dtype, row.name)
        except (AssertionError, gr.GradirError) as error:
            failures.append(f"{row.name}: {str(error)[:400]}")
    assert not failures, "\n".join(failures)


@each_float
@pytest.mark.parametrize("row", SCHEDULE_ROWS + LIBRARY_ROWS, ids=lambda row: row.name)
def test_schedules_and_cudnn_give_the_portable_values_in_every_replay(row, dtype):
    graph, feeds = row_case(row, dtype)
    session = on_gpu(graph)
    first = session.run(feeds)
    assert_portable_values(first, graph, feeds, dtype, row.name)
    for _ in range(3):
        assert_all_close(session.run(feeds), first, 0)


@each_kind
@each_float
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_on_the_cpu(name, dtype, kernels):
    step, feeds = model_case(name, dtype)
    assert_trains_as_portable(run_once(on_gpu(step, kernels), feeds), name, dtype)


@each_kind
@each_float
@pytest.mark.parametrize("memory", ["checkpoint", "reversible", "1MiB"])
def test_a_memory_mode_trains_as_on_the_cpu(memory, dtype, kernels):
    step, feeds = model_case("revnet", dtype, memory)
    assert_trains_as_portable(run_once(on_gpu(step, kernels), feeds), "revnet", dtype)


@each_kind
@pytest.mark.parametrize(
    ("precision", "scale"),
    [("float32", {}), ("float16", {}), ("float16", {"loss_scale": "dynamic"}), ("bfloat16", {})],
    ids=str,
)
def test_a_batch_is_learnt_by_heart(precision, scale, kernels):
    logits, rng = MODELS["resnet"](), np.random.default_rng(0)
    loss = nn.cross_entropy(np.arange(4), logits)
    step = gr.training_step(
        gr.Graph({"loss": loss}), optim.Adam(0.02), precision=precision, **scale
    )
    session, feeds = on_gpu(step, kernels), {"x": rng.normal(size=step.inputs["x"].shape)}
    losses = [session.run(feeds)["loss"] for _ in range(60)]
    assert losses[-1] < 0.02 * losses[0]


def test_resuming_is_bit_equal_with_timed_plans():
    step, rng = sample_step(half_attention=True), np.random.default_rng(0)
    batches = [
        {"images": rng.normal(size=(4, 16, 16, 3)), "tokens": rng.integers(10, size=(4, 16))}
        for _ in range(6)
    ]
    whole = on_gpu(step, cuda=CudaOptions())
    for batch in batches[:3]:
        whole.run(batch)
    resumed = on_gpu(step.with_state(whole.state), cuda=CudaOptions())
    for batch in batches[3:]:
        assert whole.run(batch) == resumed.run(batch)
    assert_all_close(resumed.state, whole.state, 0)


@pytest.mark.parametrize("options", [{"tune": True}, {"atrous": "space-to-batch"}], ids=str)
def test_space_to_batch_is_timed_and_trains_alike(options):
    (step, feeds), report = model_case("dilated", "float32"), gr.Report()
    found = run_once(on_gpu(step, report=report, **options), feeds)
    assert_trains_as_portable(found, "dilated", "float32")
    assert ("of the time, measured" in str(report)) == ("tune" in options)
