"""Imported random ops: their distributions, their independence, and their state."""

import math

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import optim
from gradir.onnx.importer import import_model
from gradir.onnx.loading import ModelFile
from gradir.runtime import load_checkpoint
from tests.support.onnx_models import make_model
from tests.support.saved_files import write_format_1

N = 40_000
NOISY = "g (float[n] x) => (y) { noise = RandomNormalLike(x)  z = Mul(x, w)  y = Add(z, noise) }"


def sample(op, x=None, **options):
    x = np.zeros((200, N // 200), "f") if x is None else x
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    graph = import_model(make_model(f"g ({kind}[n, {x.shape[1]}] x) => (y) {{ y = {op} }}"))
    return gr.compile(graph, **options).run({"x": x})["y"]


def normal_cdf(values):
    return np.vectorize(lambda value: (1 + math.erf(value / math.sqrt(2))) / 2)(values)


def assert_uniform(values):
    """Kolmogorov and Smirnov's test, at a level of 0.001."""
    values = np.sort(values.astype("float64"), axis=None)
    distance = np.abs(values - (np.arange(values.size) + 0.5) / values.size).max()
    assert distance < 1.95 / math.sqrt(values.size)


@pytest.mark.parametrize("code, dtype", [(1, "float32"), (10, "float16"), (11, "float64")])
@pytest.mark.parametrize("form", ["<{}, shape = [200, 200]>()", "Like<{}>(x)"])
def test_uniform_and_normal_noise_have_their_distributions(form, code, dtype):
    flat = sample("RandomUniform" + form.format(f"dtype = {code}, low = -1.0, high = 3.0"))
    bell = sample("RandomNormal" + form.format(f"dtype = {code}, mean = 1.0, scale = 2.0"))
    assert flat.shape == bell.shape == (200, 200) and flat.dtype == bell.dtype == dtype
    assert_uniform((flat + 1) / 4)
    assert_uniform(normal_cdf((bell - 1) / 2))


def test_uniform_noise_in_float16_never_reaches_its_bounds():
    found = sample("RandomUniformLike(x)", np.zeros((200, 200), "float16"))
    assert found.dtype == "float16" and found.min() > 0 and found.max() < 1


def test_bernoulli_hits_with_each_probability():
    probabilities = np.array([0, 0.1, 0.5, 0.9, 1], "f")
    found = sample("Bernoulli<dtype = 9>(x)", np.tile(probabilities, (N, 1)))
    assert found.dtype == bool and not found[:, 0].any() and found[:, -1].all()
    np.testing.assert_allclose(found.mean(0), probabilities, atol=0.01)


def test_multinomial_samples_the_softmax_of_each_row():
    probabilities = np.array([[0.1, 0, 0.6, 0.3], [0.25, 0.7, 0.05, 0]])
    with np.errstate(divide="ignore"):
        logits = (np.log(probabilities) + np.array([[0], [1000]])).astype("f")
    found = sample(f"Multinomial<sample_size = {N}>(x)", logits)
    assert (found.shape, found.dtype) == ((2, N), "int32")
    shares = np.array([np.bincount(row, minlength=4) for row in found]) / N
    np.testing.assert_allclose(shares, probabilities, atol=0.01)
    np.testing.assert_array_equal(shares == 0, probabilities == 0)


def test_nodes_runs_iterations_and_neighbours_are_uncorrelated():
    text = f"""g (float[{N}] x) => (a, b, steps) <int64 two = {{2}}> {{
        a = RandomNormalLike<seed = 1.0>(x)
        b = RandomNormalLike<seed = 1.0>(x)
        steps = Loop(two, "") <body = step (int64 i, bool go) => (bool on, float[{N}] c) {{
            on = Identity(go)  c = RandomNormalLike(x) }}> }}"""
    session = gr.compile(import_model(make_model(text)))
    runs = [session.run({"x": np.zeros(N)}) for _ in range(2)]
    draws = np.vstack([value for run in runs for value in run.values()])
    correlations = np.corrcoef(np.vstack([draws, np.roll(draws[0], 1)]))
    np.testing.assert_allclose(correlations, np.eye(9), atol=4 / math.sqrt(N))


@pytest.mark.parametrize("counted", [False, True])
def test_noise_is_new_in_every_run_whatever_shapes_came_between(counted):
    graph = import_model(make_model(NOISY, w=1.0), count_noise=counted)
    session = gr.compile(graph, device="cpu", kernels="portable")
    draws = [session.run({"x": np.zeros(n)})["y"][0] for n in [*range(2, 12)] * 2]
    assert len(set(draws)) == len(draws)


def test_the_state_replays_the_noise_in_a_model_that_is_loaded_again():
    first, second = (gr.compile(import_model(make_model(NOISY, w=1.0))) for _ in range(2))
    feeds = {"x": np.zeros(5)}
    first.run(feeds)
    second.load_state(first.state)
    np.testing.assert_array_equal(first.run(feeds)["y"], second.run(feeds)["y"])
    second.load_state(first.state | {"random/seed": 1})
    assert (first.run(feeds)["y"] != second.run(feeds)["y"]).all()


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mixed_precision_keeps_the_noise(precision):
    text = """g (float[n, 8] x) => (y) {
        h = MatMul(x, w)  noise = RandomNormalLike(h)  z = Add(h, noise)  y = MatMul(z, w) }"""
    graph, feeds = import_model(make_model(text, w=np.eye(8))), {"x": np.zeros((500, 8))}
    found = gr.compile(gr.passes.mixed_precision(graph, precision=precision)).run(feeds)["y"]
    np.testing.assert_allclose(found, gr.compile(graph).run(feeds)["y"], rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("dropout", ["stateless", "off"])
def test_a_model_that_must_keep_its_interface_keeps_its_random_ops(tmp_path, dropout):
    onnx.save(make_model(NOISY, w=1.0), tmp_path / "model.onnx")
    graph = ModelFile(tmp_path / "model.onnx").load(dropout=dropout)
    gr.save(graph, tmp_path / "saved.onnx")
    for loaded in (graph, gr.load(tmp_path / "saved.onnx")):
        assert not loaded.updates and "RandomNormalLike" in {n.op.kind for n in loaded.nodes}


def test_a_checkpoint_from_before_noise_had_state_still_loads(tmp_path):
    def session(counted):
        model = import_model(make_model(NOISY, w=[1.0]), count_noise=counted)
        loss = gr.mean((model.outputs["y"] * gr.parameter("scale", 1.0)) ** 2)
        return gr.compile(gr.training_step(gr.Graph({"loss": loss}), optim.SGD(0.1)))

    old, new = session(False), session(True)
    old.run({"x": np.ones(3)})
    write_format_1(old.state, tmp_path / "old.safetensors")
    load_checkpoint(new, tmp_path / "old.safetensors")
    assert new.state["scale"] == old.state["scale"] != 1
