"""Quantised weights and activations."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import gradir as gr
from gradir.onnx.importer import import_model
from gradir.ops.products import MatMul
from gradir.ops.quantization import Dequantize, before_quantization, stored_codes
from tests.support.checks import assert_all_close, assert_close
from tests.support.onnx_models import make_model, run_in_onnxruntime
from tests.support.single_nodes import BATCH as B
from tests.support.single_nodes import LENGTH as S
from tests.support.single_nodes import (
    Stored,
    assert_matches_in_float16,
    assert_matches_onnxruntime,
    each_case,
    graph_of,
    integers,
    n_bits,
    node,
    normal,
    run,
    translated,
    uniform,
)

INT4, UINT4 = (helper.tensor_dtype_to_np_dtype(t) for t in (TensorProto.INT4, TensorProto.UINT4))
RANGES = {"uint8": (0, 256), "int8": (-64, 64), "int16": (-999, 999), INT4: (-8, 8), UINT4: (0, 16)}
ESTIMATE = "straight-through estimate"


def codes(dtype, *shape):
    return Stored(integers(*RANGES[dtype], *shape, dtype=dtype))


def scales(*shape):
    return Stored(uniform(0.01, 0.03, *shape))


def gathered(dtype, shape, blocks, zeros=None, **options):
    zero_points = None if zeros is None else codes(dtype, *zeros)
    operands = codes(dtype, *shape), integers(0, 3, B, S, dtype="int64"), scales(*blocks)
    return node(
        "com.microsoft.GatherBlockQuantized", *operands, zero_points, block_size=16, **options
    )


def bitsandbytes(kind, depth):
    size = 6 * depth
    operands = normal(B, depth), codes("uint8", (size + 1) // 2), scales(-(-size // 16))
    return node("com.microsoft.MatMulBnb4", *operands, K=depth, N=6, block_size=16, quant_type=kind)


WEIGHTS = {
    "4 bits": n_bits(64),
    "4 bits with a ragged block": n_bits(40, "packed", bias=True),
    "4 bits with float zero points": n_bits(48, "float"),
    "4 bits in named groups": n_bits(48, "float", groups=True),
    "8 bits": n_bits(40, bits=8),
    "8 bits with zero points": n_bits(48, "packed", bits=8, accuracy_level=1),
    "2 bits": n_bits(48, bits=2),
    "2 bits with zero points": n_bits(80, "packed", bits=2),
    "FP4": bitsandbytes(0, 32),
    "NormalFloat4": bitsandbytes(1, 21),
    "rows of int4": gathered(INT4, (3, 40), (3, 3), (3, 3)),
    "rows of uint4": gathered(UINT4, (3, 32), (3, 2)),
    "rows of an odd length": gathered(INT4, (3, 17), (3, 2)),
    "columns": gathered(UINT4, (32, 3), (2, 3), (2, 3), gather_axis=1, quantize_axis=0),
    "rows across blocks": gathered(INT4, (32, 4), (2, 4), quantize_axis=0),
    "rows of bytes": gathered("uint8", (3, 24), (3, 3)),
    "rows of bytes with zero points": gathered("uint8", (3, 24), (3, 3), (3, 2)),
    "rows of 8 bits": gathered("uint8", (3, 32), (3, 2), bits=8),
    "rows of 2 bits": gathered("uint8", (3, 8), (3, 2), (3, 1), bits=2),
    "one scale": node("DequantizeLinear", codes("uint8", 3, 4), scales(), codes("uint8")),
    "a scale for each row": node("DequantizeLinear", codes("int8", 3, 4), scales(3), axis=0),
    "blocks of int4": node(
        "DequantizeLinear", codes(INT4, 7, 3), scales(2, 3), codes(INT4, 2, 3), axis=0, block_size=4
    ),
    "onnxruntime's own": node(
        "com.microsoft.DequantizeLinear", codes("int16", 3, 4), scales(4), codes("int16", 4)
    ),
}


@each_case(WEIGHTS)
def test_quantized_weights_match_onnxruntime_and_are_fixed_state(case):
    assert_matches_onnxruntime(*case)
    graph = translated(case[0])
    assert not graph.parameters
    stored = {tensor.name: tensor for tensor in case[0].graph.initializer}
    assert graph.state.keys() == stored.keys() - {"x4"}  # the groups of rows are a constant
    assert all(array.nbytes == len(stored[name].raw_data) for name, array in graph.state.items())


@each_case({k: WEIGHTS[k] for k in ["4 bits with a ragged block", "2 bits", "blocks of int4"]})
def test_a_saved_graph_has_standard_ops_and_comes_back_quantized(case, tmp_path):
    model, feeds = case
    gr.save(translated(model), path := tmp_path / "saved.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert [entry.domain for entry in onnx.load(path).opset_import] == [""]
    expected, again = run_in_onnxruntime(model, feeds), gr.load(path)
    assert_all_close(run_in_onnxruntime(path, feeds), expected)
    assert_all_close(run(again, feeds), expected)
    (weight,) = [n.outputs[0] for n in again.nodes if isinstance(n.op, Dequantize)]
    assert stored_codes(weight).dtype == "uint8"


STEP, ZERO = Stored(np.float32(0.05)), Stored(np.uint8(120))
Q, OUT = [STEP, ZERO], [Stored(np.float32(0.11)), Stored(np.uint8(130))]
BIAS = Stored(integers(-300, 300, 3))
IMAGES, ROWS = normal(B, 4, 6, 7), normal(B, 3, 12)


def around(op, x, *operands, result="codes", **attributes):
    """The node on the codes of `x`, which stand at "q", with its result as floats."""
    names = ["q" if v is x else "" if v is None else f"x{n}" for n, v in enumerate(operands)]
    domain, _, op_type = op.rpartition(".")
    ending = {
        "codes": helper.make_node("DequantizeLinear", ["r", "out_step", "out_zero"], ["y"]),
        "numbers": helper.make_node("Cast", ["r"], ["y"], to=TensorProto.FLOAT),
    }
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["q"]),
        helper.make_node(op_type, names, ["r"], domain=domain, **attributes),
        ending[result],
    ]
    given = {"x": x, "step": STEP, "zero": ZERO, "out_step": OUT[0], "out_zero": OUT[1]}
    others = {k: v for k, v in zip(names, operands, strict=True) if k != "q"}
    return graph_of(nodes, given | others, ["y"])


def unary(op, x=ROWS, **attributes):
    return around(f"com.microsoft.QLinear{op}", x, x, *Q, *OUT, **attributes)


def weight(*shape, channels=()):
    return (
        codes("int8", *shape),
        Stored(uniform(0.002, 0.006, *channels)),
        Stored(np.zeros(channels, "int8")),
    )


def ids():
    return integers(0, 3, B, S)


MATRIX = normal(4, 12)
ACTIVATIONS = {
    "QLinearMatMul": around("QLinearMatMul", ROWS, ROWS, *Q, *weight(12, 7, channels=(7,)), *OUT),
    "QLinearConv": around(
        *("QLinearConv", IMAGES, IMAGES, *Q, *weight(3, 4, 3, 3, channels=(3,)), *OUT, BIAS),
        pads=[1, 0, 2, 1],
        strides=[2, 1],
    ),
    "QGemm": around(
        *("com.microsoft.QGemm", MATRIX, MATRIX, *Q, *weight(3, 12, channels=(3,)), BIAS, *OUT),
        transB=1,
        alpha=6.0,  # so that the result moves by several steps
    ),
    "QGemm to floats": around(
        "com.microsoft.QGemm", MATRIX, MATRIX, *Q, *weight(4, 3), transA=1, result="numbers"
    ),
    "MatMulInteger": around(
        "MatMulInteger",
        ROWS,
        ROWS,
        codes("uint8", 12, 7),
        ZERO,
        codes("uint8", 7),
        result="numbers",
    ),
    "ConvInteger": around(
        *("ConvInteger", IMAGES, IMAGES, codes("uint8", 6, 2, 3, 3), ZERO, codes("uint8")),
        group=2,
        dilations=[1, 2],
        auto_pad="NOTSET",
        pads=[1, 1, 1, 1],
        result="numbers",
    ),
    "MatMulIntegerToFloat": around(
        *("com.microsoft.MatMulIntegerToFloat", ROWS, ROWS, codes("uint8", 12, 7), STEP, scales(7)),
        *(ZERO, codes("uint8", 7), Stored(normal(7))),
        result="numbers",
    ),
    "DynamicQuantizeMatMul": node(
        "com.microsoft.DynamicQuantizeMatMul", ROWS, *weight(12, 7, channels=(7,)), normal(7)
    ),
    "QAttention": around(
        *("com.microsoft.QAttention", ROWS, ROWS, weight(12, 36)[0], Stored(normal(36)), STEP),
        *(Stored(uniform(0.002, 0.006, 36)), Stored(np.array([2, 3], "int32")), ZERO),
        num_heads=3,
        unidirectional=1,
        result="numbers",
    ),
    "QLinearAdd": around(
        "com.microsoft.QLinearAdd", ROWS, ROWS, *Q, codes("uint8", 12), scales(), ZERO, *OUT
    ),
    "QLinearMul": around("com.microsoft.QLinearMul", ROWS, ROWS, *Q, ROWS, *Q, *OUT),
    "QLinearSigmoid": unary("Sigmoid"),
    "QLinearLeakyRelu": unary("LeakyRelu", alpha=0.3),
    "QLinearSoftmax": around(
        *(
            "com.microsoft.QLinearSoftmax",
            ROWS,
            ROWS,
            *Q,
            Stored(np.float32(1 / 256)),
            Stored(np.uint8(0)),
        ),
        axis=1,
        opset=13,
    ),
    "QLinearGlobalAveragePool": unary("GlobalAveragePool", IMAGES, channels_last=1),
    "QLinearAveragePool": unary(
        "AveragePool",
        IMAGES,
        kernel_shape=[3, 2],
        strides=[2, 2],
        pads=[1, 0, 1, 0],
        count_include_pad=1,
    ),
    "QLinearConcat": around(
        "com.microsoft.QLinearConcat", ROWS, *OUT, ROWS, *Q, ROWS, scales(), ZERO, axis=1
    ),
    "MaxPool": around("MaxPool", IMAGES, IMAGES, kernel_shape=[2, 2]),
    "Transpose": around("Transpose", ROWS, ROWS),
    "Pad": around("Pad", ROWS, ROWS, Stored(np.array([0, 1, 0, 0, 0, 2])), ZERO),
    "Clip": around("Clip", ROWS, ROWS, ZERO),
    "Gather": around("Gather", ROWS, ROWS, Stored(np.array([2, 0, 2])), axis=1),
    "Resize": around("Resize", IMAGES, IMAGES, None, Stored(np.array([1, 1, 2, 2], "f"))),
}


@each_case(ACTIVATIONS)
def test_quantized_activations_match_onnxruntime_and_pass_a_gradient(case):
    """The slope is that of onnxruntime's results over a change of several steps."""
    model, feeds = case
    graph, ((name, expected),) = translated(model), run_in_onnxruntime(model, feeds).items()
    (source, x), y = next(iter(graph.inputs.items())), graph.outputs[name]
    cotangent = gr.input("cotangent", y.shape)
    with pytest.warns(UserWarning, match=ESTIMATE):
        both = gr.Graph({"y": y, "dx": gr.gradients(y, x, cotangent)})
    step = np.sign(np.random.default_rng(0).normal(0.7, size=feeds[source].shape)).astype("f") / 5
    ahead, behind = (
        run_in_onnxruntime(model, feeds | {source: feeds[source] + s})[name] for s in (step, -step)
    )
    change = (ahead - behind) / 2
    found = run(both, feeds | {"cotangent": change})
    is_off = np.abs(found["y"] - expected) > 2e-5 * np.abs(expected).max()
    assert is_off.mean() <= 0.03 and np.abs(found["y"] - expected)[is_off].max(initial=0) < 0.111
    assert (found["dx"] * step).sum() == pytest.approx((change**2).sum(), rel=0.25)


