"""Plans against counts by hand, and what must survive on the way to one."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.onnx.conventions import DEVICE_KEY
from gradir.passes import peak_memory
from gradir.passes.attribution import unfuse
from gradir.passes.flops import count_flops
from gradir.passes.fusion.nests import Fused
from tests.support.checks import assert_all_close
from tests.support.networks import image_batch, image_step

BOTH = pytest.mark.parametrize("kernels", ["generated", "portable"])


def plan_of(y, kernels="generated"):
    return gr.plan(gr.Graph({"y": y}), device="cpu", kernels=kernels)


def two_layers():
    x, w = gr.input("x", (16, 32)), gr.input("w", (32, 8))
    with gr.scope("product"):
        y = x @ w
    with gr.scope("activation"):
        return gr.exp(gr.tanh(y)).reshape(-1)


def test_a_portable_plan_counts_every_op_but_the_view():
    plan = plan_of(two_layers(), "portable")
    assert (plan.launches, plan.bytes_moved) == (3, (2048 + 1024 + 512) + 2 * (512 + 512))
    assert str(plan).splitlines() == [
        "Plan for cpu with portable kernels: 3 launches, 5.5KiB moved",
        "    1      3.5KiB  MatMul  in product",
        "    2        1KiB  Tanh  in activation",
        "    3        1KiB  Exp  in activation",
    ]


def test_a_generated_plan_counts_only_what_enters_and_leaves_a_kernel():
    plan = plan_of(two_layers())
    assert (plan.launches, plan.bytes_moved) == (1, 2048 + 1024 + 512)
    assert str(plan).splitlines() == [
        "Plan for cpu with generated kernels: 1 launches, 3.5KiB moved",
        "    1      3.5KiB  Fused(MatMul, Tanh Exp)  in product, activation",
    ]
    assert peak_memory(plan.graph) == 512
    assert count_flops(plan.graph.nodes) == 16 * 8 * (2 * 32 + 2)


@BOTH
def test_an_operand_that_is_read_twice_moves_once(kernels):
    x = gr.input("x", (100,))
    assert plan_of(x * x, kernels).bytes_moved == 800


def test_a_sum_down_the_columns_takes_a_second_launch():
    x = gr.exp(gr.input("x", (512, 64)))
    rows, columns = plan_of(x.sum(1)), plan_of(x.sum(0))
    assert (rows.launches, rows.bytes_moved) == (1, 4 * (512 * 64 + 512))
    assert (columns.launches, columns.bytes_moved) == (2, 4 * (512 * 64 + 64))


def test_a_kernel_of_integers_counts_its_floating_point_work():
    plan = plan_of(gr.exp(gr.input("n", (10,), "int32").astype("float32")) > 2)
    assert count_flops(plan.graph.nodes) == 20


def test_a_small_graph_is_not_compiled_and_its_plan_says_so():
    plan = plan_of(two_layers(), "auto")
    assert plan.kernels == "portable"
    assert str(plan).splitlines()[-1].endswith("operations is not worth compiling")


@pytest.mark.parametrize("options", [{}, {"memory": "checkpoint"}, {"precision": "float16"}])
def test_opened_kernels_compute_the_same(options):
    plan = gr.plan(image_step(**options), device="cpu", kernels="generated", sizes={"batch": 2})
    opened = unfuse(plan.graph).graph
    assert not any(isinstance(node.op, Fused) for node in opened.nodes)
    assert_all_close(evaluate(opened, image_batch(2)), evaluate(plan.graph, image_batch(2)), 0)
    assert opened.updates.keys() == plan.graph.updates.keys()


def test_new_state_keeps_the_schedule():
    step = gr.optimize(image_step(), device="cpu", sizes={"batch": 2})
    loaded = step.with_state({name: x + 1 for name, x in step.state.items()})

    def order(graph):
        return [(node.op.kind, node.origin) for node in graph.nodes]

    assert order(loaded) == order(step) != order(step.replace(order=()))


def test_halves_optimised_for_cuda_are_saved_for_cuda(tmp_path):
    step = gr.optimize(image_step(precision="float16"), device="cuda")

    def saved(graph, **options):
        gr.save(graph, tmp_path / "step.onnx", **options)
        return onnx.load(tmp_path / "step.onnx")

    for graph in (step, step.with_state(step.state)):
        model = saved(graph)
        assert {entry.key: entry.value for entry in model.metadata_props}[DEVICE_KEY] == "cuda"
        assert model == saved(step, device="cuda")
    assert len(model.graph.node) < len(saved(step, device="cpu").graph.node)


@BOTH
def test_boolean_state_that_selects_a_branch_is_specialised(kernels):
    x, flag = gr.input("x", (3,)), gr.state("any name", True)
    y = gr.cond(flag, gr.sin, gr.exp, x)
    session = gr.compile(gr.Graph({"y": y}, updates={flag: ~flag}), device="cpu", kernels=kernels)
    values = np.array([0.5, 1, -2])
    for taken, other in [("Sin", "Exp"), ("Exp", "Sin"), ("Sin", "Exp")]:
        plan = str(session.plan())
        assert taken in plan and other not in plan and "Cond" not in plan
        expected = getattr(np, taken.lower())(values)
        np.testing.assert_allclose(session.run({"x": values})["y"], expected, rtol=1e-5)
    session.load_state({"any name": True})
    np.testing.assert_allclose(session.run({"x": values})["y"], np.sin(values), rtol=1e-5)
