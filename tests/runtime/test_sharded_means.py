"""A mean over some labels is the whole batch's, however the labels fall into the shards."""

import warnings

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.models.multibox import multibox_loss
from gradir.passes.splitting import split_step
from gradir.runtime import ShardedSession
from tests.support.onnx_files import save_model
from tests.support.processes import run_python

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(6, 4, 5)), RNG.normal(size=(5, 3))
LABELS = np.array([[-1] * 4, [-1] * 4, [2, -1, -1, -1], [-1] * 4, [0, 1, 2, 1], [1, 1, -1, 0]])


def masked(loss):
    """`loss` takes each label's error, and 1 where there is a label."""
    return lambda y, z: loss(gr.square(z.sum(2) - y.astype("float32")), (y >= 0).astype("float32"))


def two_means(y, z):
    second = nn.cross_entropy(gr.maximum(y, 0), -z, ignore_label=1)
    return nn.cross_entropy(y, z, ignore_label=-1) + second + gr.mean(z * z)


LOSSES = {
    "ignored": lambda y, z: nn.cross_entropy(y, z, ignore_label=-1),
    "classes": lambda y, z: nn.cross_entropy(y, z, ignore_label=-1, class_weights=[1, 5, 0.1]),
    "two means": two_means,
    "regression": lambda y, z: nn.huber_loss(y, z.sum(2), ignore_label=-1),
    "boxes": lambda y, z: multibox_loss(z, z, z * 0 + 1, gr.maximum(y, 0)),
    "epsilon": masked(lambda e, m: gr.sum(e * m) / (gr.sum(m) + 0.5)),
    "at least 1": masked(lambda e, m: gr.sum(e * m) / gr.maximum(gr.sum(m) / 4, 1)),
    "means": masked(lambda e, m: gr.mean(e * m) / gr.mean(m)),
    "mask first": masked(lambda e, m: gr.mean(e * (m / gr.mean(m)))),
    "power": masked(lambda e, m: gr.sum(e * m) * gr.sum(m) ** -1.0),
    "integer": masked(lambda e, m: gr.sum(e * m) / gr.sum(m > 0).astype("float32")),
    "guarded": masked(lambda e, m: gr.where(m.sum() > 0, (e * m).sum() / (m.sum() + 1), 7)),
    "predicted": masked(lambda e, m: gr.sum(e * m) / gr.sum((e > 9).astype("float32"))),
    "by column": masked(lambda e, m: gr.mean((e * m).sum(0) / m.sum(0))),
    "by example": masked(lambda e, m: gr.mean((e * m).sum(1) / (m.sum(1) + 1))),
}


def step_of(loss, shape=("batch", "length"), **options):
    x, labels = gr.input("x", (*shape, 5)), gr.input("labels", shape, "int64")
    graph = gr.Graph({"loss": loss(labels, x @ gr.parameter("w", W))})
    return gr.training_step(graph, optim.SGD(0.02), **options)


def two_steps(session):
    with warnings.catch_warnings(action="error", category=UserWarning):
        losses = [session.run({"x": X, "labels": y})["loss"] for y in (LABELS, LABELS[::-1])]
    return [*losses, *session.state["w"].ravel()]


