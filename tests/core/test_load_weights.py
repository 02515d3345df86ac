"""Which arrays of a foreign file are parameters, which are tied, and what they are called."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gradir as gr
from gradir import optim
from gradir.ir import evaluate
from gradir.ir.naming import aliases, module_name
from gradir.onnx.importer.weights import Place
from gradir.onnx.loading import ModelFile
from tests.support.checks import assert_close
from tests.support.onnx_models import make_model, run_in_onnxruntime

rng = np.random.default_rng(0)
TABLE, SQUARE = rng.normal(size=(7, 4)), rng.normal(size=(4, 4))
X = rng.normal(size=(5, 4)).astype("float32")
TIED = "g (int64[n] i) => (y) { e = Gather(table, i) t = Tanh(e) y = MatMul(t, val_9) }"


@pytest.fixture
def load(tmp_path):
    def load(model, producer="", **options):
        model.producer_name = producer
        onnx.save(model, tmp_path / "model.onnx")
        return gr.load(tmp_path / "model.onnx", **options)

    return load


def fixed(graph):
    """The reason for each state tensor that is no parameter."""
    return {k: x.op.guess for k, x in graph.variables.items() if k not in graph.parameters}


def step_of(graph, optimizer=None, **options):
    objective = graph.replace(outputs={"loss": gr.sum(gr.square(graph.outputs["y"]))})
    return gr.training_step(objective, optimizer or optim.SGD(1.0), **options)


def constant(name, value):
    numbers = ", ".join(map(str, np.ravel(value)))
    return f"{name} = Constant<value = float{list(np.shape(value))} {{{numbers}}}>()"


def record(model, signature, **sources):
    """Add what PyTorch's newer exporter says of its tensors."""
    lines = [
        f"{'pb'[kind == 'BUFFER']}_{name.replace('.', '_')}: {kind} target='{name}'"
        for name, kind in signature.items()
    ]
    key = "pkg.torch.export.ExportedProgram.graph_signature"
    model.graph.metadata_props.add(key=key, value="\n".join(lines))
    for name, listed in sources.items():
        entries = model.graph.value_info.add(name=name).metadata_props
        entries.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(listed))
    return model


def with_calls(model, *calls):
    for node, call in zip(model.graph.node, calls, strict=True):
        function, _, arguments = call.partition("(")
        text = f"[target=torch.ops.aten.{function}.default](args = ({arguments}, kwargs = {{}})"
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=text)
    return model


# Buffers

ANGLES = np.outer(np.arange(20), 1e4 ** -np.linspace(0, 1, 6))
POSITIONS = np.hstack([np.sin(ANGLES), np.cos(ANGLES)])
FOURIER = np.outer(np.arange(17), np.arange(32)) * np.pi / 16
BANDS = np.maximum(1 - np.abs(np.arange(30)[:, None] - np.arange(1, 9) ** 1.6) / 2.3, 0)
BELL = np.exp(-np.square(np.arange(-2, 3)) / 3)
REGULAR = {
    "positions": ("Add", POSITIONS[None], "sinusoids"),
    "positions in float16": ("Add", np.float16(POSITIONS), "sinusoids"),
    "positions with padding": ("Add", POSITIONS * (np.arange(20) != 1)[:, None], "sinusoids"),
    "positions, transposed": ("Add", POSITIONS.T, "sinusoids"),
    "frequencies": ("MatMul", 1e4 ** -np.linspace(0, 1, 16)[:, None], "fixed ratio"),
    "rescaled frequencies": ("Mul", 0.5 ** np.arange(16) / np.repeat([1, 8], 8), "fixed ratio"),
    "anchors": ("Mul", [[10.0, 13], [16, 30], [33, 23]], "round numbers"),
    "grid": ("Add", np.indices((3, 4)) + 0.5, "round numbers"),
    "window": ("Mul", np.hanning(17)[:-1], "window"),
    "mel bands": ("MatMul", BANDS, "filter bank"),
    "Fourier basis": ("Conv", (np.cos(FOURIER) * np.hanning(32))[:, None], "sinusoids"),
    "blur": ("Conv", np.outer(BELL, BELL)[None, None], "symmetric"),
    "edges": ("Conv", np.outer([1.0, 2, 1], [1, 0, -1])[None, None], "symmetric"),
    "box": ("Conv", np.full((1, 1, 3, 3), 1 / 9), "symmetric"),
    "bins": ("Conv", np.arange(16.0).reshape(1, 16, 1, 1), "count up"),
}


