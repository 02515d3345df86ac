import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.ops.convolution import Conv
from gradir.ops.elementwise import Identity
from gradir.ops.resampling import Resample
from gradir.ops.shape import Broadcast
from gradir.ops.slicing import Pad
from gradir.ops.window import Window
from gradir.passes import eliminate_common_subexpressions, fold_constants, simplification, simplify
from tests.support.checks import assert_all_close, assert_close, run_exported, with_gradients
from tests.support.programs import random_program

X, ROW = gr.input("x", ("n", 4, 5)), gr.input("row", (1, 1, 5))
WIDE = gr.broadcast_to(ROW, X.shape)
RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.normal(size=(3, 4, 5)), "row": RNG.normal(size=(1, 1, 5))}
WHOLE = ((0, 0), (0, 0))
WIDE_WINDOW = Window((5,), (1,), (5,), ((10, 10),))


def resampled(weights):
    return Resample(2)(X, gr.constant([1]), gr.constant([weights]))


# The rule that must fire, an expression, and the ops that are left of it.
CASES = [
    ("fold_constant", X * gr.exp(gr.constant(1.0)), "Mul"),
    ("skip_carrier", -Identity()(X), "Neg"),
    ("drop_neutral_operand", (1 * (0 + X) - 0) ** 1 / 1, ""),
    ("cancel_negations", gr.negative(-X), ""),
    ("absorb_negation", (-ROW + X) - (-X), "Sub Add"),
    ("absorb_negation", gr.where(~(X < 0), X, ROW), "Less Where"),
    ("merge_factors", 3 * (X * 2), "Mul"),
    ("drop_idle_taps", resampled([0.5, 2]) + resampled([0.5, 2, 0]), "Resample Add"),
    ("merge_casts", X.astype("float64").astype("float32"), ""),
    ("decide_selection", gr.where(gr.constant(False), ROW, X) + gr.where(X < 0, X, X), "Add"),
    ("drop_idle_op", gr.concatenate([X, X[:, :0]], 1) + ROW.sum(0, keepdims=True), "Add"),
    ("merge_reshapes", X.reshape(-1).reshape(-1, 2), "Reshape"),
    ("merge_transposes", X.transpose(1, 2, 0).transpose(0, 2, 1), "Transpose"),
    ("merge_transposes", ROW.T, "Reshape"),
    ("merge_flips", gr.flip(gr.flip(X, (0, 1)), (1, 2)), "Flip"),
    ("merge_pads", Pad((*WHOLE, (-3, 1)))(Pad((*WHOLE, (1, 2)))(X)), "Pad"),
    ("merge_slices", X[..., 1::2][..., 1:], "Slice"),
    ("slice_concatenated_part", gr.concatenate([X, -X], 1)[:, 4:], "Neg"),
    ("absorb_transposes", gr.swapaxes(X, 1, 2) @ X, "MatMul"),
    ("settle_broadcast", X + Broadcast(X.shape, uncertain=True)(ROW), "Add"),
    ("broadcast_afterwards", gr.exp(WIDE) * X, "Exp Mul"),
    ("refill", gr.ones_like(X).reshape(-1)[1:], "Broadcast"),
    ("reshape_before_broadcast", WIDE[:, None] + X[:, None], "Reshape Reshape Add"),
    ("count_repeats", WIDE.sum(1, keepdims=True), "Mul Broadcast"),
    ("resize_before_broadcast", WIDE[:, 1:, 1:] + X[:, 1:, 1:], "Slice Slice Add"),
    ("resize_before_broadcast", gr.pad(WIDE, (*WHOLE, (1, 0))), "Pad Broadcast"),
    ("multiply_one_row", WIDE @ np.ones((5, 2)), "Broadcast MatMul Broadcast"),
    ("take_known_branch", gr.cond(gr.constant(False), lambda: -X, lambda: gr.exp(X)), "Exp"),
    ("unroll_single_step", gr.scan(lambda c, _: (gr.exp(c), None), X, length=1)[0], "Exp"),
    ("crop_idle_taps", Conv(WIDE_WINDOW, 1)(ROW, ROW), "Slice Conv"),
    (None, X * 0 + (X - X), "Mul Sub Add"),
    (None, X.astype("float16").astype("float32"), "Cast Cast"),
    (None, X * 1e-30 * 1e-30 * 1e30, "Mul"),
    (None, Pad((*WHOLE, (1, 0)))(Pad((*WHOLE, (-1, 0)))(X)), "Pad Pad"),
    (None, gr.concatenate([X, -X], 1)[:, 1:5], "Neg Concat Slice"),
]


def computed(graph):
    return [node.op.kind for node in graph.nodes if node.inputs]


@pytest.mark.parametrize(("rule", "y", "left"), CASES, ids=[case[0] for case in CASES])
def test_each_rewrite_fires_and_keeps_the_value(rule, y, left):
    graph = gr.Graph({"y": y}, inputs=[X, ROW])
    simple = simplify(graph)
    assert computed(simple) == left.split()
    assert_close(evaluate(simple, FEEDS)["y"], evaluate(graph, FEEDS)["y"])
    assert str(simplify(simple)) == str(simple)
    if rule:
        others = [other for other in simplification.RULES if other.apply.__name__ != rule]
        assert computed(gr.ir.rewrite(graph, others)) != left.split()


def test_every_rule_has_a_case():
    assert {rule.apply.__name__ for rule in simplification.RULES} <= {case[0] for case in CASES}


# The later seeds reach empty tensors that onnxruntime's optimiser would mishandle.
@pytest.mark.parametrize("seed", [*range(40), 72, 191, 249, 285, 366, 394])
def test_random_programs_keep_their_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    feeds, x = {"x": rng.normal(size=(3, 5, 4))}, gr.input("x", (3, 5, 4), "float64")
    graph = with_gradients(random_program(seed, x), [x], rng)
    expected, simple = evaluate(graph, feeds), simplify(graph)
    assert_close(expected["y"], random_program(seed, feeds["x"]), 1e-9)
    assert_all_close(run_exported(graph, feeds), expected, 1e-9)
    assert_all_close(run_exported(simple, feeds), expected, 1e-9)
    assert str(simplify(simple)) == str(simple)


def test_equal_nodes_merge_but_constants_only_if_their_bytes_agree():
    graph = gr.Graph({"a": gr.sin(X) / 0.0, "b": gr.sin(X) / 0.0, "c": gr.sin(X) / -0.0})
    assert computed(eliminate_common_subexpressions(graph)) == ["Sin", "Div", "Div"]


def test_folding_leaves_parameters_and_large_results_alone():
    column = gr.constant(np.ones((1000, 1)))
    graph = gr.Graph({"outer": column * column.T, "w": -gr.parameter("weight", [1.0])})
    assert computed(fold_constants(graph)) == ["Mul", "Neg"]


def test_the_interface_names_origins_and_updates_survive():
    count = gr.state("count", 0)
    with gr.scope("layer"):
        hidden = (2 * (X * 3)).named("hidden")
    y = gr.assign(count, count + 1, carrier=gr.where(gr.constant(True), gr.sin(hidden), ROW))
    simple = simplify(gr.Graph({"y": y}))
    assert (list(simple.inputs), list(simple.updates)) == (["x", "row"], ["count"])
    assert simple.tensor("hidden").origin == hidden.origin