@pytest.mark.parametrize("name", LOSSES)
def test_accumulation_gives_the_whole_batchs_mean(name):
    step = step_of(LOSSES[name], ("batch", 4 if name in ("by column", "boxes") else "length"))
    expected = two_steps(gr.compile(step))
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(two_steps(ShardedSession(step, accumulate=4)), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("name", ["two means", "mask first", "power"])
def test_so_does_a_step_that_was_optimised_and_saved(tmp_path, name):
    step = step_of(LOSSES[name])
    gr.save(gr.optimize(step), tmp_path / "step.onnx")
    sharded = ShardedSession(gr.load(tmp_path / "step.onnx"), accumulate=4)
    np.testing.assert_allclose(two_steps(sharded), two_steps(gr.compile(step)), 1e-4, 1e-6)


@pytest.mark.parametrize("fixed", [1, 2])
@pytest.mark.parametrize("name", ["ignored", "two means", "means", "boxes", "by example"])
def test_so_does_a_model_with_a_fixed_batch_size(name, fixed):
    sharded, whole = (step_of(LOSSES[name], (rows, 4)) for rows in (fixed, 6))
    np.testing.assert_allclose(
        two_steps(ShardedSession(sharded)), two_steps(gr.compile(whole)), 1e-4, 1e-6
    )


@pytest.mark.parametrize(
    "step_options, options, tolerance",
    [
        ({}, {"kernels": "generated"}, 1e-5),
        ({"memory": "checkpoint"}, {}, 1e-5),
        ({"precision": "float16"}, {}, 5e-3),
    ],
)
def test_the_mean_and_its_gradient_are_numpys(step_options, options, tolerance):
    x, labels = X[LABELS >= 0], LABELS[LABELS >= 0]
    p = np.exp(x @ W) / np.exp(x @ W).sum(1, keepdims=True)
    session = ShardedSession(step_of(LOSSES["ignored"], **step_options), accumulate=3, **options)
    loss = session.run({"x": X, "labels": LABELS})["loss"]
    assert loss == pytest.approx(-np.log(p[range(8), labels]).mean(), rel=tolerance)
    gradient = x.T @ (p - np.eye(3)[labels]) / 8
    np.testing.assert_allclose((W - session.state["w"]) / 0.02, gradient, atol=2 * tolerance)


@pytest.mark.parametrize(
    "body",
    [
        """scores = Transpose<perm = [0, 2, 1]>(z)
        loss = SoftmaxCrossEntropyLoss<ignore_index = -1>(scores, labels)""",
        """kept = GreaterOrEqual(labels, zero)  places = NonZero(kept)  rows = Transpose(places)
        chosen = GatherND(z, rows)  squares = Mul(chosen, chosen)
        loss = ReduceMean<keepdims = 0>(squares)""",
    ],
    ids=["ignore_index", "boolean mask"],
)
@pytest.mark.parametrize("sizes", [None, {"N": 2}])
def test_imported_means(tmp_path, body, sizes):
    text = f"""(float[N, 4, 5] x, int64[N, 4] labels) => (float loss) <int64 zero = {{0}}> {{
        z = MatMul(x, w)  {body} }}"""
    save_model(tmp_path / "m.onnx", text, w=W)
    step = gr.training_step(gr.load(tmp_path / "m.onnx"), optim.SGD(0.02))
    np.testing.assert_allclose(
        two_steps(ShardedSession(step, accumulate=3, sizes=sizes)),
        two_steps(gr.compile(step)),
        1e-4,
        1e-6,
    )


def test_two_ranks_count_their_labels_together(tmp_path):
    script = """
import numpy as np, gradir as gr
y, w = gr.input("y", ("batch",)), gr.parameter("w", 0.0)
loss = gr.nn.mean_squared_error(y, gr.ones_like(y) * w, ignore_label=-1)
session = gr.runtime.ShardedSession(gr.training_step(gr.Graph({"loss": loss}), gr.optim.SGD(0.5)))
for labels, mean in [([9, -1, -1, 1, 2, 4], 4), ([3], 3)]:
    session.run({"y": labels})
    np.testing.assert_allclose(session.state["w"], mean, 1e-6)
"""
    done = run_python("-c", script, cwd=tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr


def dice(p, m, axis=None, smooth=0.5):
    return gr.mean(1 - (2 * gr.sum(p * m, axis) + smooth) / (p.sum(axis) + m.sum(axis) + smooth))


def generalized_dice(p, m):
    weights = 1 / (gr.square(m.sum(0)) + 1)
    return 1 - (2 * gr.sum(weights * (p * m).sum(0)) + 0.1) / (
        gr.sum(weights * (p + m).sum(0)) + 0.1
    )


def balanced(e, m):
    weights = m / (m.sum() + 1) + (1 - m) / ((1 - m).sum() + 1)
    return gr.sum(e * weights) / gr.sum(weights)


def squashed(loss):
    return masked(lambda e, m: loss(nn.sigmoid(e / 8 - 1), m))


FUNCTIONS_OF_SUMS = {
    "dice": squashed(dice),
    "dice by column": squashed(lambda p, m: dice(p, m, 0)),
    "dice by example": squashed(lambda p, m: dice(p, m, 1)),
    "dice, batch last": squashed(lambda p, m: dice(p.T, m.T, 1)),
    "generalized dice": squashed(generalized_dice),
    "log dice": squashed(lambda p, m: gr.log(p.sum() + m.sum()) - gr.log(gr.sum(p * m))),
    "flat dice": squashed(lambda p, m: 1 - p.reshape(-1) @ m.reshape(-1) / (p.sum() + m.sum())),
    "clamped dice": squashed(lambda p, m: gr.sum(p * m) / gr.maximum(p.sum() + m.sum(), 30)),
    "dice and mean": squashed(lambda p, m: dice(p, m) + gr.mean(p * p)),
    "mean + epsilon": masked(lambda e, m: gr.mean(e * m) / (gr.mean(m) + 0.1)),
    "mean first": masked(lambda e, m: gr.mean(e * m / (gr.mean(m) + 0.1))),
    "mask first": LOSSES["mask first"],
    "by column": LOSSES["by column"],
    "root": masked(lambda e, m: gr.sqrt(gr.mean(e))),
    "product": masked(lambda e, m: gr.mean(e) * gr.mean(m)),
    "share of a class": masked(lambda e, m: gr.mean(e * gr.abs(m - gr.mean(m)))),
    "balanced": masked(balanced),
    "constant weights": lambda y, z: nn.mean_squared_error(y, z.sum(2), weights=[1, 2, 3, 4]),
}


def sharded(loss, rows):
    step = step_of(loss, (rows, 4))
    return ShardedSession(step, accumulate=4 if rows == "batch" else 1, kernels="portable")


@pytest.mark.parametrize("name", FUNCTIONS_OF_SUMS)
def test_any_function_of_the_batchs_sums_is_exact(name):
    loss = FUNCTIONS_OF_SUMS[name]
    expected = two_steps(gr.compile(step_of(loss, (6, 4)), kernels="portable"))
    assert np.isfinite(expected).all()
    start = [0, 0, *W.ravel()]
    for rows in ["batch", 1, 2]:
        found = two_steps(sharded(loss, rows))
        np.testing.assert_allclose(
            np.subtract(found, start), np.subtract(expected, start), 1e-3, 5e-7, err_msg=str(rows)
        )


def test_a_plain_mean_needs_no_totals_and_a_masked_one_no_weights():
    plain = step_of(lambda y, z: nn.cross_entropy(y, z) + gr.mean(z * z))
    assert not split_step(plain).totals
    (totals,) = split_step(step_of(LOSSES["ignored"])).totals
    assert not totals.variables


def test_a_recurrent_state_does_not_fix_the_batch_size():
    x, state = gr.input("x", ("batch", 3)), gr.input("state", (2, "batch", 3))
    errors = gr.square(x * gr.parameter("w", 1.0) + state.sum(0))
    with warnings.catch_warnings(action="error"):
        split_step(gr.training_step(gr.Graph({"loss": errors.mean()}), optim.SGD(0.1)))


def test_a_network_for_one_example_keeps_its_own_statistics():
    def step(rows, axis):
        x = gr.input("x", (rows, 4, 5))
        x = x - gr.mean(x, axis, keepdims=True)
        x = x / gr.max(abs(x), axis, keepdims=True)
        z = x @ gr.parameter("w", W)
        labels = gr.input("labels", (rows, 4), "int64")
        return gr.training_step(gr.Graph({"loss": LOSSES["ignored"](labels, z)}), optim.SGD(0.5))

    found, expected = ShardedSession(step(1, None)), gr.compile(step(6, (1, 2)))
    np.testing.assert_allclose(two_steps(found), two_steps(expected), 1e-4, 1e-6)


@pytest.mark.parametrize(
    "loss, sizes",
    [
        (lambda e, m: gr.mean(e) / (gr.sum(m) + 1), ["batch", 1, 2]),
        (lambda e, m: gr.max(e * m), ["batch", 1, 2]),
        (lambda e, m: gr.mean(gr.square(e - gr.mean(e))), ["batch", 1, 2]),
        (lambda e, m: gr.mean(e * (1 + m / (gr.sum(m) + 1))), ["batch", 1, 2]),
        (lambda e, m: gr.tanh(gr.sum(e) / 100), ["batch", 1, 2]),
        (lambda e, m: gr.mean(nn.log_softmax(e @ e.T)), ["batch", 2]),
        (lambda e, m: gr.mean(nn.softmax(e, 0) * m), ["batch", 2]),
        (lambda e, m: gr.sum(e * m), [1, 2]),
        (lambda e, m: gr.mean(gr.sum(e * m, 0)), [1, 2]),
    ],
    ids=["shrinking", "max", "centred", "uneven", "tanh", "pairs", "softmax", "sum", "sums"],
)
def test_a_loss_that_shards_cannot_add_up_gets_a_warning(loss, sizes):
    for rows in sizes:
        with pytest.warns(UserWarning, match="'loss' is not a mean"):
            split_step(step_of(masked(loss), (rows, 4)))
