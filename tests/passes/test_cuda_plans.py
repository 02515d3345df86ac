"""What plans for CUDA hold, and how much they move. None of this needs a GPU."""

import numpy as np
import pytest

import gradir as gr
from benchmarks.frameworks.in_gradir import training_step
from benchmarks.workloads import WORKLOADS
from gradir import nn, optim
from gradir.ir import CUDA, Trait, evaluate
from gradir.ir.traversal import nested_nodes
from gradir.ops.kernel import Kernel
from gradir.ops.products import MatMul
from gradir.ops.shape import Transpose
from gradir.passes.backends import backend_for
from gradir.passes.cuda.ops import CudnnAttention, CudnnConvolution, TransposedMatMul
from gradir.passes.pipeline import Options
from gradir.passes.plan import lower
from tests.support.checks import assert_all_close, with_gradients
from tests.support.cuda_cases import MODELS, model_case


def plan_of(graph, **options):
    return lower(graph, Options(backend=backend_for(CUDA), **options), generated=True)


def ops_of(plan, kind):
    return [node for node in nested_nodes(plan.graph.nodes) if isinstance(node.op, kind)]


@pytest.mark.parametrize(("precision", "most_bytes"), [("float16", 30e9), ("float32", 55e9)])
def test_resnet_50_moves_little_in_few_launches(precision, most_bytes):
    plan = plan_of(training_step(WORKLOADS["resnet-50"], precision))
    assert plan.bytes_moved <= most_bytes and plan.launches <= 750


@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_runs_only_a_model_s_products(name):
    nodes = plan_of(model_case(name, "float16")[0]).graph.nodes
    others = [n for n in nodes if n.inputs and Trait.VIEW not in n.op.traits]
    assert not {
        n.op.kind for n in others if not isinstance(n.op, Kernel | MatMul | TransposedMatMul)
    }


def test_an_imported_channels_first_model_is_transposed_only_at_its_input(tmp_path):
    x, rng = gr.input("x", (6, 8, 20, 20)), np.random.default_rng(0)
    y, first = x, {"data_format": "NCHW"}
    for index in range(2):
        w = gr.parameter(f"w{index}", rng.normal(size=(3, 3, 8, 8)))
        z = nn.BatchNorm(f"norm{index}", 8, **first)(
            nn.conv2d(y, w, 1, "SAME", **first), training=False
        )
        y = nn.max_pool(nn.relu(z) + y, 2, 2, "VALID", **first)
    y = nn.avg_pool(y, 2, 1, "VALID", **first)
    gr.save(gr.Graph({"loss": y.mean((2, 3)).sum()}), tmp_path / "model.onnx")
    plan = plan_of(gr.training_step(gr.load(tmp_path / "model.onnx"), optim.SGD(0.1)))
    moved = {n.inputs[0].shape for n in ops_of(plan, Transpose) if 6 in n.inputs[0].shape}
    assert moved == {x.shape} and len(ops_of(plan, CudnnConvolution)) == 5


@pytest.mark.parametrize(("blocked_seconds", "rate"), [(1.0, 1), (3.0, 4)])
def test_the_faster_atrous_form_is_chosen(blocked_seconds, rate):
    def timer(probe):
        (node,) = (node for node in probe.nodes if isinstance(node.op, CudnnConvolution))
        return 2.0 if node.op.convolution.window.is_dilated else blocked_seconds

    y = nn.atrous_conv2d(gr.input("x", (2, 16, 16, 8)), gr.input("w", (3, 3, 8, 8)), 4, "SAME")
    (node,) = ops_of(plan_of(gr.Graph({"y": y}), timer=timer), CudnnConvolution)
    assert node.op.convolution.window.dilations == (rate, rate)


@pytest.mark.parametrize(("mask", "count"), [("bool", 1), ("float16", 0)])
def test_cudnn_gets_attention_with_a_mask_but_not_with_any_bias(mask, count):
    q = gr.input("q", (2, 3, 9, 16), "float16")
    y = nn.attention(q, q, q, mask=gr.input("mask", (2, 1, 1, 9), mask))
    assert len(ops_of(plan_of(gr.Graph({"y": y})), CudnnAttention)) == count


def test_a_large_product_with_odd_rows_is_padded():
    x, table, rng = (
        gr.input("x", (4, 100, 255)),
        gr.input("table", (2803, 255)),
        np.random.default_rng(0),
    )
    graph = with_gradients(x @ table.T, [x, table], rng)
    graph = graph.replace(outputs={k: y for k, y in graph.outputs.items() if k != "objective"})
    plan = plan_of(graph)
    rows = [t.shape[-1] for node in ops_of(plan, MatMul) for t in node.inputs + node.outputs]
    assert len(rows) == 9 and not any(size % 4 for size in rows)
    feeds = {name: rng.normal(size=t.shape) for name, t in graph.inputs.items()}
    assert_all_close(evaluate(plan.graph, feeds), evaluate(graph, feeds), 1e-4)