def test_quantized_embeddings_match_onnxruntime():
    tables = [codes("uint8", *shape) for shape in [(3, 8), (S, 8), (3, 8), (8,), (8,)]]
    model, feeds = node(
        *("com.microsoft.QEmbedLayerNormalization", ids(), ids(), *tables, ids() % 2),
        *[scales() for _ in tables],
        *[codes("uint8") for _ in tables],
        outputs=(0, 1),
        epsilon=0.1,
    )
    assert_matches_onnxruntime(model, feeds)


QUANTIZERS = {
    "uint8": (scales(), Stored(np.uint8(100)), {}),
    "uint8 by default": (scales(), None, {}),
    "int8 by channel": (scales(3), codes("int8", 3), {"axis": 1}),
    "int8 by its attribute": (scales(), None, {"output_dtype": TensorProto.INT8}),
    "int4": (Stored(np.float32(0.2)), Stored(np.array(-2, INT4)), {}),
    "uint4 by its attribute": (Stored(np.float32(0.1)), None, {"output_dtype": TensorProto.UINT4}),
    "blocks": (scales(B, 3, 3), codes("uint8", B, 3, 3), {"axis": 2, "block_size": 5}),
}


@pytest.mark.parametrize(("scale", "zero", "options"), QUANTIZERS.values(), ids=QUANTIZERS)
def test_the_straight_through_gradient_is_one_until_the_codes_saturate(scale, zero, options):
    operands = ["scale", "zero" if zero else ""]
    layout = {k: v for k, v in options.items() if k != "output_dtype"}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", *operands], ["q"], **options),
        helper.make_node("DequantizeLinear", ["q", *operands], ["y"], **layout),
    ]
    model, feeds = graph_of(nodes, {"x": ROWS * 2, "scale": scale, "zero": zero}, ["y"])
    graph, expected = translated(model), run_in_onnxruntime(model, feeds)["y"]
    with pytest.warns(UserWarning, match=ESTIMATE):
        dx = gr.gradients(graph.outputs["y"], graph.inputs["x"])
    found = run(gr.Graph({**graph.outputs, "dx": dx}), feeds)
    assert_close(found["y"], expected, 1e-6)
    distance = np.abs(expected - feeds["x"])
    inside, outside = distance < scale.array.min() / 2, distance > scale.array.max() / 2
    assert inside.any() and outside.any()
    assert_close(found["dx"][inside], np.ones(inside.sum()), 1e-6)
    assert not found["dx"][outside].any()


