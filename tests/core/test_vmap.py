"""vmap beyond single ops: its arguments, nesting, control flow, effects and fallbacks."""

import warnings
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import Role, evaluate
from gradir.ir.traversal import nested_nodes
from gradir.onnx import export, import_model
from gradir.ops.convolution import Conv
from gradir.ops.window import Window
from tests.support.checks import assert_close
from tests.support.onnx_models import make_model
from tests.support.running import run

pytestmark = pytest.mark.filterwarnings("error::gradir.FallbackWarning")

X, W = gr.input("x", ("n", 3)), gr.input("w", (3, 2))


def normal(*shape):
    return np.random.default_rng(len(shape) + sum(shape)).normal(size=shape).astype("float32")


def kinds(*results):
    graph = gr.Graph({f"y{i}": y for i, y in enumerate(results)})
    return {node.op.kind for node in nested_nodes(graph.nodes)}


def test_nested_arguments_results_and_axes():
    pair = namedtuple("Pair", "a b")

    def function(point, scale, options, *, shift):
        assert options is settings
        y = point.a * point.b["k"] * scale + shift
        return {"y": y, "rest": (scale + 1, None, 7.0)}

    def build(a, b, scale):
        mapped = gr.vmap(function, ((1, {"k": -2}), None, None), {"y": -1, "rest": (None, 0, 0)})
        found = mapped(pair(a, {"k": b}), scale, settings, shift=1)
        assert found["rest"][1] is None
        return found["y"], found["rest"][0], found["rest"][2]

    settings, (a, b, scale) = {"mode": ["fast"]}, (normal(3, 4), normal(4, 3), normal(3))
    y, shared, repeated = run(build, a, b, scale)
    assert_close(y, a * b.T * scale[:, None] + 1)
    assert_close(shared, scale + 1)
    assert repeated.tolist() == [7] * 4


def test_arrays_and_empty_batches_are_mapped():
    assert_close(*run(lambda: gr.vmap(gr.sum)(np.eye(3) * 2)), [2.0, 2, 2])
    each = gr.vmap(lambda x: gr.gradients(gr.sin(x @ W).sum(), W))(X)
    found = gr.compile(gr.Graph({"y": each})).run({"x": normal(0, 3), "w": normal(3, 2)})
    assert found["y"].shape == (0, 3, 2)


def test_nested_maps_over_one_tensor_give_all_pairs():
    def pairs(x):
        def slope(a, b):
            return gr.gradients(gr.sum(gr.sin(a) * b), a)

        return gr.vmap(lambda a: gr.vmap(lambda b: slope(a, b))(x))(x)

    x = normal(4, 3)
    assert_close(*run(pairs, x, free=[0]), np.cos(x)[:, None] * x)


def test_a_gradient_inside_reaches_what_the_batch_was_computed_from():
    def build(x, w):
        return gr.vmap(lambda h: gr.gradients(gr.sum(gr.sin(h) @ w.T), w))(x @ w)

    x, w = normal(4, 3), normal(3, 2)
    through_the_batch = x[:, :, None] * (np.cos(x @ w) * w.sum(0))[:, None]
    assert_close(*run(build, x, w, free=[0]), through_the_batch + np.sin(x @ w)[:, None])


def test_every_derivative_composes_in_either_order():
    def energy(x):
        return gr.sum(gr.sin(x) * gr.flip(x))

    def inside(x, v):
        y = energy(x)
        return gr.jvp(y, x, v), gr.hvp(y, x, v), gr.jacobian(y, x), gr.hessian(y, x)

    def outside(x, v):
        y = gr.vmap(energy)(x)
        hessians = gr.hessian(y, x).sum((1, 3))  # an example depends on its own row alone
        return gr.jvp(y, x, v), gr.hvp(y, x, v), gr.jacobian(y, x).sum(1), hessians

    x, v = normal(3, 2), normal(3, 2, 1)[..., 0]
    slopes = np.cos(x) * x[:, ::-1] + np.sin(x)[:, ::-1]
    hessians = np.eye(2) * -(np.sin(x) * x[:, ::-1])[:, None]
    hessians += (1 - np.eye(2)) * np.cos(x).sum(1)[:, None, None]
    expected = (slopes * v).sum(1), np.einsum("nij,nj->ni", hessians, v), slopes, hessians
    for function in (gr.vmap(inside), outside):
        for found, wanted in zip(run(function, x, v), expected, strict=True):
            assert_close(found, wanted)


