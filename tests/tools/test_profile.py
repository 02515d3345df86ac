from dataclasses import replace

import numpy as np
import pytest

import gradir as gr
from gradir.runtime import profile
from gradir.runtime.profiling import RUNTIME_SCOPE
from tests.support.checks import assert_all_close
from tests.support.compilers import X, small_step
from tests.support.networks import image_batch, image_step


@pytest.mark.parametrize("kernels", ["generated", "portable"])
def test_time_is_traced_to_scopes_and_roles_without_taking_a_step(kernels):
    session = gr.compile(image_step(), kernels=kernels)
    before = session.state
    found = profile(session, image_batch(2), runs=2)
    assert_all_close(session.state, before, 0)
    assert {"features/conv", "features/norm", "head"} <= found.by_scope().keys()
    assert found.by_scope(1).keys() - {"", RUNTIME_SCOPE} == {"features", "head", "optimizer"}
    assert found.by_role().keys() - {RUNTIME_SCOPE} == {"forward", "gradient", "update"}
    for table in (found.by_op(), found.by_scope(), found.by_role()):
        assert sum(table.values()) == pytest.approx(found.total)
    assert "Kernel" not in found.by_op()
    assert found.seconds.keys() <= set(found.graph.nodes)


def test_a_generated_kernel_shares_its_time_by_work():
    with gr.scope("product"):
        y = gr.input("x", (16, 32)) @ gr.input("w", (32, 8))
    with gr.scope("activation"):
        y = gr.tanh(y)
    session = gr.compile(gr.Graph({"y": y}), device="cpu", kernels="generated")
    found = profile(session, {"x": np.ones((16, 32)), "w": np.ones((32, 8))}, runs=1)
    assert found.by_op() == {"fused MatMul": found.total}
    shares = {"product": found.total * 64 / 65, "activation": found.total / 65}
    assert found.by_scope() == pytest.approx(shares)


def test_an_update_inside_a_gradients_kernel_counts_as_an_update():
    found = profile(gr.compile(small_step(), device="cpu", kernels="generated"), {"x": X}, runs=1)
    (kernel,) = [
        k for k in found.kernels if (k.op, k.node.origin.role) == ("fused MatMul", "gradient")
    ]
    roles = replace(found, kernels=[kernel]).by_role()
    assert 0 < roles["update"] < roles["gradient"] / 10


def test_fused_kernels_keep_their_scope():
    with gr.scope("image"):
        x = gr.nn.relu(gr.nn.Conv2d("conv", 16, 16, 1)(gr.input("x", (1, 4, 4, 16))))
    with gr.scope("vector"):
        y = gr.nn.relu(gr.nn.Dense("dense", 256, 3)(x.reshape(1, -1)))
    kernels = profile(gr.Graph({"y": y}), {"x": np.ones((1, 4, 4, 16))}, runs=1).kernels
    products = [k for k in kernels if any(word in k.op for word in ("Conv", "Gemm", "MatMul"))]
    assert [k.node.origin.scope for k in products] == ["image/conv", "vector/dense"]


def test_float16_times_belong_to_the_nodes_of_the_profiled_graph():
    y = gr.nn.Dense("dense", 4, 3)(gr.input("x", (2, 4)))
    graph = gr.passes.mixed_precision(gr.Graph({"y": y}))
    found = profile(gr.compile(graph, device="cpu"), {"x": np.ones((2, 4))}, runs=1)
    assert set() < found.seconds.keys() <= set(found.graph.nodes)


def test_a_loop_is_counted_once_with_its_body():
    total, _ = gr.scan(
        lambda carry, x: (gr.sin(carry + x), carry), gr.zeros(3), gr.input("xs", (50, 3))
    )
    assert "Sin" not in profile(gr.Graph({"y": total}), {"xs": np.ones((50, 3))}, runs=1).by_op()


def test_the_command_prints_the_tables_of_a_saved_step(gradir):
    gr.save(image_step(), "step.onnx")
    lines = gradir("profile step.onnx --size batch=3 --runs 1 --depth 1 --top 4").out.splitlines()
    assert "images[3, 5, 6, 2]" in lines[0]
    assert [line for line in lines if line.startswith("by")] == ["by op", "by layer", "by role"]
    assert lines[lines.index("by op") + 5].endswith("more)")
    assert any(line.endswith("%  features") for line in lines)
    assert "at least 1" in gradir.refuses("profile step.onnx --runs 0", status=2)
