"""`gradir view` and `gr.view`: what they read, write and refuse."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pygraphviz
import pytest
from onnx import TensorProto, helper

import gradir as gr
from gradir.tools.viewer import views
from tests.support.viewed import AWKWARD_NAMES, awkward_graph, chain, layered_step


def data_of(path, name):
    pattern = f'<script type="application/json" id="{name}">(.*?)</script>'
    return json.loads(re.search(pattern, Path(path).read_text(encoding="utf-8"))[1])


def texts_of(picture):
    return [text.text for text in ElementTree.fromstring(picture).iterfind(".//{*}text")]


def save_model(path, nodes, element=TensorProto.FLOAT):
    x, y = (helper.make_tensor_value_info(name, element, ["n", 2]) for name in "xy")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("acme", 1)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", [x], [y]), opset_imports=opsets), path
    )


def test_a_saved_step_keeps_its_roles_and_links(gradir):
    gr.save(layered_step(1), "step.onnx")
    assert "step.html" in gradir("view step.onnx").out
    items = data_of("step.html", "step-0")["items"]
    named = {item.get("name"): item for item in items}
    kernel = named["layer0/dense/kernel"]
    moments = [item for item in items if item["kind"] == "state" and "kernel" in item["name"]]
    assert [item["role"] for item in moments] == ["update", "update"]
    assert named["layer0/dense/kernel.next"]["site"] == kernel["site"]
    (tanh,) = [item for item in items if item.get("op") == "Tanh"]
    assert "gradient" in {item["role"] for item in items if item.get("site") == tanh["site"]}

    gradir("view step.onnx -o short.html --no-passes --size batch=5")
    assert len(data_of("short.html", "contents")["steps"]) == 1
    assert "f32[5, 4]" in Path("short.html").read_text(encoding="utf-8")


def test_a_large_graph_has_its_passes_only_on_request(gradir, monkeypatch):
    monkeypatch.setattr(views, "_MOST_NODES_WITH_PASSES", 3)
    gr.save(chain([gr.negative, gr.negative]), "m.onnx")
    gradir("view m.onnx")
    (only,) = data_of("m.html", "contents")["steps"]
    assert "--passes" in only["notes"][0]
    gradir("view m.onnx --passes")
    steps = {step["name"]: step for step in data_of("m.html", "contents")["steps"]}
    assert steps["simplify"]["changes"]["removed"] == 2


@pytest.mark.parametrize("flags", ["", "--raw"])
def test_weights_are_not_embedded(gradir, flags):
    sizes = []
    for width in (10, 100_000):
        values = np.random.default_rng(0).normal(size=(2, width)).astype(np.float32)
        y = gr.input("x", (width,)) * gr.parameter("w", values[0]) + values[1]
        gr.save(gr.Graph({"y": y}), "m.onnx")
        gradir(f"view m.onnx -o m.html {flags}")
        sizes.append(Path("m.html").stat().st_size)
    assert sizes[1] - sizes[0] < 500


def test_names_stay_text_in_svg_and_dot(tmp_path):
    view = gr.view(awkward_graph(), tmp_path / "a&b.svg")
    view.save(tmp_path / "g.dot")
    from_dot = pygraphviz.AGraph(tmp_path / "g.dot").draw(format="svg", prog="dot")
    for picture in [(tmp_path / "a&b.svg").read_bytes(), from_dot]:
        assert {*AWKWARD_NAMES, "a&b", "Sin", " f32[2]"} <= {
            text.replace("\xa0", " ") for text in texts_of(picture)
        }
        links = ElementTree.fromstring(picture).iterfind(".//{*}a")
        tooltips = {text.partition(" \xa0")[0] for link in links for text in link.attrib.values()}
        assert set(AWKWARD_NAMES) <= tooltips


def test_a_very_long_name_is_cut_short_in_a_picture(tmp_path):
    gr.view(gr.Graph({"y": -gr.input("long" * 5000, (2,))}), tmp_path / "g.svg")
    assert any(text.endswith("longlong") for text in texts_of((tmp_path / "g.svg").read_bytes()))


def test_control_characters_are_shown_as_escapes(tmp_path):
    gr.view(gr.Graph({"y": -gr.input("a\0b\nc", (2,))}), tmp_path / "g.svg")
    assert "a\\x00b\\nc" in texts_of((tmp_path / "g.svg").read_bytes())


def test_a_large_graph_s_picture_has_closed_blocks_and_its_dot_file_has_all(tmp_path):
    view = gr.view(layered_step(8), tmp_path / "g.svg")
    view.save(tmp_path / "g.dot")
    texts = texts_of((tmp_path / "g.svg").read_bytes())
    assert "layer7" in texts and "gamma" not in texts
    assert (tmp_path / "g.dot").read_text().count('label="gamma\\n') == 8


UNIMPORTABLE = {
    "strings": ([helper.make_node("Identity", ["x"], ["y"])], TensorProto.STRING),
    "undefined": ([helper.make_node("Mystery", ["x", "ghost"], ["y"], domain="acme", k=[1, 2])],),
    "cycle": ([helper.make_node("Add", ["x", "z"], ["y"]), helper.make_node("Neg", ["y"], ["z"])],),
    "loop": ([helper.make_node("Add", ["x", "y"], ["y"])],),
}


@pytest.mark.parametrize("case", UNIMPORTABLE)
def test_a_file_that_cannot_be_imported_is_drawn_as_it_stands(gradir, case):
    save_model("m.onnx", *UNIMPORTABLE[case])
    said = gradir("view m.onnx -o m.html").out
    assert "cannot be imported" in said and "cannot load" not in said
    gradir("view m.onnx -o m.svg")
    assert "cannot optimise m.onnx" in gradir.refuses("view m.onnx -o n.html --passes")
    op = UNIMPORTABLE[case][0][0].op_type
    assert op in [item.get("op") for item in data_of("m.html", "step-0")["items"]]
    assert op in texts_of(Path("m.svg").read_bytes())
    np.savez("data.npz", x=np.ones((1, 2)))
    assert "cannot run m.onnx" in gradir.refuses("view m.onnx -o n.html --inputs data.npz")


def test_a_foreign_op_is_drawn_and_the_page_names_no_folder(gradir, tmp_path):
    save_model("m.onnx", [helper.make_node("Mystery", ["x"], ["y"], domain="acme", level=3)])
    gradir(f"view {tmp_path / 'm.onnx'} -o m.html")
    (node,) = [i for i in data_of("m.html", "step-0")["items"] if "Mystery" in i.get("op", "")]
    assert ["level", "3"] in node["attributes"]
    assert tmp_path.name not in Path("m.html").read_text(encoding="utf-8")


def test_a_model_whose_weights_are_missing_still_opens(gradir):
    gr.save(chain([gr.sin]), "whole.onnx")
    settings = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("whole.onnx"), "m.onnx", **settings)
    Path("weights").unlink()
    gradir("view m.onnx -o m.svg")
    assert {"w", "Sin"} <= set(texts_of(Path("m.svg").read_bytes()))


def test_diff_and_inputs(gradir):
    gr.save(chain([gr.sin, gr.exp]), "a.onnx")
    gr.save(chain([gr.sin, gr.cos, gr.exp]), "b.onnx")
    gradir("view a.onnx --diff b.onnx -o d.html")
    steps = data_of("d.html", "contents")["steps"]
    assert [step["name"] for step in steps] == ["a.onnx", "changes", "b.onnx"]
    assert steps[1]["changes"] == {"added": 1, "changed": 1}
    Path("new").mkdir()
    Path("b.onnx").rename("new/a.onnx")
    gradir("view a.onnx --diff new/a.onnx -o d.html")
    assert data_of("d.html", "contents")["title"] == "a.onnx (before) → a.onnx (after)"

    np.savez("data.npz", x=np.array([0.0, 0.25, 0.5]))
    gradir("view a.onnx --inputs data.npz -o m.html --no-passes")
    (sine,) = [item for item in data_of("m.html", "step-0")["items"] if item.get("op") == "Sin"]
    assert sine["measured"]["values"][0]["max"] == pytest.approx(np.sin(1))


def test_options_that_the_view_does_not_use_are_not_passed_over_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="'kernels' has no effect"):
        gr.view(chain([gr.sin]), tmp_path / "m.svg", kernels="portable")


def test_a_foreign_file_is_measured_under_its_own_names(gradir):
    nodes = [helper.make_node("Softplus", ["x"], ["s"], "soft"), helper.make_node("Exp", "s", "y")]
    save_model("m.onnx", nodes)
    np.savez("data.npz", x=np.array([[0, 100]]))
    gradir("view m.onnx --inputs data.npz --no-passes")
    named = {item.get("op"): item for item in data_of("m.html", "step-0")["items"]}
    soft, exp = (named[op]["measured"] for op in ("Softplus", "Exp"))
    assert named["Softplus"]["nodeName"] == "soft" and named["Exp"]["types"] == ["f32[1, 2]"]
    assert soft["values"][0]["min"] == pytest.approx(np.log(2)) and soft["live"] > 0
    assert exp["values"][0]["overflow"] and "overflow" not in soft["values"][0]


def test_refusals(gradir):
    gr.save(chain([gr.sin]), "m.onnx")
    np.savez("data.npz", x=np.ones(3))
    Path("text.onnx").write_text("not a model")
    for line, cause in [
        ("m.onnx -o m.png", ".html, .svg or .dot"),
        ("m.onnx -o m.onnx", "overwrite an input"),
        ("m.onnx -o missing/m.html", "no folder"),
        ("absent.onnx", "absent.onnx"),
        ("text.onnx", "not an ONNX model"),
        ("m.onnx --diff text.onnx", "not an ONNX model"),
        ("m.onnx --inputs data.npz -o m.svg", "write an .html page"),
        ("m.onnx --inputs data.npz --diff m.onnx", "a comparison"),
        ("m.onnx --passes -o m.svg", "passes cannot be shown in a picture"),
        ("m.onnx --size n=2", "no input has a size"),
    ]:
        assert cause in gradir.refuses(f"view {line}")
    with pytest.raises(gr.GraphError, match="not a Tensor"):
        gr.view(gr.input("x", (1,)))
    with pytest.raises(TypeError, match="size"):
        gr.view("m.onnx", "m.svg", size={"n": 2})