def test_per_example_gradients_of_a_cnn_need_no_loop_and_keep_their_origins():
    conv, dense = nn.Conv2d("conv", 2, 3, 3, seed=0), nn.Dense("dense", 3 * 2 * 3, 4, seed=0)
    images, labels = gr.input("x", ("n", 4, 6, 2)), gr.input("labels", ("n",), "int64")

    def loss_of(x, labels):
        pooled = nn.max_pool(nn.relu(conv(x)), 2, 2, "VALID").named("pooled")
        return nn.cross_entropy(labels, dense(pooled.reshape(x.shape[0], -1)))

    weights = list(gr.Graph({"loss": loss_of(images, labels)}).parameters.values())
    names = [f"d{w.name}" for w in weights]
    each = gr.vmap(lambda x, y: gr.gradients(loss_of(x[None], y[None]), weights))(images, labels)
    graph = gr.Graph(dict(zip(names, each, strict=True)))
    assert not {"Scan", "Loop"} & {node.op_type for node in export(graph).model.graph.node}
    assert graph.tensor("pooled").shape == (images.shape[0], 1, 2, 3, 3)
    products = [node.origin for node in graph.nodes if node.op.kind in ("Conv", "MatMul")]
    assert {(origin.scope, origin.role) for origin in products} == {
        (scope, role) for scope in ("conv", "dense") for role in (Role.FORWARD, Role.GRADIENT)
    }
    plan = gr.plan(graph, device="cpu", kernels="generated", sizes={"n": 3})
    assert not any(node.op.kind == "ArgMaxPool" for node in plan.graph.nodes)

    single = gr.Graph(dict(zip(names, gr.gradients(loss_of(images, labels), weights), strict=True)))
    feeds = {"x": normal(3, 4, 6, 2), "labels": np.array([0, 3, 1])}
    found = gr.compile(graph, kernels="portable").run(feeds)
    for index in range(3):
        expected = evaluate(single, {k: v[index : index + 1] for k, v in feeds.items()})
        for name in names:
            assert_close(found[name][index], expected[name], label=name)


