"""Forms that exporters write, but that onnx's own node cases leave out."""

import numpy as np
import pytest

import gradir as gr
from gradir.ir.dims import substitute
from gradir.onnx import import_model
from tests.support.checks import assert_all_close, assert_close, run_exported
from tests.support.onnx_models import make_model, run_in_onnxruntime

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype("float32")


CASES = {
    "batch norm in training mode before opset 14": make_model(
        """g (float[n, 2, 3] x) => (y, a, b, c, d) {
        y, a, b, c, d = BatchNormalization(x, scale, bias, mean, variance) }""",
        12,
        scale=normal(2),
        bias=normal(2),
        mean=normal(2),
        variance=[1.0, 2.0],
    ),
    "a region that Resize ignores": make_model(
        'g (float[n, 2, 3] x) => (y) { y = Resize<mode="linear">(x, region, scales) }',
        11,
        region=[0.0],
        scales=[1, 1, 1.5],
    ),
    "an inverse Fourier transform": make_model(
        """g (float[n, 2, 3] x) => (y) {
        pairs = Transpose<perm=[0, 2, 1]>(x) y = DFT<inverse=1>(pairs) }"""
    ),
    "an empty sequence": make_model(
        """g (float[n, 2, 3] x) => (y, h, c) {
        y, h, c = LSTM<hidden_size=2>(x, w, r, , lengths, first, first) }""",
        w=normal(1, 8, 3),
        r=normal(1, 8, 2),
        lengths=np.array([0, 3], "int32"),
        first=normal(1, 2, 2),
    ),
    "a loop that only its body stops": make_model(
        """g (float[n, 2, 3] x) => (float[n, 2, 3] y) { y = Loop(five, , x) <
        body = b (int64 i, bool c, float[n, 2, 3] v) => (bool d, float[n, 2, 3] u) {
        d = Less(i, one) u = Sin(v) }> }""",
        five=5,
        one=1,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_values_are_those_of_onnxruntime(name):
    model, feeds = CASES[name], {"x": normal(4, 2, 3)}
    assert_all_close(run_exported(import_model(model), feeds), run_in_onnxruntime(model, feeds))


def test_a_recurrent_softplus_has_the_slope_of_a_half_at_zero():
    text = """g (float[1, 1, 1] x) => (y) {
        y = RNN<hidden_size=1, activations=["Softplus"]>(x, one, one) }"""
    graph = import_model(make_model(text, one=[[[1.0]]]))
    dx = gr.gradients(graph.outputs["y"], graph.inputs["x"])
    assert run_exported(gr.Graph({"dx": dx}), {"x": np.zeros((1, 1, 1), "float32")})["dx"] == 0.5


def test_a_blanked_row_of_a_softmax_has_a_finite_gradient():
    text = """g (float[2, 2] x) => (y) { a = Add(x, mask) p = Softmax(a) lost = IsNaN(p)
        y = Where(lost, zero, p) }"""
    graph = import_model(make_model(text, mask=[[0, 0], [-np.inf, -np.inf]], zero=0.0))
    y, xs = graph.outputs["y"], [graph.inputs["x"], graph.tensor("p")]
    dx, dp = gr.gradients(y[:, 0], xs)
    results = gr.compile(gr.Graph({"y": y, "dx": dx, "dp": dp})).run({"x": np.ones((2, 2))})
    assert results["y"].tolist() == [[0.5, 0.5], [0, 0]]
    assert results["dx"].tolist() == [[0.25, -0.25], [0, 0]]
    assert results["dp"].tolist() == [[1, 0], [0, 0]]


def test_an_error_says_why_an_op_that_usually_has_a_gradient_has_none():
    graph = import_model(
        make_model("g (float[6] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    )
    with pytest.raises(gr.GradientError, match="its shape must follow from constants and shapes"):
        gr.gradients(graph.outputs["y"], graph.inputs["x"])


@pytest.mark.parametrize("op", ["RandomNormalLike", "RandomUniformLike"])
def test_noise_of_a_tensors_shape_does_not_block_its_gradient(op):
    graph = import_model(make_model(f"g (float[n] x) => (y) {{ z = {op}(x) y = Mul(z, x) }}"))
    y, x = graph.outputs["y"], normal(5)
    results = gr.compile(gr.Graph({"y": y, "dx": gr.gradients(y, graph.inputs["x"])})).run({"x": x})
    assert_close(results["dx"], results["y"] / x)


def test_each_call_of_a_function_draws_its_own_noise():
    text = """g (float[n] x) => (y) { a = local.Noise(x) b = local.Noise(x) y = Sub(a, b) }
        <domain: "local", opset_import: ["": 21]> Noise (p) => (q) { q = RandomNormalLike(p) }"""
    graph = import_model(make_model(text, domains=', "local": 1'))
    assert gr.compile(graph).run({"x": np.ones(100)})["y"].std() > 0.5


def test_positions_cut_to_the_length_leave_its_name_on_the_output():
    text = """g (float[n, length] x) => (y) {
        end = Shape<start=1>(x) p = Slice(table, zero, end) y = Add(p, x) }"""
    graph = import_model(make_model(text, table=normal(16), zero=[0]))
    assert graph.outputs["y"].shape == graph.inputs["x"].shape


@pytest.mark.parametrize(
    ("length", "end", "kept"),
    [
        ("n", 10**9, 2 * 10**9),  # what tf2onnx writes for "to the end"
        ("n", 2**31 - 1, 2 * 10**9),
        ("n", 15 * 10**8, 15 * 10**8),
        ("n", -15 * 10**8, 5 * 10**8),
        (2 * 10**9, 10**9, 10**9),
    ],
)
def test_a_large_bound_of_a_slice_is_a_bound_unless_exporters_mean_the_end(length, end, kept):
    text = f"g (uint8[{length}] x) => (y) {{ y = Slice(x, zero, end) }}"
    (size,) = import_model(make_model(text, zero=[0], end=[end])).outputs["y"].shape
    assert substitute(size, {"n": 2 * 10**9}) == kept
