"""The commands on quantised files."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.support.onnx_models import make_model, run_in_onnxruntime

rng = np.random.default_rng(0)
X, TARGET = rng.normal(size=(16, 32)).astype("f"), rng.normal(size=(16, 8)).astype("f")
INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
BYTES, STEP = rng.integers(0, 256, (32, 8), "uint8"), {"step": 0.003, "zero": np.uint8(128)}
PRODUCTS = {
    "4 bits": (
        "p = com.microsoft.MatMulNBits<K=32, N=8, block_size=16>(x, w, step)",
        {"w": BYTES[:16].reshape(8, 2, 8), "step": np.full(16, 0.05)},
    ),
    "NormalFloat4": (
        "p = com.microsoft.MatMulBnb4<K=32, N=8, block_size=16, quant_type=1>(x, w, step)",
        {"w": BYTES[:16].ravel(), "step": np.full(16, 0.3)},
    ),
    "int4": (
        "f = DequantizeLinear<axis=0, block_size=16>(w, step)  p = MatMul(x, f)",
        {"w": (BYTES.astype(int) % 16 - 8).astype(INT4), "step": np.full((2, 8), 0.05)},
    ),
    "dynamic": (
        """q, s, z = DynamicQuantizeLinear(x)  both = Mul(s, step)
        sums = MatMulInteger(q, w, z, zero)  wide = Cast<to=1>(sums)  p = Mul(wide, both)""",
        {"w": BYTES, **STEP},
    ),
    "dynamic and fused": (
        "p = com.microsoft.DynamicQuantizeMatMul(x, w, step, zero)",
        {"w": BYTES, **STEP},
    ),
    "static": (
        """q = QuantizeLinear(x, s, zero)  r = DequantizeLinear(q, s, zero)
        f = DequantizeLinear(w, step, zero)  p = MatMul(r, f)""",
        {"w": BYTES, "s": 0.03, **STEP},
    ),
}


@pytest.mark.parametrize("options", ["", "--lora 4"])
@pytest.mark.parametrize(("product", "arrays"), PRODUCTS.values(), ids=PRODUCTS)
def test_train_lowers_the_loss_and_leaves_the_codes_as_they_are(gradir, product, arrays, options):
    text = f"g (float[n, 32] x) => (float[n, 8] y) {{ {product}  y = Add(p, bias) }}"
    model = make_model(text, domains=', "com.microsoft": 1', bias=np.full(8, 2.0), **arrays)
    onnx.save(model, "m.onnx")
    np.savez("data.npz", x=X, target=TARGET)
    options += " --loss mse --optimizer adam --lr 0.05 --epochs 30"
    with warnings.catch_warnings(action="ignore"):
        gradir(f"train m.onnx -o t.onnx --data data.npz {options}")
    before, after = (run_in_onnxruntime(path, {"x": X})["y"] for path in ("m.onnx", "t.onnx"))
    assert np.mean((after - TARGET) ** 2) < 0.7 * np.mean((before - TARGET) ** 2)
    written = {tensor.name: tensor for tensor in onnx.load("t.onnx").graph.initializer}
    for tensor in model.graph.initializer[1:]:
        assert (written[tensor.name].raw_data, written[tensor.name].dims) == (
            tensor.raw_data,
            tensor.dims,
        )


def save_static_classifier():
    """As onnxruntime's static quantiser leaves it. The scores are clipped at ±0.5."""
    text = """g (float[n, 32] x) => (float[n, 8] y) {
        f = DequantizeLinear(w, step, zero)  p = Gemm(x, f, bias)
        q = QuantizeLinear(p, s, zero)  r = DequantizeLinear(q, s, zero)  e = Softmax(r)
        a = QuantizeLinear(e, s, low)  b = DequantizeLinear(a, s, low)  c = Flatten(b)
        d = QuantizeLinear(c, s, low)  y = DequantizeLinear(d, s, low) }"""
    arrays = {"w": BYTES, "bias": np.linspace(-1, 1, 8), "s": 1 / 256, "low": np.uint8(0)}
    onnx.save(make_model(text, **arrays, **STEP), "m.onnx")
    np.savez("d.npz", x=X, labels=(labels := X[:, :3].argmax(1)))
    return labels


CLASSIFY = "train m.onnx -o t.onnx --data d.npz --loss cross-entropy --kernels portable"
CLASSIFY += " --optimizer adam --history h.jsonl"


def last_loss():
    return json.loads(Path("h.jsonl").read_text().splitlines()[-1])["loss"]


@pytest.mark.filterwarnings("ignore:.*straight-through")
def test_a_quantized_softmax_is_not_applied_twice(gradir):
    labels = save_static_classifier()
    gradir(f"{CLASSIFY} --lr 1e-9")
    scores = X @ ((BYTES - 128.0) * 0.003) + np.linspace(-1, 1, 8)
    scores = np.clip(np.rint(scores * 256), -128, 127) / 256
    expected = np.log(np.exp(scores).sum(1)) - scores[np.arange(16), labels]
    assert last_loss() == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*straight-through", "ignore:.*no longer fit")
@pytest.mark.parametrize("classes", [3, 8])
def test_a_new_head_is_not_clipped_to_the_old_ones_range(gradir, classes):
    labels = save_static_classifier()
    gradir(f"{CLASSIFY} --head {classes} --lr 0.2 --epochs 10")
    y = run_in_onnxruntime("t.onnx", {"x": X})["y"]
    assert last_loss() < 0.05 and y[np.arange(16), labels].min() > 0.9