def reading(op, value, name="val_1"):
    shape = np.shape(value)
    size = {"MatMul": (2, shape[0]), "Conv": (1, *shape[1:])}.get(op, shape)
    return make_model(f"g (float{list(size)} x) => (y) {{ y = {op}(x, {name}) }}", **{name: value})


@pytest.mark.parametrize("op, value, reason", REGULAR.values(), ids=REGULAR)
def test_a_regular_table_is_fixed_until_noise_shows_training(load, op, value, reason):
    assert reason in fixed(load(reading(op, value)))["val_1"]
    trained = value + rng.normal(size=np.shape(value)) * np.abs(value).max() / 30
    assert list(load(reading(op, trained)).parameters) == ["val_1"]


@pytest.mark.parametrize("shape", [(4,), (9,), (5, 4), (6, 3), (1, 12, 8), (3, 2, 3)])
def test_random_values_are_never_regular(load, shape):
    for draw in [rng.normal, rng.uniform] * 10:
        op = "Conv" if shape == (3, 2, 3) else "Mul"
        assert load(reading(op, draw(size=shape))).parameters


@pytest.mark.parametrize(
    "op, value",
    [
        ("MatMul", np.arange(30.0).reshape(6, 5)),
        ("MatMul", np.sin(np.arange(48)).reshape(8, 6)),
        ("MatMul", np.eye(6)),
        ("Conv", np.zeros((2, 3, 3, 3))),
        ("Conv", np.ones((2, 3, 3, 3))),
        ("Add", np.zeros((1, 9, 6))),
        ("Mul", np.full(8, 1e-5)),
    ],
)
def test_weights_that_are_fresh_or_written_by_hand_are_parameters(load, op, value):
    assert load(reading(op, value)).parameters


@pytest.mark.parametrize(
    "name, is_fixed",
    [("inv_freq", True), ("anchor_grid", True), ("pixel_std", True), ("mask_token", False)],
)
def test_a_name_tells_a_buffer(load, name, is_fixed):
    assert bool(fixed(load(reading("Mul", rng.normal(size=6), name)))) == is_fixed


def test_a_group_norms_ones_and_zeros_are_fixed_but_a_real_norms_are_not(load):
    text = """g (float[n, 4, 3] x) => (y) {
        a = Reshape(x, groups)  b = InstanceNormalization(a, one, zero)  c = Reshape(b, back)
        d = Mul(c, val_1)  e = Add(d, val_2)  y = InstanceNormalization(e, scale, shift) }"""
    arrays = {"one": np.ones(2), "zero": np.zeros(2), "scale": np.ones(4), "shift": np.zeros(4)}
    arrays |= {"val_1": np.ones((4, 1)), "val_2": np.zeros((4, 1))}
    graph = load(make_model(text, groups=[0, 2, 6], back=[0, 4, 3], **arrays))
    assert fixed(graph).keys() == {"one", "zero"}
    assert [x.op.guess for x in graph.parameters.values()] == [""] * 4


def test_a_modules_numbers_can_be_trained_but_those_of_tools_stay_constants(load):
    text = """g (float[n, 4] x) => (y) {
        a = Mul(x, logit_scale)  b = Div(a, temperature)  y = Add(b, ortshared_1_token_2) }"""
    model = make_model(text, logit_scale=0.7, temperature=2.0, ortshared_1_token_2=0.3)
    graph = load(model, "pytorch")
    assert (list(graph.parameters), list(fixed(graph))) == (["logit_scale"], ["temperature"])


