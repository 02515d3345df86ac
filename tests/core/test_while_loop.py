import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import nn, ops, optim
from gradir.ir import evaluate
from gradir.onnx import export
from tests.support.checks import assert_all_close, assert_close, run_exported

A = np.float32([2, 0.3, 40])


def newton_root(a, max_steps=50):
    return gr.while_loop(
        lambda x: gr.max(abs(x * x / a - 1)) > 1e-6, lambda x: (x + a / x) / 2, a + 1, max_steps
    )


def run(feeds, **outputs):
    """The results, which NumPy, a file and a session must agree on."""
    graph = gr.Graph(outputs)
    found = gr.compile(graph).run(feeds)
    assert_all_close(evaluate(graph, feeds), found, 1e-4)
    assert_all_close(run_exported(graph, feeds), found, 1e-4)
    return found


def test_a_root_has_derivatives_of_every_kind():
    a = gr.input("a", ("n",))
    root = newton_root(a)
    first = gr.gradients(root, a)
    second = gr.gradients(first, a)
    found = run(
        {"a": A},
        root=root,
        first=first,
        second=second,
        third=gr.gradients(second, a),
        jvp=gr.jvp(root, a, a),
        jacobian=gr.jacobian(root, a),
    )
    expected = {
        "root": A**0.5,
        "first": A**-0.5 / 2,
        "second": -(A**-1.5) / 4,
        "third": 3 * A**-2.5 / 8,
        "jvp": A**0.5 / 2,
        "jacobian": np.diag(A**-0.5 / 2),
    }
    assert_all_close(found, expected, 1e-4)


@pytest.mark.parametrize(("max_steps", "steps"), [(0, 0), (2, 2), (4, 4), (10**12, 4), (None, 4)])
def test_it_ends_at_the_condition_or_at_max_steps(max_steps, steps):
    x = gr.input("x", ())
    y = gr.while_loop(lambda y: y < 50, lambda y: y * x, gr.ones(()), max_steps)
    found = run({"x": np.array(3, "float32")}, y=y, dx=gr.gradients(y, x))
    assert found == {"y": 3**steps, "dx": steps * 3.0 ** (steps - 1)}


def test_max_steps_may_be_a_tensor_or_a_size():
    x, most = gr.input("x", ("n",)), gr.input("most", (), "int32")
    limits = [most, x.shape[0]]
    counts = [gr.while_loop(lambda i: i >= 0, lambda i: i + 1, 0, limit) for limit in limits]
    for given in (-1, 5):
        found = run({"x": A, "most": np.array(given, "int32")}, counts=gr.stack(counts))
        assert found["counts"].tolist() == [max(given, 0), 3]


@pytest.mark.parametrize("start", [0.5, 1.5, 3.5])
def test_steps_that_never_ran_leave_no_nan(start):
    """One more step would take the root of a negative number, as would any step for this `w`."""
    x, w = gr.input("x", ()), gr.input("w", ())
    final = gr.while_loop(
        lambda c: c["x"] > 1,
        lambda c: {"x": c["x"] - 1, "sum": c["sum"] + gr.sqrt(c["x"] - 1) * gr.sqrt(w)},
        {"x": x, "sum": x},
        max_steps=100,
    )
    dx, dw = gr.gradients(final["sum"], [x, w])
    feeds = {"x": np.array(start, "float32"), "w": np.array(4 if start > 1 else -4, "float32")}
    found = run(feeds, dx=dx, dw=dw, dxx=gr.gradients(dx, x))
    seen = np.arange(start - 1, 0, -1)
    expected = {"dx": 1 + np.sum(seen**-0.5), "dw": np.sum(seen**0.5) / 4}
    assert_all_close(found, expected | {"dxx": -np.sum(seen**-1.5) / 2})


def test_examples_of_vmap_stop_on_their_own_in_either_order_with_the_gradient():
    def total(x):
        body = lambda c: (c[0] - 1, c[1] + gr.sqrt(c[0] - 1))  # noqa: E731
        return gr.while_loop(lambda c: c[0] > 1, body, (x, x))[1]

    x, starts = gr.input("x", ("n",)), np.float32([0.5, 3.5, 1.5])
    with pytest.warns(gr.FallbackWarning, match="loops over the examples for the gradient of a"):
        inside = gr.vmap(lambda x: gr.gradients(total(x), x))(x)
    found = run({"x": starts}, outside=gr.gradients(gr.vmap(total)(x), x), inside=inside)
    expected = [1 + np.sum(np.arange(start - 1, 0, -1) ** -0.5) / 2 for start in starts]
    assert_all_close(found, {"outside": expected, "inside": expected})


