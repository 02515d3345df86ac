"""Adapters: what they compute, what they freeze, and that merging them changes no value."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import gradir as gr
from gradir import nn, optim
from gradir.finetune import add_lora, merge_lora, replace_head, save_adapter
from gradir.ir.caches import without_caches
from tests.support.finetuning import assert_same, normal, op_types, run, saved, tuned, written_back

A, B = "w.lora_A.weight", "w.lora_B.weight"
# The nodes, the input's shape, the weight's, and the axis that has the weight's outputs.
LAYERS = {
    "matmul": ("h = MatMul(x, w)", (2, 3, 6), (6, 5), 1),
    "weight on the left": ("h = MatMul(w, x)", (2, 6, 3), (5, 6), 0),
    "transposed": ("t = Transpose(w) h = MatMul(x, t)", (2, 3, 6), (5, 6), 0),
    "gemm": ("h = Gemm(x, w, b)", (3, 6), (6, 5), 1),
    "gemm, transposed": ("h = Gemm<transA=1, transB=1>(x, w, b)", (6, 3), (5, 6), 0),
    "gemm, scaled": ("h = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b)", (3, 6), (5, 6), 0),
    "gemm, weight first": ("h = Gemm<transA=1, transB=1>(w, x)", (3, 6), (6, 5), 1),
    "conv": ("h = Conv<strides=[2,1], pads=[1,0,1,2]>(x, w, b)", (2, 3, 6, 7), (5, 3, 3, 2), 0),
    "grouped conv": ("h = Conv<group=2, dilations=[2]>(x, w)", (2, 6, 9), (4, 3, 3), 0),
}


@pytest.mark.parametrize("case", LAYERS)
def test_an_adapter_adds_its_scaled_product_to_the_weight(case, tmp_path):
    nodes, shape, weight, output_axis = LAYERS[case]
    dims, free = ",".join(map(str, shape)), ",".join("?" * len(shape))
    text = f"g (float[{dims}] x) => (float[{free}] y) {{ {nodes} y = Tanh(h) }}"
    path = saved(tmp_path, text, w=normal(*weight, scale=0.3), b=normal(5))
    model, feeds = gr.load(path), {"x": normal(*shape)}
    fresh = add_lora(model, ["w"], rank=2, alpha=6)
    assert set(fresh.parameters) == {A, B}
    assert_same(run(fresh, feeds), run(model, feeds))

    adapted = tuned(fresh)
    update = 3 * adapted.state[B].reshape(-1, 2) @ adapted.state[A].reshape(2, -1)
    merged = model.state["w"] + (update.T if output_axis else update.reshape(weight))
    assert_same(run(adapted, feeds), run(model.with_state({"w": merged}), feeds))
    plain = merge_lora(adapted)
    assert set(plain.parameters) == set(plain.state) == set(model.parameters)
    np.testing.assert_allclose(plain.state["w"], merged, atol=1e-6)
    assert op_types(written_back(path, adapted, feeds)) == op_types(path)


def language_model(folder, head, **weights):
    text = f"""g (int64[n, s] ids) => (float[n, s, 40] logits) {{
        e = Gather("emb.weight", ids)
        q = MatMul(e, "block.q_proj.weight")  h = Tanh(q)  v = MatMul(h, "block.v_proj.weight")
        {head}
    }}"""
    table = np.random.default_rng(1).normal(size=(40, 8))
    weights = {"emb.weight": table, **{name: make(table) for name, make in weights.items()}}
    weights |= {f"block.{kind}_proj.weight": normal(8, 8, scale=0.4) for kind in "qv"}
    return saved(folder, text, **weights)


TIED_BY_NODE = 't = Transpose("emb.weight") logits = MatMul(v, t)'
IDS = {"ids": np.array([[1, 5, 39], [0, 2, 2]])}


@pytest.mark.parametrize(
    ("targets", "modules"),
    [
        (None, ["block.q_proj", "block.v_proj"]),
        ("q_proj", ["block.q_proj"]),
        (["*v_proj*"], ["block.v_proj"]),
        (["block.q_proj.weight"], ["block.q_proj"]),
    ],
)
def test_targets(targets, modules, tmp_path):
    adapted = add_lora(gr.load(language_model(tmp_path, TIED_BY_NODE)), targets)
    expected = {f"{module}.lora_{side}.weight" for module in modules for side in "AB"}
    assert set(adapted.parameters) == expected


@pytest.mark.parametrize("is_copy", [False, True])
def test_merging_into_a_tied_head_leaves_the_embedding_alone(is_copy, tmp_path):
    if is_copy:
        path = language_model(tmp_path, "logits = MatMul(v, val_9)", val_9=np.transpose)
    else:
        path = language_model(tmp_path, TIED_BY_NODE)
    model = gr.load(path)
    adapted = tuned(add_lora(model, ["emb.weight"], rank=2))
    merged = merge_lora(adapted)
    assert_same(run(merged, IDS), run(adapted, IDS))
    np.testing.assert_array_equal(merged.state["emb.weight"], model.state["emb.weight"])
    assert op_types(written_back(path, adapted, IDS)) == op_types(path)
    # Training both, and a new head in place of the tied one.
    assert op_types(written_back(path, tuned(model), IDS)) == op_types(path)
    written_back(path, tuned(replace_head(model, 3)), IDS)


def test_training_changes_only_the_adapters_and_a_new_head(tmp_path):
    model = replace_head(gr.load(language_model(tmp_path, TIED_BY_NODE)), 3)
    adapted = add_lora(model, rank=2)
    loss = nn.cross_entropy(adapted.inputs["ids"] % 3, adapted.outputs["logits"])
    step = gr.training_step(gr.Graph({"loss": loss}), optim.Adam(0.05))
    session = gr.compile(step, kernels="portable")
    losses = [session.run(IDS)["loss"] for _ in range(20)]
    assert losses[-1] < losses[0] / 4
    changed = {k for k, v in adapted.state.items() if (session.state[k] != v).any()}
    assert changed == set(adapted.parameters)
    assert len(changed) == 4 + 2


def test_initial_values_are_pefts(tmp_path):
    x = gr.input("x", (2, 400))
    adapted = add_lora(gr.Graph({"y": x @ gr.parameter("w", normal(400, 3))}), rank=16)
    assert (adapted.state[A].shape, adapted.state[B].shape) == ((16, 400), (3, 16))
    assert 0.049 < np.abs(adapted.state[A]).max() <= 0.05
    assert not adapted.state[B].any()


def test_adapters_of_a_float16_model_are_float32(tmp_path):
    text = "g (float16[3,6] x) => (float16[3,5] y) { h = MatMul(x, w) y = Tanh(h) }"
    path = saved(tmp_path, text, halves=True, w=normal(6, 5, scale=0.3))
    adapted = tuned(add_lora(gr.load(path)))
    assert {value.dtype.name for value in map(adapted.state.get, (A, B))} == {"float32"}
    assert merge_lora(adapted).state["w"].dtype == np.float16
    model = written_back(path, adapted, {"x": normal(3, 6).astype("float16")}, 5e-3)
    assert op_types(model) == op_types(path)


@pytest.mark.parametrize("target", ["first", "block/first", "*first", "block/first/kernel"])
def test_a_layer_of_nn_is_a_target_by_its_name(target):
    hidden = nn.Dense("block/first", 6, 6)(gr.input("x", (3, 6)))
    model = add_lora(gr.Graph({"y": nn.Dense("firsts", 6, 6)(hidden)}), target)
    assert {name.partition(".")[0] for name in model.parameters} == {"block/first/kernel"}


def test_adapters_merge_after_calls_and_a_round_trip(tmp_path):
    x = gr.input("x", ("batch", 6))
    hidden = gr.tanh(nn.Dense("first", 6, 6)(x))
    adapted = tuned(add_lora(gr.Graph({"y": nn.Dense("second", 6, 6)(hidden)}), "first*", rank=2))
    gr.save(gr.Graph(adapted({"x": adapted({"x": x})["y"]})), tmp_path / "twice.onnx")
    twice, feeds = gr.load(tmp_path / "twice.onnx"), {"x": normal(3, 6)}
    merged = merge_lora(twice)
    assert not any("lora" in name for name in merged.state)
    assert_same(run(merged, feeds), run(twice, feeds))
    written_back(tmp_path / "twice.onnx", twice, feeds)


def test_layers_in_the_branches_of_a_merged_decoder(tmp_path):
    def branch(name, activation):
        return f"""{name} () => (float[3,4] r) {{ a = Gemm<transB=1>(x, w) b = {activation}(a)
            c = MatMul(b, v) d = Tanh(c) r = MatMul(d, head) }}"""

    text = f"""g (float[3,6] x, bool flag) => (float[3,4] y) {{
        y = If<then_branch = {branch("p", "Tanh")}, else_branch = {branch("q", "Sin")}>(flag) }}"""
    path = saved(tmp_path, text, w=normal(6, 6), v=normal(6, 6), head=normal(6, 4))
    model = gr.load(path)
    adapted = tuned(add_lora(model, rank=2))
    assert {name.partition(".")[0] for name in adapted.parameters} == {"w", "v"}
    state = adapted.state
    w, v = (2 * state[f"{k}.lora_B.weight"] @ state[f"{k}.lora_A.weight"] for k in "wv")
    expected = model.with_state({"w": state["w"] + w, "v": state["v"] + v.T})
    for flag in (True, False):
        feeds = {"x": normal(3, 6), "flag": np.array(flag)}
        assert_same(run(adapted, feeds), run(expected, feeds))
        assert op_types(written_back(path, adapted, feeds)) == ["If"]


def test_a_decoder_keeps_its_caches_and_its_keys_get_adapters(tmp_path):
    text = """g (float[n,s,6] x, float[n,past,6] "past_key_values.0.key")
        => (float[n,s,4] y, float[n,?,6] present) {
        k = MatMul(x, w) present = Concat<axis=1>("past_key_values.0.key", k)
        t = Transpose<perm=[0,2,1]>(present) a = MatMul(x, t) p = Softmax(a) h = MatMul(p, present)
        o = MatMul(h, v) y = MatMul(o, head) }"""
    path = saved(tmp_path, text, w=normal(6, 6), v=normal(6, 6), head=normal(6, 4))
    adapted = tuned(add_lora(gr.load(path), rank=2))
    assert {name.partition(".")[0] for name in adapted.parameters} == {"w", "v"}
    feeds = {"x": normal(2, 3, 6), "past_key_values.0.key": normal(2, 5, 6)}
    whole = written_back(path, adapted, feeds)
    assert op_types(whole) == op_types(path)
    gr.finetune.write_back(path, without_caches(adapted), tmp_path / "bare.onnx")
    assert onnx.load(tmp_path / "bare.onnx") == whole


MICROSOFT = ', "com.microsoft": 1'


def test_fused_attention_is_adapted_and_stays_fused(tmp_path):
    text = """g (float[n,s,8] x) => (float[n,s,8] y) {
        y = com.microsoft.Attention<num_heads=2>(x, w, b) }"""
    path = saved(tmp_path, text, domains=MICROSOFT, w=normal(8, 24, scale=0.3), b=normal(24))
    adapted = tuned(add_lora(gr.load(path), "w", rank=2))
    assert op_types(written_back(path, adapted, {"x": normal(2, 3, 8)})) == ["Attention"]


CODES = np.random.default_rng(2).integers(0, 256, (32, 5)).astype("uint8")
QUANTIZED = {
    "4 bits": (
        "y = com.microsoft.MatMulNBits<K=32, N=5, bits=4, block_size=32>(x, w, s, , , b)",
        {"w": CODES[:16].T.reshape(5, 1, 16), "s": np.full(5, 0.1), "b": normal(5)},
    ),
    "dequantised": (
        "d = DequantizeLinear(w, s, z) y = Gemm(x, d, b)",
        {"w": CODES, "s": 0.01, "z": np.uint8(128), "b": normal(5)},
    ),
    "dynamic": (
        """q, xs, xz = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, xz, z)
        f = Cast<to=1>(i) both = Mul(xs, s) y = Mul(f, both)""",
        {"w": CODES // 2, "s": 0.01, "z": np.uint8(64)},
    ),
}


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("case", QUANTIZED)
def test_adapters_over_quantised_weights_are_added_as_nodes(case, opset, tmp_path):
    nodes, weights = QUANTIZED[case]
    text = f"g (float[n,32] x) => (float[n,5] y) {{ {nodes} }}"
    path = saved(tmp_path, text, opset, domains=MICROSOFT, **weights)
    model, feeds = gr.load(path), {"x": normal(3, 32)}
    adapted = tuned(add_lora(model, rank=2))
    update = 2 * feeds["x"] @ adapted.state[A].T @ adapted.state[B].T
    assert_same(run(adapted, feeds), {"y": run(model, feeds)["y"] + update})
    written = written_back(path, adapted, feeds, 1e-2)
    assert op_types(written)[: len(op_types(path))] == op_types(path)
    assert {A, B} < {tensor.name for tensor in written.graph.initializer}
    with pytest.warns(UserWarning, match="stay unmerged"):
        assert A in merge_lora(adapted).parameters
    assert set(add_lora(gr.load(path.with_name("tuned.onnx")), rank=2).parameters) == {A, B}
    written_back(path, tuned(replace_head(model, 3)), feeds)


def test_an_adapter_is_saved_in_pefts_layout(tmp_path):
    model = gr.load(language_model(tmp_path, TIED_BY_NODE))
    adapted = tuned(add_lora(add_lora(model, "q_proj", 2, 5), "v_proj", 4, 5))
    save_adapter(adapted, tmp_path / "adapter", root="block")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["target_modules"] == ["q_proj", "v_proj"]
    assert (config["r"], config["lora_alpha"], config["rank_pattern"]) == (2, 5, {"^v_proj": 4})
    assert config["fan_in_fan_out"]
    tensors = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert len(tensors) == 4
    np.testing.assert_array_equal(
        tensors["base_model.model.v_proj.lora_B.weight"],
        adapted.state["block.v_proj.lora_B.weight"],
    )


def test_mistakes_are_named(tmp_path):
    model = gr.load(language_model(tmp_path, TIED_BY_NODE))
    with pytest.raises(gr.OptionError, match="matches 'k_proj'"):
        add_lora(model, ["q_proj", "k_proj"])
    with pytest.raises(gr.OptionError, match="rank must be a positive integer"):
        add_lora(model, rank=0)
    with pytest.raises(gr.OptionError, match="has an adapter already, of rank 8"):
        add_lora(add_lora(model), rank=4)
    with pytest.raises(gr.GraphError, match="no adapters"):
        merge_lora(model)
    nameless = gr.Graph({"y": gr.input("x", (2, 3)) @ gr.parameter("val_1", normal(3, 4))})
    with pytest.raises(gr.GraphError, match="which PyTorch module"):
        save_adapter(add_lora(nameless), tmp_path)


def test_a_head_with_a_normalised_weight_is_not_mistaken_for_the_layer_before():
    hidden = gr.nn.Dense("hidden", 6, 4)(gr.input("x", ("batch", 6)))
    w = gr.parameter("classes", np.arange(20).reshape(4, 5))
    model = gr.Graph({"y": hidden @ (w / gr.sqrt(gr.sum(w * w, 0)))})
    with pytest.raises(gr.GraphError, match="as a cosine head does"):
        gr.finetune.replace_head(model, 4)