def test_the_exporters_record_outweighs_values_and_uses(load):
    text = "g (float[n, 4] x) => (y) { a = Pow(x, p) b = Sub(a, anchors) y = MatMul(b, w) }"
    model = make_model(text, p=2.0, anchors=[1.0, 2, 3, 4], w=SQUARE)
    graph = load(record(model, {"p": "PARAMETER", "anchors": "PARAMETER", "w": "BUFFER"}))
    assert (list(graph.parameters), fixed(graph)) == (["p", "anchors"], {"w": ""})


def test_trainable_and_frozen_overrule_a_guess(load):
    text = "g (float[n, 4] x) => (y) { a = Mul(x, inv_freq) b = Add(a, shift) y = MatMul(b, w) }"
    graph = load(make_model(text, inv_freq=0.5 ** np.arange(4), shift=X[0], w=SQUARE))
    assert graph.parameters["shift"].op.guess and not graph.parameters["w"].op.guess
    for options, trained in [
        ({}, {"shift", "w"}),
        ({"trainable": "*"}, {"shift", "w"}),
        ({"trainable": "inv*"}, {"inv_freq"}),
        ({"trainable": ["*", "inv_freq"], "frozen": "shift"}, {"inv_freq", "w"}),
    ]:
        assert step_of(graph, **options).updates.keys() & graph.variables.keys() == trained
    session = gr.compile(step_of(graph, trainable="inv_freq"), kernels="portable")
    session.run({"x": X})
    before = graph.state["inv_freq"]
    gradient = (2 * (X * before + X[0]) @ SQUARE @ SQUARE.T * X).sum(0)
    assert_close(graph.with_state(session.state).state["inv_freq"], before - gradient)


# Constant nodes and bodies


def test_weights_in_constant_nodes_are_found(load):
    arrays = {"w": SQUARE, "b": np.zeros(4), "gain": X[0], "half": np.full(4, 0.5)}
    nodes = " ".join(constant(*entry) for entry in arrays.items())
    body = "a = MatMul(x, w) c = Add(a, b) d = Mul(c, gain) y = Mul(d, half)"
    graph = load(make_model(f"g (float[n, 4] x) => (y) {{ {nodes} {body} }}"))
    assert list(graph.variables) == list(graph.parameters) == ["w", "b", "gain"]


def test_pytorch_keeps_no_parameter_in_a_constant_node(load):
    text = f"""g (float[n, 4] x) => (y) {{
        {constant("r", SQUARE)}  a = MatMul(x, r)  y = MatMul(a, w) }}"""
    graph = load(make_model(text, w=SQUARE + 1), "pytorch")
    assert (list(graph.parameters), list(fixed(graph))) == (["w"], ["r"])


def test_weights_in_bodies_are_trained_even_if_branches_share_their_names(load, tmp_path):
    text = f"""g (float[n, 4] x, bool c) => (float[n, 4] y) {{ y = If(c) <
        then_branch = a () => (float[n, 4] p) {{ {constant("w", SQUARE)} p = MatMul(x, w) }},
        else_branch = b () => (float[n, 4] q) {{ q = Loop(two, "", x) <body =
            l (int64 i, bool go, float[n, 4] h) => (bool on, float[n, 4] next) {{
                {constant("w", SQUARE.T / 2)}  on = Identity(go)  next = MatMul(h, w) }}> }}> }}"""
    graph = load(make_model(text, two=2))
    inner = "y/else_branch/q/body/w"
    assert graph.parameters.keys() == {"w", inner}
    for taken, name, other in [(True, "w", inner), (False, inner, "w")]:
        session = gr.compile(step_of(graph), kernels="portable")
        session.run({"x": X, "c": taken})
        w = np.float64(graph.state[name])
        looped = X.T @ X @ w @ w @ w.T + (X @ w).T @ X @ w @ w
        assert_close(session.state[name], w - 2 * (X.T @ X @ w if taken else looped))
        assert_close(session.state[other], graph.state[other])
    file = ModelFile(tmp_path / "model.onnx")
    (place,) = file.places[inner]
    assert (place.value, place.graph_in(file.model).name) == ("w", "l")


