"""bfloat16: true rounding on the CPU, legal graphs for CUDA, training, files and errors."""

import operator

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import BFLOAT16, CPU, CUDA, evaluate
from gradir.onnx import export
from gradir.passes import differentiate, mixed_precision
from gradir.runtime.probing import probe
from tests.passes.test_precision import FEEDS, classifier, run, types_of
from tests.support.checks import assert_all_close, assert_close, run_exported
from tests.support.cuda_kernels import KERNELS, kernels_needed
from tests.support.table import SIZES, bfloat16_rows, in_bfloat16, sized


def rounded(x):
    return np.asarray(x, "float32").astype(BFLOAT16).astype("float32")


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_are_bit_equal_to_ml_dtypes(seed):
    rng = np.random.default_rng(seed)
    steps = [operator.add, operator.sub, operator.mul, operator.truediv, lambda a, b: -a.T + b]
    feeds = {k: np.float32(rng.normal(size=(8, 8)) * 10.0 ** rng.integers(-6, 6)) for k in "abc"}
    inputs = [gr.input(name, (8, 8)) for name in feeds]
    tensors, arrays = ([x.astype(BFLOAT16) for x in xs] for xs in (inputs, feeds.values()))
    for step in rng.choice(steps, 10):
        other = rng.integers(len(tensors))
        with np.errstate(all="ignore"):
            for made in (tensors, arrays):
                made.append(step(made[-1], made[other]))
    graph = gr.Graph({f"y{i}": tensors[i].astype("float32") for i in (7, 12)}, inputs=inputs)
    expected = {f"y{i}": arrays[i].astype("float32") for i in (7, 12)}
    for found in (run(graph, feeds), run_exported(graph, feeds), evaluate(graph, feeds)):
        assert_all_close(found, expected, 0)


def test_ties_round_to_even_and_the_range_is_that_of_float32():
    values = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, 1e-30, -3e38, 3.4e38, np.nan]
    x = gr.input("x", (len(values),))
    found = run(gr.Graph({"y": x.astype("bfloat16").astype("float32")}), {"x": values})["y"]
    np.testing.assert_array_equal(found, rounded(values))
    np.testing.assert_array_equal(found[[0, 1, 2, 5]], [1, 1 + 2**-6, 1 + 2**-7, np.inf])


def test_a_product_rounds_its_operands_and_its_result_but_not_its_sum():
    rng = np.random.default_rng(0)
    a, b = (np.float32(rng.integers(300, size=shape)) for shape in [(3, 100), (100, 4)])
    graph = gr.Graph({"y": gr.input("a", a.shape) @ gr.parameter("b", b)})
    mixed, expected = mixed_precision(graph, precision="bfloat16"), rounded(rounded(a) @ rounded(b))
    for found in (run(mixed, {"a": a}), evaluate(mixed, {"a": a})):
        np.testing.assert_array_equal(found["y"], expected)


@pytest.mark.parametrize("row", bfloat16_rows(), ids=lambda row: row.name)
def test_every_op_is_legal_on_both_providers(row):
    graph = sized(in_bfloat16(row), SIZES[1])
    feeds = row.feeds("float32", SIZES[1], np.random.default_rng(0))
    found = run_exported(graph, feeds)
    assert_close(found["y"], evaluate(graph, feeds)["y"], 2**-7)  # one rounding may fall either way
    model = export(gr.optimize(graph, device="cuda"), CUDA).model
    onnx.checker.check_model(model, full_check=True)
    assert not {op for op, dtype in kernels_needed(model) - KERNELS if dtype == "bfloat16"}


def test_a_step_computes_in_bfloat16_without_a_loss_scale_and_keeps_float32_state():
    step = gr.training_step(classifier(), optim.Adam(), precision="bfloat16")
    for kind in ["Conv", "ConvInputGradient", "ConvFilterGradient", "MatMul", "Relu", "BatchNorm"]:
        assert types_of(step, kind) == {"bfloat16"}, kind
    plain = gr.training_step(classifier(), optim.Adam())
    for part in ("inputs", "outputs", "variables"):
        ours, theirs = ({k: x.type for k, x in getattr(g, part).items()} for g in (step, plain))
        assert ours == theirs
    needed = kernels_needed(export(gr.optimize(step, device="cuda"), CUDA, for_session=True).model)
    assert {("MatMul", "bfloat16"), ("Conv", "float32")} <= needed <= KERNELS


