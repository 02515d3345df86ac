"""Freeing a batch size that an export fixed, against onnxruntime on the original's batches."""

import numpy as np
import pytest

import gradir as gr
from tests.support.finetuning import assert_same, normal, op_types, run, saved, tuned, written_back
from tests.support.onnx_models import run_in_onnxruntime

pytestmark = pytest.mark.filterwarnings("error:.*no longer fit")


def cases(n):
    """For inputs of (n, 4, 6): nodes, the output's sizes after the batch, and the initializers."""
    rows = np.arange(n).reshape(n, 1)
    return {
        "flattened": (
            "f = Reshape(x, s) y = MatMul(f, w)",
            "3",
            {"s": [n, -1], "w": normal(24, 3)},
        ),
        "rows merged": (
            "f = Reshape(x, s) g = Gemm(f, w) y = Reshape(g, t)",
            "4,3",
            {"s": [n * 4, 6], "w": normal(6, 3), "t": [n, 4, 3]},
        ),
        "length first, heads merged": (
            """l = Transpose<perm=[1,0,2]>(x) r = Reshape(l, rows) g = Gemm(r, w)
            split = Reshape(g, heads) h = Transpose<perm=[1,0,2]>(split)
            k = Transpose<perm=[1,2,0]>(split) p = MatMul(h, k) biased = Add(p, bias)
            a = Softmax(biased) o = MatMul(a, h) b = Transpose<perm=[1,0,2]>(o)
            flat = Reshape(b, rows) back = Reshape(flat, whole)
            y = Transpose<perm=[1,0,2]>(back)""",
            "4,6",
            {"rows": [4 * n, 6], "heads": [4, n * 2, 3], "whole": [4, n, 6], "w": normal(6, 6)}
            | {"bias": np.tile(normal(2, 4, 4), (n, 1, 1))},
        ),
        "class token": (
            "e = Expand(token, s) y = Concat<axis=1>(e, x)",
            "5,6",
            {"token": normal(1, 1, 6), "s": [n, 1, 6]},
        ),
        "expanded": (
            "e = Expand(x, s) y = Mul(e, c)",
            "4,6",
            {"s": [n, 4, 6], "c": np.full((n, 4, 6), 2.0)},
        ),
        "resized": ("y = Resize(x, , , s)", "4,12", {"s": [n, 4, 12]}),
        "recurrent": (
            """l = Transpose<perm=[1,0,2]>(x) all, last = GRU<hidden_size=2>(l, w, r, , , h)
            y = Reshape(last, s)""",
            "2",
            {"w": normal(1, 6, 6), "r": normal(1, 6, 2), "h": np.zeros((1, n, 2)), "s": [n, 2]},
        ),
        "indexed by example": (
            "y = GatherND(x, i)",
            "2,6",
            {"i": np.stack(np.broadcast_arrays(rows, [3, 1]), -1)},
        ),
        "indexed by example, flat": (
            "f = Flatten<axis=2>(x) y = Gather(f, i)",
            "2,6",
            {"i": rows * 4 + [3, 1]},
        ),
        "shape arithmetic": (
            "s = Shape<end=1>(x) t = Concat<axis=0>(s, rest) y = Reshape(x, t)",
            "24",
            {"rest": [-1]},
        ),
    }


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("case", cases(1))
def test_any_batch_gives_each_example_its_own_values(case, size, tmp_path):
    nodes, sizes, weights = cases(size)[case]
    text = f"g (float[{size},4,6] x) => (float[{size},{sizes}] y) {{ {nodes} }}"
    path, x = saved(tmp_path, text, **weights), normal(6, 4, 6)
    model = gr.load(path, dynamic_batch=True)
    parts = [run_in_onnxruntime(str(path), {"x": part})["y"] for part in np.split(x, 6 // size)]
    assert str(model.outputs["y"].shape[0]) == "batch"
    assert_same(run(model, {"x": x[:5]}), {"y": np.concatenate(parts)[:5]})
    written = written_back(path, model, {"x": x[:3]})
    assert written.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_a_named_batch_that_a_shape_still_states(tmp_path):
    text = "g (float[n,length,6] x) => (float[n,?,3] y) { f = Reshape(x, s) y = MatMul(f, w) }"
    path = saved(tmp_path, text, s=[1, -1, 6], w=normal(6, 3))
    model, x = gr.load(path, dynamic_batch=True), normal(3, 5, 6)
    assert_same(run(model, {"x": x}), {"y": x @ model.state["w"]})
    written_back(path, model, {"x": x})


def test_a_squeeze_of_all_axes_keeps_the_batch(tmp_path):
    text = "g (float[1,6,1] x) => (float[3] y) { f = Squeeze(x) y = MatMul(f, w) }"
    path, x = saved(tmp_path, text, w=normal(6, 3)), normal(4, 6, 1)
    model = gr.load(path, dynamic_batch=True)
    assert_same(run(model, {"x": x}), {"y": x[..., 0] @ model.state["w"]})
    written_back(path, model, {"x": x[:1]})


def test_each_example_gets_its_own_noise(tmp_path):
    text = "g (float[1,6] x) => (float[1,6] y) { n = RandomNormal<shape=[1,6]>() y = Add(x, n) }"
    path, feeds = saved(tmp_path, text), {"x": np.zeros((3, 6), "float32")}
    model = gr.load(path, dynamic_batch=True)
    assert np.unique(run(model, feeds)["y"]).size == 18
    gr.finetune.write_back(path, model, tmp_path / "tuned.onnx")
    assert np.unique(run_in_onnxruntime(str(tmp_path / "tuned.onnx"), feeds)["y"]).size == 18


def test_a_head_and_adapters_on_a_freed_batch_keep_the_nodes(tmp_path):
    text = """g (float[1,2,4,4] x) => (float[1,5] y) {
        h = Conv(x, w) p = GlobalAveragePool(h) f = Reshape(p, s) y = Gemm(f, v, b) }"""
    path = saved(tmp_path, text, 11, w=normal(3, 2, 3, 3), s=[1, 3], v=normal(3, 5), b=normal(5))
    model = gr.finetune.add_lora(gr.finetune.replace_head(gr.load(path, dynamic_batch=True), 2))
    written = written_back(path, tuned(model), {"x": normal(7, 2, 4, 4)})
    assert op_types(written) == op_types(path)


@pytest.mark.parametrize(
    ("size", "nodes", "cause"),
    [
        (1, "y = Squeeze(x, first)", r"'y' \(Squeeze\) takes the batch axis away"),
        (1, "h = Gather(x, zero) y = Relu(h)", r"'h' \(Gather\) takes the batch axis away"),
        (2, "t = Transpose(x) y = MatMul(x, t)", r"'y' \(MatMul\) mixes the examples"),
        (1, "h = Softmax<axis=0>(x) y = Relu(h)", r"'h' \(Softmax\) gives an example other"),
        (2, "h = Add(x, c) y = Tanh(h)", r"'h' \(Add\) gives an example other"),
        (2, "y = Reshape(x, s)", r"reshapes \(2, 6\) to \(3, 4\), across the examples"),
    ],
)
def test_a_batch_that_is_baked_in_is_refused_with_the_cause(size, nodes, cause, tmp_path):
    text = f"g (float[{size},6] x) => (y) {{ {nodes} }}"
    path = saved(tmp_path, text, zero=0, first=[0], c=normal(2, 6), s=[3, 4])
    with pytest.raises(gr.FileError, match=f"cannot free the batch size.*{cause}"):
        gr.load(path, dynamic_batch=True)