def test_a_branch_that_is_never_taken_has_no_parameters(load):
    text = f"""g (float[n, 4] x) => (float[n, 4] y) {{ y = If(yes) <
        then_branch = a () => (float[n, 4] p) {{ {constant("v", SQUARE)} p = MatMul(x, v) }},
        else_branch = b () => (float[n, 4] q) {{ {constant("w", -SQUARE)} q = MatMul(x, w) }}> }}"""
    assert list(load(make_model(text, yes=True)).variables) == ["v"]


# Ties


def test_a_transposed_copy_is_tied_and_both_uses_give_a_gradient(load, tmp_path):
    model = make_model(TIED, val_9=TABLE.T, table=TABLE)
    graph, feeds = load(model), {"i": np.arange(7)}
    assert list(graph.variables) == ["table"]
    assert ModelFile(tmp_path / "model.onnx").places["table"] == (
        Place("table"),
        Place("val_9", transposed=True),
    )
    assert_close(evaluate(graph, feeds)["y"], run_in_onnxruntime(model, feeds)["y"])
    session, hidden = gr.compile(step_of(graph, trainable="val_9")), np.tanh(TABLE)
    session.run(feeds)
    dy = 2 * hidden @ TABLE.T
    assert_close(session.state["table"], TABLE - dy.T @ hidden - dy @ TABLE * (1 - hidden**2))


@pytest.mark.parametrize("row, column", [(0, 0), (1499, 299), (700, 123)])
def test_a_tie_is_confirmed_in_full(load, row, column):
    table = rng.normal(size=(1500, 300))
    assert len(load(make_model(TIED, table=table, val_9=table.T)).parameters) == 1
    copy = table.T.copy()
    copy[column, row] += 1e-3
    assert len(load(make_model(TIED, table=table, val_9=copy)).parameters) == 2


def test_equal_values_alone_make_no_tie(load):
    zeros = make_model(TIED, table=TABLE * 0, val_9=TABLE.T * 0)
    copies = "g (float[n, 4] x) => (y) { a = MatMul(x, val_1) y = MatMul(a, val_2) }"
    signature = {"table": "PARAMETER", "head": "PARAMETER"}
    recorded = record(make_model(TIED, table=TABLE, val_9=TABLE.T), signature, val_9=["head"])
    for model in zeros, make_model(copies, val_1=SQUARE, val_2=SQUARE), recorded:
        assert len(load(model).parameters) == 2


def test_tensors_that_the_exporter_merged_or_dropped_are_apart_again(load):
    text = """g (float[n, 4] x) => (y) { a = BatchNormalization(x, w, b, b, w)
        c = LayerNormalization(a, w, b)  d = LayerNormalization(c, w)  y = Gemm(d, fc) }"""
    signature = dict.fromkeys(["w", "b", "ln.weight", "ln.bias", "fc", "fc.bias"], "PARAMETER")
    model = with_calls(
        make_model(text, w=np.ones(4), b=np.zeros(4), fc=TABLE.T),
        "_native_batch_norm_legit_no_training(%x, %p_w, %p_b, %b_mean, %b_var, 0.1, 1e-05)",
        "layer_norm(%a, [4], %p_ln_weight, %p_ln_bias)",
        "layer_norm(%c, [4], None, None)",
        "addmm(%p_fc_bias, %d, %p_fc)",
    )
    graph = load(record(model, signature | {"mean": "BUFFER", "var": "BUFFER"}), "pytorch")
    assert graph.parameters.keys() == signature.keys()
    assert fixed(graph) == {"mean": "", "var": "", "w_1": ""}
    assert_close(evaluate(graph, {"x": X})["y"], run_in_onnxruntime(model, {"x": X})["y"])


def test_a_learned_number_does_not_take_along_an_equal_literal(load):
    text = "g (float[n, 4] x) => (y) { a = Mul(x, gain) y = Add(a, gain) }"
    model = with_calls(make_model(text, gain=0.5), "mul(%x, %p_gain)", "add(%a, 0.5)")
    graph = load(record(model, {"gain": "PARAMETER"})).with_state({"gain": 3.0})
    assert_close(evaluate(graph, {"x": X})["y"], 3 * X + 0.5)


