"""Imported ops at negative sizes, indices out of range, large exponents and infinities."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import nn
from tests.support.checks import assert_close, run_exported
from tests.support.onnx_models import make_model, run_in_onnxruntime

each_kind_of_kernel = pytest.mark.parametrize("kernels", ["portable", "generated"])


def load(folder, text, **initializers):
    onnx.save(make_model(text, **initializers), folder / "model.onnx")
    return gr.load(folder / "model.onnx")


@pytest.mark.parametrize("shift", [1, 3, -2, 8])
def test_a_roll_along_a_named_size(shift, tmp_path):
    text = """g (float[t] x) => (float[t] y) {
        n = Shape(x)  k = Mod(minus_shift, n)  head = Slice(x, zero, k)  tail = Slice(x, k, n)
        y = Concat<axis = 0>(tail, head) }"""
    graph = load(tmp_path, text, minus_shift=[-shift], zero=[0])
    for size in 1, 3, 6:
        feeds = {"x": np.arange(size, dtype="float32")}
        for found in gr.compile(graph).run(feeds), run_exported(graph, feeds):
            assert_close(found["y"], np.roll(feeds["x"], shift))


def test_rolls_keep_the_formula_of_a_cropped_size(tmp_path):
    roll = """n{0} = Shape(v{0})  k{0} = Mod(two, n{0})  head{0} = Slice(v{0}, zero, k{0})
        tail{0} = Slice(v{0}, k{0}, n{0})  v{1} = Concat<axis = 0>(tail{0}, head{0})"""
    rolls = " ".join(roll.format(i, i + 1) for i in range(3))
    text = f"""g (float[t] x) => (v3) {{ c = Slice(x, low, high, zero, two)
        v0 = Slice(c, zero, high, zero, two)  {rolls} }}"""
    graph = load(tmp_path, text, low=[-50], high=[50], zero=[0], two=[2])
    y = graph.outputs["v3"]
    assert y.shape == graph.tensor("v0").shape
    graph = gr.Graph({"y": y, "dx": gr.gradients(y * y / 2, graph.inputs["x"])})
    for size in 1, 7, 30, 70:
        x, dx = np.arange(1, size + 1, dtype="float32"), np.zeros(size)
        dx[-50:50:4] = x[-50:50:4]
        found = run_exported(graph, {"x": x})
        assert_close(found["y"], np.roll(x[-50:50:4], -6))
        assert_close(found["dx"], dx)


@each_kind_of_kernel
@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ("y = GatherND(x, i)", [[-2, 2]], [[[0, 4]], [[1, -4]], [[-3, 0]]]),
        ("y = GatherND(x, i)", [[-2]], [[[-3]], [[2]]]),
        ("y = GatherND<batch_dims=1>(x, i)", [[2], [-3]], [[[3], [0]], [[0], [-4]]]),
        ("y = ScatterND(x, i, u)", [[-2, 2]], [[[0, 4]], [[1, -4]]]),
        ('y = ScatterND<reduction="add">(x, i, u)', [[-2, 2]], [[[0, 3]], [[-3, 2]]]),
    ],
)
def test_an_index_beyond_its_own_axis_is_refused(body, good, bad, kernels, tmp_path):
    text = f"g (float[2, 3] x, int64{list(np.shape(good))} i) => (float[] y) {{ {body} }}"
    session = gr.compile(load(tmp_path, text, u=[9.0]), device="cpu", kernels=kernels)
    x = np.arange(6, dtype="float32").reshape(2, 3)
    expected = run_in_onnxruntime(str(tmp_path / "model.onnx"), {"x": x, "i": np.array(good)})
    assert_close(session.run({"x": x, "i": good})["y"], expected["y"])
    for indices in bad:
        with pytest.raises(gr.GradirError):
            session.run({"x": x, "i": indices})


@each_kind_of_kernel
@pytest.mark.parametrize(("base", "odd"), [("float16", 2049), ("float", 2**24 + 1)])
def test_an_exponent_is_not_rounded_to_the_type_of_the_base(base, odd, kernels, tmp_path):
    text = f"""g ({base}[1] x, int32[1] n) => ({base}[1] fed, {base}[1] fixed) {{
        fed = Pow(x, n)  fixed = Pow(x, odd) }}"""
    graph = load(tmp_path, text, odd=odd)
    slopes = {f"d{k}": gr.gradients(y, graph.inputs["x"]) for k, y in graph.outputs.items()}
    session = gr.compile(gr.Graph({**graph.outputs, **slopes}), device="cpu", kernels=kernels)
    found = session.run({"x": [-1], "n": [odd]})
    assert found["fed"] == found["fixed"] == -1
    assert found["dfed"] == found["dfixed"] == odd - 1  # the nearest that the type has


@each_kind_of_kernel
def test_elu_and_selu_at_infinity(kernels):
    x, alpha, scale = gr.input("x", (3,)), 1.6732632423543772, 1.0507009873554805
    ys = {"elu": nn.elu(x), "selu": nn.selu(x)}
    graph = gr.Graph(ys | {f"d{name}": gr.gradients(y, x) for name, y in ys.items()})
    found = gr.compile(graph, device="cpu", kernels=kernels).run({"x": [-np.inf, 0, np.inf]})
    assert_close(found["elu"], [-1, 0, np.inf])
    assert_close(found["delu"], [0.0, 1, 1])
    assert_close(found["selu"], [-alpha * scale, 0, np.inf])
    assert_close(found["dselu"], [0, scale, scale])


def test_what_pytorch_records_as_coming_from_no_parameter_is_not_trained(tmp_path):
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        a = Mul(x, val_1)  b = Mul(a, val_2)  c = Mul(b, table)  y = Mul(c, scale) }"""
    model = make_model(text, **dict.fromkeys(["val_1", "val_2", "table", "scale"], (2.0, 3.0)))
    signature = "p_s: PARAMETER target='scale'\nb_t: BUFFER target='table' persistent=True"
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value=signature
    )
    for name, sources in {"val_1": "['scale', 'val_0']", "val_2": "['table']"}.items():
        entries = model.graph.value_info.add(name=name).metadata_props
        entries.add(key="pkg.onnxscript.optimizer.folded_from", value=sources)
    onnx.save(model, tmp_path / "model.onnx")
    graph = gr.load(tmp_path / "model.onnx")
    assert list(graph.parameters) == ["val_1", "scale"]
    assert {"val_2", "table"} < graph.state.keys()
    loss = graph.replace(outputs={"loss": graph.outputs["y"].sum()})
    assert "table" not in gr.training_step(loss, gr.optim.SGD(0.1), frozen="table").updates


def test_a_size_divided_by_a_negative_number_stays_a_size(tmp_path):
    text = """g (float[t] x) => (float[?] y) {
        n = Shape(x)  m = Neg(n)  half = Div(m, divisor)  y = Slice(x, zero, half) }"""
    graph = load(tmp_path, text, divisor=[-2], zero=[0])
    dx = gr.gradients(graph.outputs["y"], graph.inputs["x"])
    assert gr.compile(gr.Graph({"dx": dx})).run({"x": np.ones(5)})["dx"].tolist() == [1, 1, 0, 0, 0]
