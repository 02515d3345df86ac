import numpy as np
import pytest

import gradir as gr
from gradir import optim
from gradir.ir import Role
from gradir.onnx import export
from gradir.passes import peak_memory, schedule, simplify
from gradir.passes.footprint import live_bytes
from tests.support import deep_networks as nets
from tests.support.networks import image_step

TENSOR = nets.ROWS * 2 * nets.WIDTH * 4
"""The bytes of one activation."""


def plain(x, depth):
    for i in range(depth):
        x = gr.tanh(nets.dense(f"layer{i}", x))
    return x


def test_live_bytes_count_each_tensor_from_its_node_to_its_last_reader():
    x, w = gr.input("x", ("n", 5)), gr.parameter("w", np.ones(5))
    sine = gr.sin(x)
    mask = sine.reshape(-1) > 0  # the reshape shares the sine's buffer
    graph = schedule(gr.Graph({"mask": mask.astype("float64")}, updates={w: -w}))
    levels = dict(zip((n.op.kind for n in graph.nodes), live_bytes(graph, {"n": 2}), strict=True))
    assert [levels[kind] for kind in ("Input", "Neg", "Sin", "Reshape", "Less", "Cast")] == [
        *(0, 0),
        *(40, 40, 40 + 10, 10 + 80),
    ]
    assert peak_memory(graph, {"n": 2}) == 90


def test_a_body_adds_its_own_peak():
    x = gr.input("x", (100,))
    total = gr.cond(x[0] > 0, lambda: gr.sin(x).sum(), lambda: x[1])
    assert 400 < peak_memory(gr.Graph({"total": total})) < 420


@pytest.mark.parametrize("network", nets.COUPLED + nets.UNCOUPLED, ids=lambda f: f.__name__)
def test_a_schedule_is_a_stable_order_of_the_same_nodes(network):
    graph = simplify(nets.step_of(network, 4))
    ordered = schedule(graph)
    assert sorted(ordered.nodes, key=id) == sorted(graph.nodes, key=id)
    position = {node: index for index, node in enumerate(ordered.nodes)}
    assert all(position[x.node] < position[node] for node in graph.nodes for x in node.inputs)
    assert schedule(ordered).nodes == ordered.nodes


@pytest.mark.parametrize("optimizer", [optim.Adam(), optim.SGD(0.1, clip_norm=1)], ids=type)
def test_gradients_do_not_pile_up(optimizer):
    step = simplify(nets.step_of(plain, 16, optimizer=optimizer))
    assert peak_memory(schedule(step)) < (16 + 4) * TENSOR


def test_a_summary_of_each_layer_is_taken_before_the_next_layer_runs():
    x, total = gr.input("x", (nets.ROWS, 2 * nets.WIDTH)), 0
    layers = [x := gr.sin(x) for _ in range(16)]
    for layer in reversed(layers):
        total = gr.square(layer).sum() + total
    assert peak_memory(schedule(gr.Graph({"total": total}))) < 3 * TENSOR


def test_updates_do_not_wait_for_the_last_gradient():
    nodes = schedule(simplify(nets.step_of(plain, 4))).nodes
    scopes = [(n.origin.scope, n.origin.role) for n in nodes if n.inputs]
    assert scopes.index(("layer3", Role.UPDATE)) < scopes.index(("layer1", Role.GRADIENT))


def test_a_file_lists_its_nodes_in_the_schedule():
    step = gr.optimize(image_step())
    position = {node: index for index, node in enumerate(step.nodes)}
    exported = export(step)
    computing = [node for node in exported.model.graph.node if node.op_type != "Identity"]
    positions = [position[exported.sources[node.name]] for node in computing]
    assert positions == sorted(positions)