# Names


def two_layers(*node_names, bias="b"):
    nodes = [
        helper.make_node("MatMul", ["x", "onnx::MatMul_1"], ["a"], node_names[0]),
        helper.make_node("Add", [bias, "a"], ["c"], node_names[1]),
        helper.make_node("MatMul", ["c", "onnx::MatMul_2"], ["y"], node_names[2]),
    ]
    model = make_model("g (float[n, 4] x) => (y) { y = Identity(x) }")
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    for name, value in {"onnx::MatMul_1": SQUARE, bias: X[0], "onnx::MatMul_2": TABLE.T}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    return model


SCOPED = "/net/net.0/q/MatMul", "/net/net.0/q/Add", "/net/net.0/out/MatMul"


@pytest.mark.parametrize(
    "node_names, bias, expected",
    [
        (SCOPED, "b", ["net.0.q.weight", "net.0.out.weight"]),
        (SCOPED, "model.net.0.q.bias", ["model.net.0.q.weight", "model.net.0.out.weight"]),
        (["MatMul_0", "Add_1", "MatMul_2"], "q.bias", ["q.weight", "onnx::MatMul_2"]),
    ],
)
def test_a_module_name_comes_from_scopes_and_biases(load, node_names, bias, expected):
    graph = load(two_layers(*node_names, bias=bias))
    assert [module_name(x) for x in graph.parameters.values() if x.ndim == 2] == expected


def test_globs_match_either_name_also_after_saving(load, tmp_path):
    gr.save(load(two_layers(*SCOPED)), tmp_path / "saved.onnx")
    for graph in gr.load(tmp_path / "model.onnx"), gr.load(tmp_path / "saved.onnx"):
        first, second = "onnx::MatMul_1", "onnx::MatMul_2"
        for options in {"trainable": "*.q.*"}, {"trainable": "*_1"}, {"frozen": ["*out*", "b"]}:
            assert step_of(graph, **options).updates.keys() & graph.variables.keys() == {first}
        assert f"{second}_grad" in gr.passes.differentiate(graph, "y", "*.out.weight").outputs
        decay = optim.SGD(1.0, weight_decay=0.5, no_decay="*.out.weight")
        session = gr.compile(step_of(graph.with_state({"b": X[0] * 0}), decay), kernels="portable")
        session.run({"x": X * 0})
        assert_close(session.state[first], SQUARE / 2)
        assert_close(session.state[second], TABLE.T)
        with pytest.raises(gr.OptionError, match=r"net\.0\.q\.weight"):
            step_of(graph, frozen="net.0.q.wieght")


def test_a_saved_graph_keeps_its_parameters_whatever_they_look_like(load, tmp_path):
    graph = load(make_model(TIED, table=TABLE, val_9=TABLE.T))
    y = graph.outputs["y"] * gr.parameter("inv_freq", 0.5 ** np.arange(7))
    y = y @ gr.parameter("copy", TABLE) @ gr.state("weight", np.float32(SQUARE))
    gr.save(gr.Graph({"y": y}), tmp_path / "saved.onnx")
    saved = gr.load(tmp_path / "saved.onnx")
    assert (list(saved.parameters), fixed(saved)) == (["table", "inv_freq", "copy"], {"weight": ""})
    table = saved.parameters["table"]
    assert aliases(table) == ("table", "val_9") and "val_9" in table.op.guess


def test_damaged_names_and_unknown_rules_are_refused(load, tmp_path):
    gr.save(load(two_layers(*SCOPED)), tmp_path / "saved.onnx")
    with pytest.raises(gr.OptionError, match="weight_rules must be 1 to 3, not 4"):
        gr.load(tmp_path / "saved.onnx", weight_rules=4)
    model = onnx.load(tmp_path / "saved.onnx")
    next(e for e in model.metadata_props if e.key == "gradir.aliases").value = '{"b": 3}'
    with pytest.raises(gr.FileError, match=r"gradir\.aliases is damaged"):
        load(model)
