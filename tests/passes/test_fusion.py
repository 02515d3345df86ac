"""What fusion joins, what it stores, and what it leaves to onnxruntime."""

import numpy as np
import pytest

import gradir as gr
from gradir import models, nn, optim
from gradir.ir import evaluate
from gradir.passes import peak_memory
from gradir.passes.fusion.nests import Fused
from gradir.passes.lowering.linear_maps import factorized
from gradir.runtime.tuning import DeviceTimer
from tests.support import deep_networks as nets
from tests.support.checks import assert_all_close, run_exported
from tests.support.generated import normal_feeds


def planned(graph, **options):
    return gr.plan(graph, device="cpu", kernels="generated", **options)


def kernels_of(graph, **options):
    return [node for node in planned(graph, **options).graph.nodes if isinstance(node.op, Fused)]


def count(plan, kind):
    nests = [nest for n in plan.graph.nodes if isinstance(n.op, Fused) for nest in n.op.nests]
    return sum(node.op.kind == kind for nest in nests for node in nest.body.nodes)


def convolutional_step(data_format="NHWC", channels=24):
    shape = (4, 13, 11, channels) if data_format == "NHWC" else (4, channels, 13, 11)
    y, rng = gr.input("x", shape), np.random.default_rng(0)
    for index, rate in enumerate([1, 2, 2]):
        w = gr.parameter(f"w{index}", rng.normal(0, 0.1, (3, 3, channels, channels)))
        y = nn.atrous_conv2d(y, w, rate, "SAME", data_format=data_format)
        y = nn.relu(nn.BatchNorm(f"n{index}", channels, data_format=data_format)(y, training=True))
    return gr.training_step(gr.Graph({"loss": gr.mean(y * y)}), optim.SGD(0.1, 0.9))


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_convolutions_take_in_rates_norms_activations_and_updates(data_format):
    kernels = kernels_of(convolutional_step(data_format))
    convolutions = [node for node in kernels if node.op.nests[0].has_anchor]
    images = {y for node in kernels for y in node.outputs if y.size == 4 * 13 * 11 * 24}
    assert len(convolutions) == 3 + 2 + 3
    assert len(kernels) <= len(convolutions) + 4
    assert len(images) <= 2 * 3 + (data_format == "NCHW")  # a result and a gradient for each layer


@pytest.mark.parametrize("function", [nn.softmax, nn.log_softmax, nn.layer_norm])
def test_a_row_function_and_its_gradient_are_one_pass(function):
    x, g = gr.input("x", (6, 50, 300)), gr.input("g", (6, 50, 300))
    plan = planned(gr.Graph({"dx": gr.gradients(function(x * 2), x, g)}))
    assert (plan.launches, plan.bytes_moved) == (1, 3 * 4 * x.size)


def test_index_maps_move_no_data_of_their_own():
    x = gr.input("x", (8, 12, 16))
    y = gr.concatenate([gr.flip(x, 0)[:, ::2], gr.pad(x, [(0, 0), (0, 1), (0, 0)])], 1)
    plan = planned(gr.Graph({"y": gr.exp(y.transpose(2, 0, 1).reshape(4, -1))}))
    assert (plan.launches, plan.bytes_moved) == (1, 4 * (x.size + y.size))


def test_many_small_updates_share_kernels():
    weights = [gr.parameter(f"w{index}", np.ones(index + 2)) for index in range(60)]
    updates = optim.Adam().updates({w: gr.input(f"d{w.name}", w.shape) for w in weights})
    assert len(kernels_of(gr.Graph({}, updates=updates))) <= 5


def test_a_costly_value_is_stored_and_a_cheap_one_is_not():
    x, w = gr.input("x", (64, 300)), gr.input("w", (300, 300))
    for function, kind, times in [(nn.relu, "Relu", 2), (gr.erf, "Erf", 1)]:
        y = function(x)
        assert count(planned(gr.Graph({"a": y @ w, "b": y @ w.T})), kind) == times


def test_a_fused_graph_evaluates_and_exports_like_the_original():
    step = convolutional_step(channels=5)
    fused, feeds = planned(step).graph, normal_feeds(step)
    assert_all_close(evaluate(fused, feeds), evaluate(step, feeds))
    assert_all_close(run_exported(fused, feeds), run_exported(step, feeds), 1e-4)


def test_a_reversible_peak_stays_flat():
    def peak(units, memory):
        model = models.RevNet(units=[units], widths=[16])
        logits = model(gr.input("x", (16, 32, 32, 3)), training=True)
        step = gr.training_step(gr.Graph({"loss": gr.mean(logits)}), optim.SGD(0.1), memory=memory)
        return peak_memory(planned(step).graph)

    assert peak(12, "reversible") < 1.1 * peak(3, "reversible") < peak(12, "store") / 2


def test_recomputation_survives_fusion():
    steps = [nets.step_of(nets.residual, 16, rows=4096, memory=m) for m in ("store", "checkpoint")]
    stored, recomputed = map(planned, steps)
    assert count(recomputed, "MatMul") > count(stored, "MatMul") + 8
    assert peak_memory(recomputed.graph) < 0.6 * peak_memory(stored.graph)


def test_whatever_is_left_to_onnxruntime_has_its_reason():
    x = gr.input("x", (2, 5, 5, 3), "float64")
    y = nn.conv2d(x, np.ones((3, 3, 3, 3)), 1, "SAME") @ np.ones((3, 3))
    reasons = dict(planned(gr.Graph({"y": gr.cumsum(y, 1)})).fallbacks)
    assert reasons.keys() == {"Conv", "MatMul", "CumSum"}
    assert reasons["Conv"] == reasons["MatMul"] == "it is in float64"


@pytest.mark.parametrize("favoured", ["F(2x2", "F(4x4"])
def test_tuning_times_the_generated_forms(favoured, monkeypatch, tmp_path):
    measure = DeviceTimer._measure

    def biased(timer, graph, model):
        return measure(timer, graph, model) + (favoured not in graph.nodes[-1].op.describe())

    monkeypatch.setenv("GRADIR_CACHE", str(tmp_path))
    monkeypatch.setattr(DeviceTimer, "_measure", biased)
    y = nn.conv2d(gr.input("x", (8, 16, 16, 16)), gr.input("w", (3, 3, 16, 16)), 1, "SAME")
    session = gr.compile(gr.Graph({"y": y}), device="cpu", kernels="generated", tune=True)
    assert favoured in str(session.plan())


def test_a_factorized_matrix_is_the_same_map_in_fewer_operations():
    angles = 2 * np.pi / 12 * np.outer(range(7), range(12))
    matrix = np.round(np.vstack([np.cos(angles), np.sin(angles)]), 12)
    program, values = factorized(matrix), list(np.eye(12))
    for terms in program.shared + program.rows:
        values.append(sum((weight * values[n] for n, weight in terms.items()), np.zeros(12)))
    np.testing.assert_allclose(values[-len(matrix) :], matrix, atol=1e-9)
    assert program.operations < np.count_nonzero(matrix) / 2