def test_an_imported_graph_is_mapped_whatever_batch_size_it_fixed(tmp_path):
    x, w = gr.input("x", (1, 2, 5)), gr.parameter("w", normal(3, 2, 2))
    y = nn.softmax(Conv(Window((2,), (1,), (1,), ((0, 0),)), 1)(x, w), 1)
    gr.save(gr.Graph({"y": y}), tmp_path / "model.onnx")
    model, batch = gr.load(tmp_path / "model.onnx"), normal(4, 1, 2, 5)

    def function(x):
        y = model({"x": x})["y"]
        return y, gr.gradients(y * y, model.parameters["w"])

    for index, results in enumerate(zip(*run(gr.vmap(function), batch, free=[0]), strict=True)):
        for found, expected in zip(results, run(function, batch[index]), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("x", [[4, -1, 9], [4, 1, 9], [-4, -1, -9]])
def test_a_branch_never_sees_the_examples_that_do_not_take_it(x):
    def function(x, w):
        index = x.astype("int64")  # out of range in the other branch
        table = gr.arange(10).astype(x.dtype)
        return gr.cond(x > 0, lambda: gr.sqrt(x * w), lambda: w * table[-index])

    def build(x, w):
        y = gr.vmap(function, (0, None))(x, w)
        return y, *gr.gradients(y, [x, w])

    x = np.float32(x)
    x[x > 0] *= 4
    root = np.sqrt(np.abs(x) * 4)
    y, dx, dw = run(build, x, np.array(4, "float32"), free=[0])
    assert_close(y, np.where(x > 0, root, -4 * x))
    assert_close(dx, np.where(x > 0, 2 / root, 0))
    assert_close(dw, np.where(x > 0, x / 2 / root, -x).sum())


def test_an_unselected_nan_stays_out_of_a_gradient_in_either_order():
    def function(scale, v):
        return gr.sum(gr.where(v > 0, gr.sqrt(scale) * v, 0))

    def build(scale, v):
        inside = gr.vmap(lambda scale, v: gr.gradients(function(scale, v), scale))(scale, v)
        return inside, gr.gradients(gr.vmap(function)(scale, v), scale)

    for slopes in run(build, [4, -1], [[1, -2, 3], [-1, -2, -3]]):
        assert_close(slopes, [1.0, 0])


def test_a_shared_condition_or_carry_stays_shared():
    def function(x):
        (count, total), _ = gr.scan(lambda c, item: ((c[0] + 1, c[1] + item), None), (0, 0.0), x)
        return gr.cond(count > 1, lambda: (count, total), lambda: (-count, gr.ones(())))

    count, total = run(gr.vmap(function, out_axes=(None, 0)), normal(4, 3), free=[0, 1])
    assert count == 3
    assert_close(total, normal(4, 3).sum(1))


def test_vmap_runs_inside_scan_and_cond():
    def build(xs, w):
        def step(total, x):
            rows = gr.cond(x.sum() > 0, gr.vmap(lambda row: row @ w), gr.vmap(gr.max), x)
            return total + rows, None

        return gr.scan(step, gr.zeros(xs.shape[1]), xs)[0]

    xs, w = normal(5, 4, 3), normal(3)
    assert_close(
        *run(build, xs, w, free=[0, 1]), sum(x @ w if x.sum() > 0 else x.max(1) for x in xs)
    )


def test_nested_examples_leave_a_while_loop_at_their_own_steps():
    def doubled(x, w):
        # The loop would never end for an example that takes the other branch.
        return gr.cond(x > 0, lambda: gr.while_loop(lambda x: x < 8, lambda x: x * w, x), lambda: x)

    def build(x, w):
        y = gr.vmap(gr.vmap(doubled, (0, None)), (0, None))(x, w)
        return y, gr.gradients(y, w), gr.jacobian(y, w)

    x, steps = np.float32([[1, -1, 9], [3, 5, 0]]), np.array([[3, 0, 0], [2, 1, 0]])
    y, total, each = run(build, x, np.array(2, "float32"), free=[0])
    assert_close(y, x * 2**steps)
    assert_close(each, x * steps * 2.0 ** (steps - 1))
    assert_close(total, each.sum())


def test_a_custom_gradient_applies_to_each_example():
    @gr.custom_gradient
    def scale(x, w):
        return x * w, lambda g: (g * w, gr.clip(g * x, -1, 1))

    def build(x, w):
        return gr.gradients(gr.vmap(scale, (0, None))(x, w), w)

    assert run(build, [5, 0.5, -3, 2], np.array(2, "float32"), free=[0]) == [1.5]


FEATURES = gr.input("features", (1, 64))
NOISY_MODEL = gr.Graph({"y": nn.dropout(FEATURES, rate=0.5), "z": gr.random.normal(64)})


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: nn.dropout(x, rate=0.5),
        lambda x: nn.dropout(gr.ones(64), rate=0.5),
        lambda x: gr.random.normal(64),
        lambda x: NOISY_MODEL({"features": x[None]})["y"][0],
        lambda x: NOISY_MODEL({"features": x[None]})["z"],
        lambda x: gr.cond(x[0] > 0, lambda: gr.random.uniform(64), lambda: x),
        lambda x: gr.scan(lambda c, _: (c + gr.random.uniform(64), None), x, length=2)[0],
        lambda x: gr.while_loop(lambda c: c.sum() < 99, lambda c: c + gr.random.uniform(64), x),
    ],
)
def test_each_example_draws_its_own_noise(draw):
    y = gr.vmap(gr.vmap(draw))(gr.input("x", ("n", 3, 64)))
    session = gr.compile(gr.Graph({"y": y}), kernels="portable")
    runs = [session.run({"x": np.ones((3, 3, 64))})["y"] for _ in range(2)]
    assert len(np.unique(np.reshape(runs, (18, 64)), axis=0)) == 18


