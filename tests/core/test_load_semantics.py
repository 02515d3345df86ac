"""Imported ops and shape arithmetic, at dynamic sizes, against onnxruntime on the original file."""

import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.ir.dims import as_dim, max_dim, substitute
from gradir.onnx import Opaque, import_model
from gradir.onnx.importer.residues import tidy
from tests.support.checks import assert_all_close, assert_close, run_exported
from tests.support.onnx_models import make_model, run_in_onnxruntime

rng = np.random.default_rng(0)
SIZES = ({"n": 1, "h": 5, "w": 8}, {"n": 3, "h": 9, "w": 6})


def normal(*shape):
    return rng.normal(size=shape) * 0.5


def case(name, shape, body, opset=21, **initializers):
    model = make_model(f"g (float[{shape}] x) => (y) {{ {body} }}", opset, **initializers)
    return pytest.param(model, id=name)


def recurrent(op, gates, attributes, more=""):
    return case(
        f"{op} {attributes}",
        "h, n, 3",
        f"""n = Shape<start=1, end=2>(x) steps = Shape<end=1>(x) most = Min(steps, four)
        each = Expand(most, n) lengths = Cast<to=6>(each)
        all, last = {op}<hidden_size=2, direction="bidirectional"{attributes}>(
            x, w, r, b, lengths{more})
        y = Add(all, last)""",
        w=normal(2, gates * 2, 3),
        r=normal(2, gates * 2, 2),
        b=normal(2, gates * 4),
        four=[4],
        p=normal(2, 6),
    )