def dynamic_layer():
    """As onnxruntime's quantize_dynamic writes it, with a scale for each column."""
    text = """layer (float[batch, 12] x) => (float[batch, 7] y) {
        h = Tanh(x)
        q, step, zero = DynamicQuantizeLinear(h)
        both = Mul(step, w_scale)
        sums = MatMulInteger(q, w, zero, w_zero)
        wide = Cast<to=1>(sums)
        product = Mul(wide, both)
        y = Add(product, bias) }"""
    arrays = {"w": codes("uint8", 12, 7), "w_scale": scales(7), "w_zero": codes("uint8", 7)}
    arrays = {name: stored.array for name, stored in arrays.items()}
    matrix = (arrays["w"].astype("f") - arrays["w_zero"]) * arrays["w_scale"]
    return make_model(text, bias=normal(7), **arrays), matrix


def test_a_dynamically_quantized_layer_is_a_product_with_the_float_gradient(tmp_path):
    (model, matrix), feeds = dynamic_layer(), {"x": MATRIX}
    with warnings.catch_warnings(action="error"):  # only a gradient is an estimate
        gr.save(graph := translated(model), tmp_path / "saved.onnx")
    assert list(graph.parameters) == ["bias"]
    product = graph.tensor("product")
    assert isinstance(product.op, MatMul) and stored_codes(product.inputs[1]).name == "w"
    assert before_quantization(product.inputs[0]) is graph.tensor("h")
    for loaded in (graph, gr.load(tmp_path / "saved.onnx")):
        with pytest.warns(UserWarning, match=ESTIMATE):
            dx = gr.gradients(loaded.outputs["y"], loaded.inputs["x"])
        found = run(gr.Graph({**loaded.outputs, "dx": dx}), feeds)
        assert_close(found["y"], run_in_onnxruntime(model, feeds)["y"])
        assert_close(found["dx"], matrix.sum(1) * (1 - np.tanh(MATRIX) ** 2))