def test_noise_from_outside_is_shared_and_a_gradient_sees_its_examples_mask():
    shared = gr.random.normal(3)

    def function(x):
        y = nn.dropout(x, rate=0.5)
        return shared, y, gr.gradients(y, x)

    graph = gr.Graph(dict(zip("abc", gr.vmap(function)(X), strict=True)))
    noise, y, slopes = gr.compile(graph).run({"x": np.ones((9, 3))}).values()
    assert len(np.unique(noise, axis=0)) == 1
    assert set(y.flat) == {0, 2}
    assert_close(slopes, y)


def test_state_takes_only_a_value_that_all_examples_share():
    calls = gr.state("calls", 0)
    y = gr.vmap(lambda x: gr.assign(calls, calls + 1, carrier=x))(X)
    session = gr.compile(gr.Graph({"y": y}))
    session.run({"x": normal(4, 3)})
    assert session.state["calls"] == 1
    norm = nn.BatchNorm("norm", 1)
    with pytest.raises(gr.GraphError, match=r"norm/.* a different value for each example"):
        gr.vmap(lambda x: norm(x[:, None], training=True))(X)


def test_a_check_fails_if_it_does_for_any_example_that_reaches_it():
    def function(x):
        return gr.cond(x[0] > 0, lambda: gr.ops.check(x[1] > 0, "negative", carrier=x), lambda: x)

    session = gr.compile(gr.Graph({"y": gr.vmap(function)(X)}))
    session.run({"x": [[1, 1, 1], [-1, -1, 1]]})
    with pytest.raises(gr.GradirError, match="negative"):
        session.run({"x": [[1, 1, 1], [1, -1, 1]]})


@dataclass(frozen=True)
class Hypot(gr.Op):
    def infer(self, a, b):
        return a

    def to_onnx(self, emit, a, b):
        return emit.node("Sqrt", emit.node("Add", emit.node("Mul", a, a), emit.node("Mul", b, b)))


@gr.register_gradient(Hypot)
def hypot_gradient(op, g, y, a, b):
    return g * a / y, g * b / y


class HypotWithRule(Hypot):
    pass


class HypotWithWrongRule(Hypot):
    pass


gr.register_batching(HypotWithRule)(lambda op, a, b: op(a, b))
gr.register_batching(HypotWithWrongRule)(lambda op, a, b: op(a, b).T)


def test_an_op_without_a_rule_is_looped_over_with_a_warning():
    def build(op, x, w):
        y = gr.vmap(op, (0, None))(x, w)
        assert ("Scan" in kinds(y)) == (type(op) is Hypot)
        return y, gr.gradients(y, w)

    x, w = normal(4, 3), normal(3)
    with pytest.warns(gr.FallbackWarning, match="loops over the examples for Hypot"):
        looped = run(lambda x, w: build(Hypot(), x, w), x, w, free=[0])
    for y, dw in (looped, run(lambda x, w: build(HypotWithRule(), x, w), x, w, free=[0])):
        assert_close(y, np.hypot(x, w))
        assert_close(dw, (w / np.hypot(x, w)).sum(0))


def imported(tmp_path, text):
    onnx.save(make_model(text), tmp_path / "model.onnx")
    model = gr.load(tmp_path / "model.onnx")
    return lambda x: model({"x": x})["y"]