IMAGE = "n, 2, h, w"
POOL = "kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1"
CASES = [
    case(
        "flatten by shape",
        IMAGE,
        "s = Shape(x) n = Gather(s, zero) v = Unsqueeze<axes=[0]>(n) "
        "t = Concat<axis=0>(v, rest) y = Reshape(x, t)",
        11,
        zero=0,
        rest=[-1],
    ),
    case(
        "expand with -1",
        "n, 1",
        "n = Shape<end=1>(x) t = Concat<axis=0>(n, rest) same = Equal(t, minus) "
        "u = Where(same, one, t) y = Expand(x, u)",
        rest=[-1, 4],
        minus=-1,
        one=1,
    ),
    case(
        "positions cut to the length",
        "n, h",
        "h = Shape<start=1>(x) p = Slice(table, zero, h) y = Mul(x, p)",
        table=normal(16),
        zero=[0],
    ),
    case(
        "clamped slices",
        "h, w",
        "y = Slice(x, a, b, axes, steps)",
        a=[-7, 6],
        b=[7, -100],
        axes=[0, 1],
        steps=[2, -3],
    ),
    case("uneven split", "n, h", "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)"),
    case("reflection", "h, w", 'y = Pad<mode="reflect">(x, pads)', pads=[2, 0, 3, 1]),
    case("old softmax", "n, h, w", "y = Softmax<axis=1>(x)", 11),
    case(
        "old clip, pad and slice",
        "h, w",
        "a = Clip<min=-0.3>(x) b = Pad<pads=[1,0,0,2], value=2.0>(a) "
        "y = Slice<starts=[1], ends=[-1], axes=[1]>(b)",
        7,
    ),
    case("size as a float", "n, h", "h = Size(x) f = Cast<to=1>(h) r = Sqrt(f) y = Div(x, r)"),
    case(
        "sizes through floats",
        IMAGE,
        "s = Shape(x) f = Cast<to=1>(s) m = Mul(f, by) l = Floor(m) t = Cast<to=7>(l) "
        'y = Resize<mode="linear">(x, "", "", t)',
        by=[1, 1, 1.5, 0.5],
    ),
    case("nearest", IMAGE, 'y = Resize(x, "", by)', by=[1.0, 1, 2, 3]),
    case("old upsample", IMAGE, 'y = Upsample<mode="linear">(x, by)', 9, by=[1.0, 1, 2, 2]),
    case("cubic", IMAGE, 'y = Resize<mode="cubic">(x, "", by)', by=[1, 1, 0.7, 1.3]),
    case("resized signal", "n, 2, w", 'y = Resize<mode="linear">(x, "", by)', by=[1, 1, 2.5]),
    case(
        "same lower",
        IMAGE,
        'y = Conv<auto_pad="SAME_LOWER", strides=[2, 3]>(x, k)',
        k=normal(3, 2, 4, 4),
    ),
    case(
        "transposed",
        IMAGE,
        "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 2, 1], "
        "output_padding=[1, 2], group=2>(x, k)",
        k=normal(2, 2, 3, 2),
    ),
    case("ceiled max", IMAGE, f"y = MaxPool<{POOL}>(x)"),
    case("ceiled average", IMAGE, f"y = AveragePool<{POOL}, count_include_pad=1>(x)"),
    case("vector norms", IMAGE, "a = GlobalLpPool<p=3>(x) y = ReduceLogSumExp(a, one)", one=[1]),
    case("running sums", "n, h", "y = CumSum<reverse=1, exclusive=1>(x, one)", one=1),
    case("running products", "n, h", "y = CumProd<reverse=1>(x, one)", 26, one=1),
    case("triangle", "h, w", "y = Trilu<upper=0>(x, one)", one=1),
    case("einsum", "n, h, w", 'y = Einsum<equation="...ij,...kj->...ik">(x, x)'),
    case(
        "repeated scatter",
        "h, w",
        "u = Gather(x, rows) y = ScatterND(x, at, u)",
        rows=[0, 1],
        at=[[3], [-1]],
    ),
    case(
        "sequence",
        "n, 3",
        "s = SplitToSequence<axis=1>(x) a = SequenceAt(s, one) "
        "t = SequenceInsert(s, a) y = ConcatFromSequence<axis=1>(t)",
        one=1,
    ),
    recurrent("RNN", 1, ', activations=["Softsign", "Tanh"]'),
    recurrent("GRU", 3, ""),
    recurrent("GRU", 3, ", linear_before_reset=1"),
    recurrent("LSTM", 4, ", clip=0.9", ', "", "", p'),
    case(
        "if",
        "n, h",
        """s = ReduceSum<keepdims=0>(x) c = Less(s, zero)
        y = If(c) <then_branch = a () => (p) { p = Sin(x) },
                   else_branch = b () => (q) { q = Mul(x, x) }>""",
        zero=0.0,
    ),
    case(
        "scan",
        "n, h",
        """first = ReduceMean<keepdims=0>(x, one)
        last, y = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            scan_input_directions=[1],
            body = step (float[n] c, float[n] e) => (d, o) {
                m = Mul(c, e) d = Tanh(m) o = Add(d, first) }>""",
        one=[1],
    ),
    case(
        "counted loop",
        "h, n",
        """s = Shape(x) count = Gather(s, zero) first = Gather(x, zero)
        last, y = Loop(count, yes, first) <
          body = step (int64 i, bool go, float[n] c) => (on, d, o) {
            on = Identity(go) e = Gather(x, i) m = Add(c, e) d = Sin(m) o = Mul(d, c) }>""",
        zero=0,
        yes=True,
    ),
]


def gradient_of_sum(model, name="x"):
    graph = import_model(model)
    y = graph.outputs["y"]
    dx = gr.gradients(y, graph.tensor(name))
    return gr.Graph({"y": y, "dx": dx}, inputs=graph.inputs.values())


@pytest.mark.parametrize("model", CASES)
def test_values_and_gradients_at_dynamic_sizes(model):
    graph = import_model(model)
    assert not any(isinstance(node.op, Opaque) for node in graph.nodes)
    x, y = graph.inputs["x"], graph.outputs["y"]
    weights = gr.sin(gr.arange(y.size).astype("float32")).reshape(y.shape)
    both = gr.Graph({"y": y, "weights": weights, "dx": gr.gradients(y, x, weights)})
    for sizes in SIZES:
        data = normal(*[substitute(dim, sizes) for dim in x.shape]).astype("float32")
        results = run_exported(both, {"x": data})
        assert_close(results["y"], run_in_onnxruntime(model, {"x": data})["y"], 2e-5)
        step = (rng.normal(size=data.shape) * 1e-3).astype("float32")
        above, below = (run_in_onnxruntime(model, {"x": data + s})["y"] for s in (step, -step))
        change, terms = ((above - below) * results["weights"]).sum() / 2, results["dx"] * step
        assert abs(change - terms.sum()) <= 1e-2 * np.linalg.norm(terms)