def test_dynamic_quantization_of_zeros_is_finite():
    model, feeds = dynamic_layer()[0], {"x": np.zeros((1, 12), "f")}
    assert_all_close(run(translated(model), feeds), run_in_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("op", "options"), [("BitwiseNot", {}), ("Abs", {}), ("Cast", {"to": TensorProto.INT64})]
)
def test_any_other_op_on_codes_is_said_to_cut_the_gradient(op, options):
    with pytest.warns(UserWarning, match=f"{op} reads quantised activations"):
        import_model(around(op, ROWS, ROWS, result="numbers", **options)[0])


def test_an_optimized_gradient_is_saved_and_loaded_with_packed_weights(tmp_path):
    model, feeds = WEIGHTS["4 bits with a ragged block"]
    graph = translated(model)
    both = gr.Graph({"dx": gr.gradients(gr.sin(graph.outputs["y0"]), graph.inputs["x0"])})
    gr.save(gr.optimize(both, device="cpu"), path := tmp_path / "saved.onnx")
    again = gr.load(path)
    assert sum(isinstance(n.op, Dequantize) for n in again.nodes) == 2
    assert_all_close(run_in_onnxruntime(path, feeds), run(both, feeds))
    assert_all_close(run(again, feeds), run(both, feeds))


def test_float16_weights_of_4_bits():
    assert_matches_in_float16(*WEIGHTS["4 bits with a ragged block"])
