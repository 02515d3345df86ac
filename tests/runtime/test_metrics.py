"""An epoch's values are those of all its data in one batch, however it is cut."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.passes.counts import count_graph
from gradir.runtime import Metric, ShardedSession, evaluate, train
from tests.support.onnx_files import save_model

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(12, 4, 5)), RNG.normal(size=(5, 3))
LABELS = np.where(
    RNG.random((12, 4)) < np.linspace(-0.4, 1, 12)[:, None], RNG.integers(3, size=(12, 4)), -1
)
DATA, COUNTED = {"x": X, "labels": LABELS}, LABELS >= 0
PREDICTED = (X @ W).argmax(2)
LOSSES = np.log(np.exp(X @ W).sum(2)) - np.take_along_axis(X @ W, LABELS[..., None], 2)[..., 0]
METRICS = {
    "perplexity": Metric.perplexity(),
    "confusion": Metric.confusion_matrix(ignore_label=-1),
    "iou": Metric.mean_iou(ignore_label=-1),
}


def model(shape=("batch", "length")):
    labels = gr.input("labels", shape, "int64")
    logits = gr.input("x", (*shape, 5)) @ gr.parameter("w", W)
    mask, predicted = (labels >= 0).astype("float32"), gr.argmax(logits, 2)
    right, ones = gr.equal(predicted, labels).astype("float32"), gr.equal(predicted, 1)
    outputs = {
        "loss": nn.cross_entropy(labels, logits, ignore_label=-1),
        "accuracy": gr.mean(right) / gr.mean(mask),
        "precision": gr.sum(gr.where(ones, right, 0)) / gr.maximum(ones.astype("float32").sum(), 1),
        "density": gr.mean(mask),
    }
    return gr.Graph(outputs | {"logits": logits})


def assert_whole(values):
    confusion = np.zeros((3, 3), int)
    np.add.at(confusion, (LABELS[COUNTED], PREDICTED[COUNTED]), 1)
    both = confusion.diagonal()
    expected = {
        "loss": LOSSES[COUNTED].mean(),
        "accuracy": (PREDICTED == LABELS)[COUNTED].mean(),
        "precision": (LABELS[PREDICTED == 1] == 1).mean(),
        "density": COUNTED.mean(),
        "perplexity": np.exp(LOSSES[COUNTED].mean()),
        "confusion": confusion,
        "iou": np.mean(both / (confusion.sum(0) + confusion.sum(1) - both)),
    }
    assert values.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(values[name], value, rtol=1e-5, err_msg=name)


def test_evaluation_weights_each_mean_by_what_it_counts():
    assert not COUNTED[:2].any()
    assert_whole(evaluate(gr.compile(model()), DATA, batch_size=2, metrics=METRICS))
    assert_whole(evaluate(gr.compile(model((1, 4))), DATA, metrics=METRICS))
    ragged = [{k: v[:, cut] for k, v in DATA.items()} for cut in (slice(1), slice(1, 4))]
    assert_whole(evaluate(gr.compile(model()), ragged, metrics=METRICS))


@pytest.mark.parametrize(
    "shape, make",
    [
        (("batch", "length"), gr.compile),
        (("batch", "length"), lambda step: ShardedSession(step, accumulate=2)),
        ((2, 4), ShardedSession),
    ],
)
def test_so_does_the_history(shape, make):
    session = make(gr.training_step(model(shape), optim.SGD(0.0)))
    validation = gr.compile(model()), DATA
    history = train(session, DATA, batch_size=4, validation=validation, metrics=METRICS)
    assert_whole({k: v[0] for k, v in history.items() if not k.startswith("validation_")})
    assert_whole({k[11:]: v[0] for k, v in history.items() if k.startswith("validation_")})


def test_a_count_of_predictions_is_that_before_the_step():
    session, seen = gr.compile(gr.training_step(model(), optim.SGD(2.0))), []
    batches = [{k: v[i : i + 3] for k, v in DATA.items()} for i in range(3, 12, 3)]
    history = train(session, batches, progress=False)
    session.load_state({"w": W})
    for batch in batches:
        seen += list(batch["labels"][session.run(batch)["logits"].argmax(2) == 1] == 1)
    assert history["precision"] == [pytest.approx(np.mean(seen))]


def test_an_imported_mean_over_a_boolean_mask(tmp_path):
    text = """(float[N, 4, 5] x, int64[N, 4] labels) => (float loss) <int64 zero = {0}> {
        kept = GreaterOrEqual(labels, zero)  places = NonZero(kept)  rows = Transpose(places)
        chosen = GatherND(x, rows)  loss = ReduceMean<keepdims = 0>(chosen) }"""
    save_model(tmp_path / "m.onnx", text)
    found = evaluate(gr.compile(gr.load(tmp_path / "m.onnx")), DATA, batch_size=5)
    assert found["loss"] == pytest.approx(X[COUNTED].mean(), rel=1e-4)


def test_means_over_examples_need_no_counts():
    x, m = gr.input("x", ("batch", 4)), gr.input("m", ("batch", 4))
    outputs = {
        "plain": gr.mean(x),
        "by example": gr.mean((x * m).sum(1) / m.sum(1)),
        "balanced": gr.mean(x * (1 + m * gr.sum(1 - m) / gr.sum(m))),
        "relative": gr.sqrt(gr.sum(x * x)) / gr.sqrt(gr.sum(m * m)),
        "mixed": gr.mean(x) + gr.sum(x * m) / gr.sum(m),
    }
    assert count_graph(gr.Graph(outputs)) is None


def test_a_metric_reads_labels_that_the_graph_does_not_take():
    logits = model().outputs["logits"]
    session = gr.compile(
        gr.Graph({"first": logits.transpose(0, 2, 1), "class": gr.argmax(logits, 2)})
    )
    metrics = {
        "a": Metric.confusion_matrix(scores="first", axis=1, ignore_label=-1),
        "b": Metric.confusion_matrix(scores="class", classes=3, ignore_label=-1),
    }
    for data in (DATA, [DATA]):
        found = evaluate(session, data, metrics=metrics)
        assert found["a"].trace() == (PREDICTED == LABELS).sum()
        np.testing.assert_equal(found["a"], found["b"])


@pytest.mark.parametrize(
    "metric, message",
    [
        (Metric.mean_iou(), "'labels' holds -1, which is none of the 3 classes"),
        (Metric.mean_iou(axis=1), "classes along axis 1"),
        (Metric.mean_iou("truth"), "no array for input 'truth'"),
        (Metric("logits", np.sum, lambda logits: logits), r"shapes \(5, 4, 3\) and then \(2,"),
    ],
)
def test_a_metric_that_does_not_fit_says_why(metric, message):
    with pytest.raises(gr.GradirError, match=message):
        evaluate(gr.compile(model()), DATA, batch_size=5, metrics={"m": metric})
