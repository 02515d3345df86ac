"""A session runs a large step in the schedule's order, the kernels that onnxruntime fuses too."""

import numpy as np

import gradir as gr
from gradir import nn, optim
from gradir.passes import plan
from tests.support.checks import assert_all_close


def test_fused_kernels_keep_their_places(monkeypatch):
    y = gr.input("x", (4, 8, 8, 32))
    for index in range(3):
        y = nn.relu(nn.Conv2d(f"conv_{index}", 32, 32, 3)(y))
    step = gr.training_step(gr.Graph({"loss": gr.mean(y * y)}), optim.SGD(0.1))
    feeds = {"x": np.random.default_rng(0).normal(size=(4, 8, 8, 32)).astype("float32")}
    plain = gr.compile(step, device="cpu", kernels="portable")
    plain.run(feeds)

    monkeypatch.setattr(plan, "_LARGE_STEP", 0)
    ordered = gr.compile(step, device="cpu", kernels="portable")
    profile = gr.runtime.profile(ordered, feeds, runs=1)
    assert "FusedMatMul" in profile.by_op()
    heavy = [k.node for k in profile.kernels if k.op in ("FusedMatMul", "MatMul", "HardSigmoid")]
    places = [profile.graph.nodes.index(node) for node in heavy]
    assert places == sorted(places)
    ordered.run(feeds)
    assert_all_close(ordered.state, plain.state)