def test_a_graph_with_a_gradient_can_be_called_for_different_numbers_of_steps():
    a = gr.input("a", (3,))
    slope = gr.Graph({"slope": gr.gradients(newton_root(a), a)})
    _, stacked = gr.scan(
        lambda _, k: (None, slope({"a": a * k})["slope"]), None, np.float32([1, 99])
    )
    found = run(
        {"a": A}, stacked=stacked, twice=slope({"a": a * 1e4})["slope"] * slope({"a": a})["slope"]
    )
    assert_close(found["stacked"], np.outer([1, 99], A) ** -0.5 / 2)
    assert_close(found["twice"], 1 / (400 * A))


def test_it_is_one_loop_in_a_file_and_trains_after_loading(tmp_path):
    w = gr.parameter("w", A)
    graph = gr.Graph({"loss": gr.sum(newton_root(w * gr.input("x", (3,))))})
    assert [node.op_type for node in export(graph).model.graph.node].count("Loop") == 1
    gr.save(graph, tmp_path / "model.onnx")
    gr.save(
        gr.training_step(gr.load(tmp_path / "model.onnx"), optim.SGD(0.1)), tmp_path / "step.onnx"
    )
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    session = gr.compile(gr.load(tmp_path / "step.onnx"))
    session.run({"x": [4, 4, 4]})
    assert_close(session.state["w"], A - 0.1 * A**-0.5)


@pytest.mark.parametrize(
    "options", [{"memory": "checkpoint"}, {"precision": "float16"}, {"precision": "bfloat16"}]
)
def test_it_trains_in_other_modes(options):
    w = gr.parameter("w", np.diag(A))
    loss = gr.sum(newton_root(gr.input("x", ("n", 3)) @ w))
    session = gr.compile(gr.training_step(gr.Graph({"loss": loss}), optim.SGD(1.0), **options))
    session.run({"x": np.ones((1, 3))})
    assert_close(np.diag(A) - session.state["w"], np.tile(A**-0.5 / 2, (3, 1)), 1e-2)


def test_each_step_has_its_own_noise_which_the_gradient_replays():
    x = gr.input("x", (2000,))

    def body(carry):
        i, y, walk = carry
        return (
            i + 1,
            nn.dropout(y, rate=0.5) * gr.random.uniform(2000, 1, 2),
            walk + gr.random.normal(2000),
        )

    _, y, walk = gr.while_loop(lambda c: c[0] < 3, body, (0, x, gr.zeros(2000)))
    session = gr.compile(gr.Graph({"y": y, "dx": gr.gradients(y, x), "walk": walk}))
    found = session.run({"x": np.ones(2000)})
    assert_close(found["dx"], found["y"])
    assert np.mean(found["y"] > 0) == pytest.approx(1 / 8, abs=0.03)
    assert found["walk"].var() == pytest.approx(3, rel=0.1)


def test_a_check_holds_for_the_steps_that_run():
    end = gr.input("end", ())
    body = lambda x: ops.check(gr.not_equal(x, 2), "it was 2", carrier=x + 1)  # noqa: E731
    session = gr.compile(gr.Graph({"y": gr.while_loop(lambda x: x < end, body, 0.0)}))
    assert session.run({"end": 2})["y"] == 2
    with pytest.raises(gr.FeedError, match="it was 2"):
        session.run({"end": 5})


def updating(x):
    return gr.assign(gr.state("last", np.zeros(3)), x, carrier=x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"condition": lambda x: x > 0}, r"one boolean, not bool\[3\]"),
        ({"condition": gr.sum}, r"one boolean, not f32\[\]"),
        ({"condition": lambda x: x == 0}, "gr.equal"),
        ({"body": gr.sum}, r"turns f32\[3\] into f32\[\]"),
        ({"body": lambda x: (x, x)}, "keep the carry's structure"),
        ({"body": updating}, "put the value in the carry"),
        ({"body": 3}, "must be functions"),
        ({"max_steps": -1}, "max_steps must be an integer of at least 0"),
        ({"max_steps": gr.ones(())}, "must be integer"),
    ],
)
def test_mistakes_are_named(arguments, message):
    usual = {"condition": lambda x: gr.sum(x) < 9, "body": gr.exp, "init": gr.ones(3)}
    with pytest.raises(gr.GradirError, match=message):
        gr.while_loop(**usual | arguments)