def test_an_opaque_op_is_looped_over_unless_its_size_depends_on_the_data(tmp_path):
    text = "g (int64[3] x) => (int64[3] y) { y = BitwiseNot(x) }"
    x = np.arange(6).reshape(2, 3)
    with pytest.warns(gr.FallbackWarning, match="BitwiseNot"):
        assert_close(*run(gr.vmap(imported(tmp_path, text)), x, free=[0]), ~x)
    nonzero = imported(tmp_path, "g (float[3] x) => (int64[1, ?] y) { y = NonZero(x) }")
    with pytest.raises(gr.ShapeError, match=r"NonZero.* may differ from one example to the next"):
        gr.vmap(nonzero)(X)


def with_opaque_noise(tmp_path):
    """A file of gradir's whose random op the runtime draws for, as `gradir optimize` writes."""
    text = "g (float[3] x) => (float[3] y) { noise = RandomNormal<shape=[3]>() y = Mul(x, noise) }"
    gr.save(import_model(make_model(text), count_noise=False), tmp_path / "model.onnx")
    model = gr.load(tmp_path / "model.onnx")
    return lambda x: model({"x": x})["y"]


@pytest.mark.parametrize(
    "use",
    [
        lambda model: gr.vmap(model)(X),
        lambda model: gr.scan(lambda _, x: (None, model(x)), None, X),
        lambda model: gr.while_loop(lambda x: x.sum() < 9, model, X[0]),
        lambda model: model(X[0]) - model(X[1]),
    ],
)
def test_opaque_noise_that_may_repeat_is_warned_of(use, tmp_path):
    with_opaque_noise(tmp_path)(X[0])  # a single call is right, and silent
    with pytest.warns(gr.FallbackWarning, match="RandomNormal.* may all get the same numbers"):
        use(with_opaque_noise(tmp_path))


@pytest.mark.parametrize(
    "control",
    [
        lambda step, x: gr.cond(x[0] > 0, step, gr.sin, x),
        lambda step, x: gr.scan(lambda c, _: (step(c), None), x, length=2)[0],
        lambda step, x: gr.scan(lambda c, _: (step(c), c * x), gr.ones(3), length=2)[1],
        lambda step, x: gr.while_loop(lambda c: c.sum() < 9, step, x),
    ],
)
def test_a_gradient_never_draws_opaque_noise_again(control):
    warnings.filterwarnings("ignore", ".* the same numbers")
    text = "g (float[3] x) => (float[3] y) { noise = RandomNormalLike(x) y = Mul(x, noise) }"
    model, x = import_model(make_model(text), count_noise=False), X[0]
    with pytest.raises(gr.GradientError, match="RandomNormalLike: the gradient would draw other"):
        gr.gradients(control(lambda x: model({"x": x})["y"], x), x)


def leak():
    inner = []
    gr.vmap(lambda x: inner.append(x * 2))(X)
    export(gr.Graph({"y": inner[0]}))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gr.vmap(X), "vmap takes a function, not a Tensor"),
        (lambda: gr.vmap(gr.add)(X, W), "one number of examples, not n and 3"),
        (lambda: gr.vmap(gr.add)(X, 2.0), r"cannot vmap over axis 0 of f32\[\]"),
        (lambda: gr.vmap(gr.add)(X, "same"), "vmap maps tensors, .* not a str"),
        (lambda: gr.vmap(gr.sin, 2)(X), "cannot vmap over axis 2"),
        (lambda: gr.vmap(gr.sin, None)(X), "needs a positional argument to map over"),
        (lambda: gr.vmap(gr.sin, (0, 0))(X), r"in_axes \(0, 0\) does not have the structure"),
        (lambda: gr.vmap(gr.sin, "0")(X), "in_axes must hold integers or None"),
        (lambda: gr.vmap(gr.sin, out_axes=2)(X), "axis 2 is out of range"),
        (lambda: gr.vmap(gr.sin, out_axes=None)(X), "differs by example"),
        (lambda: gr.vmap(HypotWithWrongRule())(X, X), r"must give \[f32\[n, 3\]\], not"),
        (leak, "used outside of it"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(gr.GradirError, match=message):
        build()