def test_unknown_sizes_may_broadcast_or_not():
    graph = gradient_of_sum(make_model("g (float[N] a, float[M] b) => (y) { y = Add(a, b) }"), "a")
    for run in (gr.compile(graph).run, lambda feeds: run_exported(graph, feeds)):
        for n, m, expected in (1, 4, [4]), (4, 4, [1, 1, 1, 1]), (4, 1, [1, 1, 1, 1]):
            feeds = {"a": np.ones(n, "float32"), "b": np.ones(m, "float32")}
            assert run(feeds)["dx"].tolist() == expected


ONE_TO_FIVE = {"x": np.arange(1, 6, dtype="float32").reshape(1, 1, 5)}


def test_dilated_convolution_with_auto_pad():
    body = 'y = Conv<auto_pad="SAME_UPPER", dilations=[2]>(x, k)'
    model = make_model(f"g (float[1, 1, 5] x) => (y) {{ {body} }}", k=np.ones((1, 1, 3)))
    assert run_exported(import_model(model), ONE_TO_FIVE)["y"].ravel().tolist() == [4, 6, 9, 6, 8]


@pytest.mark.parametrize("length", [5, "n"])
def test_average_pool_does_not_count_the_cells_that_ceil_mode_adds(length):
    body = "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)"
    graph = gradient_of_sum(make_model(f"g (float[1, 1, {length}] x) => (y) {{ {body} }}"))
    results = run_exported(graph, ONE_TO_FIVE)
    assert results["y"].ravel().tolist() == [1.5, 3.5, 5]
    assert results["dx"].ravel().tolist() == [0.5, 0.5, 0.5, 0.5, 1]


def test_an_attention_row_that_is_masked_throughout_has_a_finite_gradient():
    text = "g (float[1, 1, 2, 3] x) => (y) { y = Attention(x, x, x, mask) }"
    graph = gradient_of_sum(make_model(text, 23, mask=[[True, False], [False, False]]))
    assert run_exported(graph, {"x": normal(1, 1, 2, 3).astype("float32")})["dx"].tolist() == [
        [[[1, 1, 1], [0, 0, 0]]]
    ]


def test_a_squeeze_that_depends_on_a_size_takes_the_usual_branch():
    model = make_model(
        """g (float[n, 3] x) => (y) { n = Shape<end=1>(x) c = Equal(n, one)
        y = If(c) <then_branch = a () => (p) { p = Squeeze(x, zero) },
                   else_branch = b () => (q) { q = Identity(x) }> }""",
        one=[1],
        zero=[0],
    )
    session = gr.compile(import_model(model))
    assert session.run({"x": np.ones((2, 3))})["y"].shape == (2, 3)
    with pytest.raises(gr.FeedError, match="another rank"):
        session.run({"x": np.ones((1, 3))})


def test_small_arguments_of_log1p_and_expm1_are_not_swallowed():
    text = "g (float[4] x) => (a, b) { a = Log1p(x) b = Expm1(x) }"
    x = np.array([1e-9, -3e-6, 0.5, 30], "float32")
    results = evaluate(import_model(make_model(text, 29)), {"x": x})
    ratios = {"a": results["a"] / np.log1p(x), "b": results["b"] / np.expm1(x)}
    assert_all_close(ratios, dict.fromkeys("ab", np.ones(4)))


@pytest.mark.parametrize("seed", range(8))
def test_tidying_a_size_keeps_its_value(seed):
    rng, n = np.random.default_rng(seed), as_dim("size")
    a, b, c, d = map(int, rng.integers(2, 7, 4))
    rest = max_dim(b - (n + a) % b, 0) % b
    dim = max_dim(n + rest - c * (seed % 2), 0) // d + max_dim(rest - 1, 0)
    for size in range(1, 80):
        assert substitute(tidy(dim), {"size": size}) == substitute(dim, {"size": size})


def test_tidying_undoes_padding_and_cropping():
    n = as_dim("height")
    padded = n + max_dim(3 - n % 3, 0) % 3
    assert tidy(padded - max_dim(padded - n, 0)) == n