def test_attention_and_layer_norm_are_legal_and_close_to_float32():
    x = gr.input("x", (2, 5, 8))
    q, k, v = (nn.Dense(name, 8, 8)(x) for name in "qkv")
    h = nn.LayerNorm("norm", 8)(nn.attention(q, k, v))
    graph = gr.Graph({"y": gr.sin(nn.Dense("head", 8, 3)(h))})
    half, exact = (differentiate(graph, "y", "x", precision=p) for p in ("bfloat16", "float32"))
    assert types_of(half, "Attention") == types_of(half, "LayerNorm") == {"bfloat16"}
    feeds = {"x": np.random.default_rng(0).normal(size=x.shape)}
    assert_all_close(run(half, feeds), run(exact, feeds), 5e-2)
    assert kernels_needed(export(gr.optimize(half, device="cuda"), CUDA).model) <= KERNELS


@pytest.mark.parametrize(
    "options", [{}, {"loss_scale": "dynamic"}, {"loss_scale": "adaptive"}, {"memory": "checkpoint"}]
)
def test_training_follows_float32_and_converges(options):
    def losses(**options):
        step = gr.training_step(classifier(), optim.SGD(0.01), **options)
        session = gr.compile(step, device="cpu", threads=1)
        return np.array([session.run(FEEDS)["loss"] for _ in range(30)])

    found, exact = losses(precision="bfloat16", **options), losses()
    assert found[-1] < found[0] / 20 and (found != exact).all()
    assert_close(found, exact, 2e-2)


def test_gradients_are_float32_and_small_ones_survive():
    graph = classifier()
    graph = graph.replace(outputs={"small": graph.outputs["loss"] * 1e-20})
    found, exact = (
        run(differentiate(graph, "small", ["x", "features", "head/*"], precision=precision), FEEDS)
        for precision in ("bfloat16", "float32")
    )
    assert {value.dtype.name for value in found.values()} == {"float32"}
    assert_all_close(found, exact, 3e-2)


def test_every_inner_tensor_can_be_probed():
    graph = mixed_precision(classifier(), precision="bfloat16").with_sizes({"batch": 3})
    values = dict(probe(graph, {name: np.asarray(x) for name, x in FEEDS.items()}, CPU))
    assert_close(values[graph.outputs["logits"]], run(graph, FEEDS)["logits"], 2**-7)
    features = values[graph.tensor("features")]
    assert features.any() and (features == rounded(features)).all()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_step_without_convolutions_is_saved_and_loaded(device, tmp_path):
    x = gr.input("x", (5, 6))
    y = nn.Dense("second", 8, 2)(nn.leaky_relu(nn.Dense("first", 6, 8)(x)) * 0.75)
    step = gr.training_step(
        gr.Graph({"loss": gr.mean(y * y)}), optim.SGD(0.1), precision="bfloat16"
    )
    gr.save(step, tmp_path / "step.onnx", device=device)
    model = onnx.load(tmp_path / "step.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (("MatMul", "bfloat16") in kernels_needed(model)) == (device == "cuda")
    feeds = {"x": np.random.default_rng(0).normal(size=(5, 6))}
    sessions = [
        gr.compile(graph, device="cpu") for graph in (step, gr.load(tmp_path / "step.onnx"))
    ]
    expected, found = ([session.run(feeds)["loss"] for _ in range(3)] for session in sessions)
    assert_close(found, expected, 1e-5 if device == "cpu" else 2**-7)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_convolution_cannot_be_saved(device, tmp_path):
    step = gr.training_step(classifier(), optim.Adam(), precision="bfloat16")
    with pytest.raises(gr.GradirError, match="bfloat16 convolution: ONNX has none at opset 21"):
        gr.save(step, tmp_path / "step.onnx", device=device)
    assert not list(tmp_path.iterdir())


def test_inputs_outputs_and_changing_state_cannot_be_bfloat16():
    x, w = gr.input("x", (1, 1)), gr.parameter("w", [[1.0]], "bfloat16")
    loss = gr.Graph({"loss": gr.sum((x.astype("bfloat16") @ w).astype("float32"))})
    s = gr.state("s", [1.0], "bfloat16")
    graphs = {
        "input 'x'": gr.Graph({"y": gr.input("x", (1, 1), "bfloat16").astype("float32")}),
        "output 'y'": gr.Graph({"y": x.astype("bfloat16")}),
        "state 's'": gr.Graph({"y": gr.assign(s, s + s, carrier=x)}),
    }
    for culprit, graph in graphs.items():
        with pytest.raises(gr.GradirError, match=f"the {culprit} is bfloat16"):
            run(graph, {"x": [[1.0]]})
    session = gr.compile(gr.training_step(loss, optim.SGD(1e-5), precision="bfloat16"))
    session.run({"x": [[1.0]]})
    assert session.state["w"] == np.float32(1) - np.float32(1e-5)


def test_the_pass_takes_only_half_types():
    with pytest.raises(gr.OptionError, match="precision must be one of"):
        mixed_precision(classifier(), precision="float32")
