import numpy as np
import pytest

import gradir as gr
from gradir.ir import CPU
from gradir.ir.evaluate import evaluate_node
from gradir.runtime import probing
from tests.support.viewed import layered_step


@pytest.mark.parametrize("stretch", [7, 1000])
def test_every_tensor_has_the_value_that_numpy_gives(monkeypatch, stretch):
    monkeypatch.setattr(probing, "_STRETCH_NODES", stretch)
    graph = layered_step(1).with_sizes({"batch": 5})
    feeds = {"x": np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)}

    values = dict(probing.probe(graph, feeds, CPU))

    assert values.keys() == {tensor for node in graph.nodes for tensor in node.outputs}
    for node in (node for node in graph.nodes if node.inputs):
        expected = evaluate_node(node, [values[operand] for operand in node.inputs])
        for result, value in zip(node.outputs, expected, strict=True):
            np.testing.assert_allclose(values[result], value, rtol=1e-4, atol=1e-6)
    loss = gr.compile(graph, device="cpu").run(feeds)["loss"]
    np.testing.assert_allclose(values[graph.outputs["loss"]], loss, rtol=1e-5)
