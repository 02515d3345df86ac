"""Files straight from onnxruntime's quantisers and optimiser, and from skl2onnx."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from skl2onnx import to_onnx
from sklearn import linear_model, neural_network, preprocessing
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import gradir as gr
from gradir.onnx.opaque import Opaque
from gradir.tools.commands import main
from tests.support.checks import assert_all_close, assert_close
from tests.support.onnx_models import make_model, run_in_onnxruntime

rng = np.random.default_rng(0)
IMAGES = {"x": rng.normal(size=(4, 3, 8, 8)).astype("f")}
NETWORK = """network (float[n, 3, 8, 8] x) => (float[n, 5] y) {
    [stem] a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1)  [relu] b = Relu(a)
    [pool] c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
    [branch] d = Conv<pads=[1, 1, 1, 1]>(c, w2)  [gate] e = Sigmoid(d)  [mul] f = Mul(d, e)
    [add] g = Add(c, f)  [join] h = Concat<axis=1>(g, c)  [mean] i = GlobalAveragePool(h)
    [flat] j = Flatten(i)  [hidden] k = MatMul(j, w3)  [leak] l = LeakyRelu<alpha=0.7>(k)
    [head] y = Gemm<transB=1>(l, w4, b4) }"""
SHAPES = {
    "w1": (16, 3, 3, 3),
    "b1": (16,),
    "w2": (16, 16, 3, 3),
    "w3": (32, 8),
    "w4": (5, 8),
    "b4": (5,),
}
WEIGHTS = {name: rng.normal(0, 0.2, shape) for name, shape in SHAPES.items()}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([IMAGES])

    def get_next(self):
        return next(self.batches, None)


def static(form, **options):
    options["quant_format"] = getattr(quantization.QuantFormat, form)
    return lambda *paths: quantization.quantize_static(*paths, Calibration(), **options)


def dynamic(source, path):
    quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)


def blockwise(**options):
    def convert(source, path):
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))

    return convert


def optimised(source, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


UNSIGNED = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
CONVERSIONS = {  # with how far the gradient may turn from the float model's
    "optimised": (optimised, 1e-5),
    "QDQ": (static("QDQ", per_channel=True, reduce_range=True), 0.3),
    "QOperator": (static("QOperator", **UNSIGNED), 0.3),
    "dynamic": (dynamic, 0.3),
    "4 bits": (blockwise(), 0.3),
    "4 bits as QDQ": (blockwise(quant_format=quantization.QuantFormat.QDQ), 0.3),
}


def with_gradient(path):
    graph = gr.load(path)
    assert not any(isinstance(node.op, Opaque) for node in graph.nodes)
    with warnings.catch_warnings(action="ignore"):
        dx = gr.gradients(graph.outputs["y"], graph.inputs["x"])
    return graph, gr.compile(gr.Graph({**graph.outputs, "dx": dx})).run(IMAGES)


@pytest.mark.parametrize(("convert", "tolerance"), CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_converted_network_has_about_the_plain_ones_gradient(convert, tolerance, tmp_path):
    plain, path = tmp_path / "plain.onnx", tmp_path / "converted.onnx"
    onnx.save(make_model(NETWORK, **WEIGHTS), plain)
    convert(plain, path)
    (graph, found), expected = with_gradient(path), with_gradient(plain)[1]["dx"]
    assert set(graph.parameters) <= set(WEIGHTS)
    assert_close(found["y"], run_in_onnxruntime(path, IMAGES)["y"], min(tolerance, 2e-2))
    assert np.linalg.norm(found["dx"] - expected) < tolerance * np.linalg.norm(expected)
    assert main(["check", str(path)]) == 0


def test_training_aware_of_quantization_has_pytorchs_gradients(tmp_path):
    text = """layer (float[n, 6] x) => (float[n, 4] y) {
        xq = QuantizeLinear(x, step, zero)  xf = DequantizeLinear(xq, step, zero)
        wq = QuantizeLinear<axis=1>(w, steps, zeros)
        wf = DequantizeLinear<axis=1>(wq, steps, zeros)
        h = MatMul(xf, wf)  y = Tanh(h) }"""
    x, w = (
        torch.tensor(rng.normal(size=s), dtype=torch.float32, requires_grad=True)
        for s in [(9, 6), (6, 4)]
    )
    steps, zeros = torch.tensor([0.01, 0.02, 0.005, 0.008]), torch.zeros(4, dtype=torch.int32)
    stored = {"w": w.detach(), "steps": steps, "zeros": zeros.to(torch.int8)}
    onnx.save(
        make_model(
            text, step=0.01, zero=np.uint8(100), **{k: v.numpy() for k, v in stored.items()}
        ),
        tmp_path / "m.onnx",
    )
    rounded = torch.fake_quantize_per_channel_affine(w, steps, zeros, 1, -128, 127)
    (torch.fake_quantize_per_tensor_affine(x, 0.01, 100, 0, 255) @ rounded).tanh().sum().backward()
    graph = gr.load(tmp_path / "m.onnx")
    with pytest.warns(UserWarning, match="straight-through"):
        dx, dw = gr.gradients(graph.outputs["y"], [graph.inputs["x"], *graph.parameters.values()])
    found = gr.compile(gr.Graph({"dx": dx, "dw": dw})).run({"x": x.detach().numpy()})
    assert_all_close(found, {"dx": x.grad.numpy(), "dw": w.grad.numpy()})


ROWS = rng.normal(2, 3, (60, 4)).astype("f")
CLASSES = ROWS[:, :3].argmax(1)
NAMES = np.array(["cat", "dog", "eel"])[CLASSES]
ESTIMATORS = {
    "logistic": ([preprocessing.StandardScaler(), linear_model.LogisticRegression()], CLASSES),
    "logistic, two classes": ([SimpleImputer(), linear_model.LogisticRegression()], CLASSES // 2),
    "logistic, named classes": ([linear_model.LogisticRegression()], NAMES),
    "linear SVM": ([LinearSVC()], CLASSES),
    "SGD": (
        [preprocessing.Normalizer(), linear_model.SGDClassifier("log_loss", max_iter=5)],
        CLASSES,
    ),
    "ridge": ([preprocessing.MinMaxScaler(), linear_model.Ridge()], ROWS[:, :2] ** 2),
    "MLP": ([preprocessing.RobustScaler(), neural_network.MLPClassifier(8, max_iter=5)], CLASSES),
    "MLP, named classes": ([neural_network.MLPClassifier(8, max_iter=5)], NAMES),
    "MLP regressor": ([neural_network.MLPRegressor(hidden_layer_sizes=8, max_iter=5)], ROWS[:, 0]),
}


def answers(path):
    *labels, scores = run_in_onnxruntime(path, {"X": ROWS}).values()
    rows = [list(row.values()) for row in scores] if isinstance(scores, list) else scores
    return labels, np.array(rows, "f")


@pytest.mark.filterwarnings("ignore:Stochastic|Maximum number|tensors hold no strings")
@pytest.mark.parametrize(("steps", "targets"), ESTIMATORS.values(), ids=ESTIMATORS)
def test_a_scikit_learn_pipeline_trains_and_is_written_back(steps, targets, tmp_path):
    path, tuned = tmp_path / "model.onnx", tmp_path / "tuned.onnx"
    estimator = make_pipeline(*steps) if len(steps) > 1 else steps[0]
    onnx.save(to_onnx(estimator.fit(ROWS, targets), ROWS[:1]), path)
    graph, (labels, scores) = gr.load(path), answers(path)
    *found_labels, found = gr.compile(graph).run({"X": ROWS}).values()
    assert_close(found, scores, 1e-5)
    for numbers, expected in zip(found_labels, labels, strict=True):
        assert_close(numbers, np.searchsorted(np.unique(targets), expected))

    y = list(graph.outputs.values())[-1]
    session = gr.compile(
        gr.training_step(gr.Graph({"loss": gr.mean(y[:, 0])}), gr.optim.Adam(0.01))
    )
    session.run({"X": ROWS})
    gr.finetune.write_back(path, graph := graph.with_state(session.state), tuned)
    assert [n.op_type for n in onnx.load(tuned).graph.node] == [
        n.op_type for n in onnx.load(path).graph.node
    ]
    assert_close(answers(tuned)[1], list(gr.compile(graph).run({"X": ROWS}).values())[-1], 1e-5)
    assert answers(tuned)[1][:, 0].mean() < scores[:, 0].mean()
