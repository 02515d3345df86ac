"""Drives the page as a user does. The `tab` fixture fails on a console message or a request."""

from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

import gradir as gr
from gradir.tools.viewer import page
from tests.support.browser import shared_tab, tab  # noqa: F401
from tests.support.networks import image_batch, image_step
from tests.support.viewed import AWKWARD_NAMES, awkward_graph, chain, dilated_pair, layered_step

# ruff: noqa: F811 - the tests name the imported fixtures


@pytest.fixture(scope="module")
def layers():
    return gr.view(layered_step(8), passes=False)


def least_gap(tab, selector):
    """Between any two of the elements, in pixels. It is negative if they overlap."""
    boxes = tab.rectangles(selector)
    sides = [("left", "right"), ("top", "bottom")]
    return min(
        max(max(a[start] - b[end], b[start] - a[end]) for start, end in sides)
        for a, b in combinations(boxes, 2)
    )


def test_blocks_open_and_close_and_boxes_never_overlap(tab, layers):
    tab.show(layers)
    overview = tab.titles()
    assert {"x", "layer0", "layer7", "loss"} <= set(overview) and "Tanh" not in overview

    tab.box("layer1").dblclick()
    assert {"dense", "norm", "Tanh"} <= set(tab.titles())
    tab.box("dense").locator(".toggle").click()
    assert {"MatMul", "kernel", "update"} <= set(tab.titles())
    assert "f32[batch, 4]" in tab.page.locator(".arrow text").all_text_contents()
    tab.find("layer2/norm gamma")
    assert least_gap(tab, ":is(.node, .block):not(.open) > .shape, .port rect") > 8
    assert least_gap(tab, ".arrow text") >= 0

    tab.press("Backspace")
    assert "gamma" not in tab.titles()
    tab.press("0")
    assert tab.titles() == overview


def test_search_select_and_jump_between_forward_and_gradient(tab, layers):
    tab.show(layers)
    tab.press("/")
    tab.page.keyboard.type("matmul layer3")
    assert tab.text("#results p") == "3 found"
    tab.press("Enter")
    assert tab.titles(".selected.forward") == ["MatMul"]
    assert tab.titles(".related.gradient") == ["MatMul", "MatMul"]
    for fact in ["layer3/dense", "viewed.py:", "f32[batch, 4]", "32 FLOP", "16 B", "transpose_a"]:
        assert fact in tab.text()

    tab.page.get_by_role("button", name="Go to gradient").click()
    assert tab.titles(".selected.gradient") == tab.titles(".related.forward") == ["MatMul"]
    tab.press("g")
    assert tab.titles(".selected.forward") == ["MatMul"]

    tab.box("kernel").click()
    tab.press("g")
    assert "f32[4, 4]" in tab.text() and tab.titles(".selected.gradient") == ["MatMul"]


def test_isolating_hiding_and_the_keyboard(tab, layers):
    tab.show(layers)
    everything = tab.titles()
    tab.find("tanh layer2 forward")
    tab.press("a")
    assert {"x", "layer1"} <= set(tab.titles()) and not {"layer3", "loss"} & set(tab.titles())
    assert not tab.titles(".node.gradient")
    tab.press("d")
    assert "loss" in tab.titles() and "x" not in tab.titles()
    tab.press("Escape")
    tab.page.locator("#legend .gradient").click()
    assert tab.titles(".node.forward") and not tab.page.locator("#world .node.gradient").count()
    assert tab.text("#banner") == "No gradient nodes. Show all"

    tab.press("0", "ArrowDown")
    (top,) = tab.titles(".selected")
    tab.press("h")
    assert top not in tab.titles()
    tab.press("Escape")
    assert tab.titles() == everything
    tab.box("layer4").click()
    tab.press("ArrowDown", "Enter")
    assert tab.titles(".open") == ["layer5"]


def test_pan_zoom_theme_and_vector_export(tab, layers):
    tab.show(layers)
    before = tab.box("layer0").bounding_box()
    tab.page.mouse.move(50, 400)
    tab.page.mouse.down()
    tab.page.mouse.move(90, 430)
    tab.page.mouse.up()
    moved = tab.box("layer0").bounding_box()
    assert (moved["x"] - before["x"], moved["y"] - before["y"]) == pytest.approx((40, 30), abs=0.1)
    tab.press("+")
    assert tab.box("layer0").bounding_box()["width"] > 1.2 * before["width"]

    def brightness():
        colour = tab.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0])

    assert brightness() > 200
    tab.press("t")
    assert brightness() < 50
    with tab.page.expect_download() as download:
        tab.page.click("#save")
    picture = ElementTree.parse(download.value.path())
    assert "layer7" in [text.text for text in picture.iterfind(".//{*}text")]
    assert all(rect.get("fill").startswith("rgb(") for rect in picture.iterfind(".//{*}rect"))


def test_stepping_through_the_passes(tab, monkeypatch):
    monkeypatch.setattr(page, "_LARGEST_PLAIN_DATA", 1000)  # as large graphs are stored
    tab.show(gr.view(dilated_pair(), atrous="space-to-batch", device="cpu"))
    assert not tab.titles(":has(> .badge)")
    tab.step("atrous")
    assert {"first", "second"} <= set(tab.titles(".block:has(> .badge)"))
    tab.find("SpaceToBatch")
    assert tab.titles(".selected.is-added") == ["SpaceToBatch"]
    tab.press("[")
    tab.page.locator("#steps [aria-current=true]", has_not_text="atrous").wait_for()
    tab.step("optimised")
    assert tab.titles(".selected.in-region") == ["SpaceToBatch"] and not tab.titles(".is-added")


def test_a_comparison_marks_each_kind_of_change(tab):
    before, after = chain([gr.sin, gr.exp, gr.tanh]), chain([gr.sin, gr.cos, gr.tanh], factor=3)
    tab.show(gr.view(before, diff=after))
    assert tab.titles(".is-added") == ["Cos"] and tab.titles(".is-removed") == ["Exp"]
    assert sorted(tab.titles(".is-changed")) == ["Tanh", "w"]
    tab.box("Tanh").click()
    assert (tab.text("#panel del"), tab.text("#panel ins")) == ("Exp", "Cos")


def test_measurements_point_at_the_first_nan(tab):
    graph = chain([gr.sin, gr.log, gr.exp])
    tab.show(gr.view(graph, inputs={"x": np.array([0.5, 1, -0.5])}, device="cpu"))
    tab.page.get_by_role("button", name="First NaN: Log").click()
    assert tab.titles(".selected") == ["Log"] and "NaN1 (33.3%)" in tab.text()
    assert tab.titles(":has(> .fault)") == ["Log", "Exp", "y"]
    assert tab.page.locator("#panel .histogram").count() == 1
    for overlay, selector in [("time", ".note"), ("values", ".bars"), ("memory", ".note")]:
        tab.page.select_option("#overlay", overlay)
        assert tab.page.locator(f".by-{overlay} .node {selector}").count()
    assert "peak 24 B" in tab.text("#timeline")
    tab.page.locator("#timeline svg").click(position={"x": 5, "y": 50})
    assert tab.titles(".selected") == ["Mul"]


def test_a_mask_of_infinities_does_not_hide_a_later_overflow(tab):
    x, keep = gr.input("x", (3,)), np.array([True, True, False])
    scores = gr.where(keep, x, -np.inf) + gr.input("bias", (3,))
    graph = gr.Graph({"weights": gr.exp(scores), "scaled": scores * 1e37})
    inputs = {"x": np.array([1, 100, 1]), "bias": np.array([-np.inf, 0, 0])}
    tab.show(gr.view(graph, inputs=inputs, device="cpu", passes=False))
    alarms = tab.page.locator("#banner .alarm").all_text_contents()
    assert [text.partition(",")[0] for text in alarms] == ["First infinity: Exp", "Infinity: Mul"]
    assert sorted(tab.titles(":has(> .alarming)")) == ["Exp", "Mul"]
    assert {"Where", "Add", "bias"} <= set(tab.titles(":has(> .fault)"))


def test_the_plan_has_each_kernel_with_its_members_and_its_source(tab):
    graph, inputs = chain([gr.sin, gr.log, gr.exp]), {"x": np.array([0.5, 1, -0.5])}
    tab.show(gr.view(graph, inputs=inputs, device="cpu", kernels="generated"))
    tab.page.get_by_role("button", name="First NaN: Log").click()
    assert "NaN1 (33.3%)" in tab.text()
    tab.page.get_by_role("button", name="K1 fused elementwise").click()
    tab.page.locator("#steps [aria-current=true]", has_text="plan").wait_for()
    members = ["Mul", "Sin", "Log", "Exp"]
    assert [row.split()[0] for row in tab.rows("#panel")] == members == tab.titles(".related")
    assert tab.page.locator(".node .badge").all_text_contents() == ["K1"] * 4
    assert "sin" in tab.text("#panel pre")
    tab.page.reload()
    tab.wait()
    assert tab.text("#panel h2") == "Kernel 1"
    tab.page.locator("#panel").get_by_role("button", name="Sin").click()
    assert tab.titles(".selected") == ["Sin"]


@pytest.mark.parametrize(("device", "word"), [("cpu", "restrict"), ("cuda", "__global__")])
def test_the_plan_needs_neither_inputs_nor_the_device(tab, device, word):
    tab.show(gr.view(chain([gr.sin]), device=device, kernels="generated"))
    tab.step("plan")
    tab.page.get_by_role("button", name="K1").click()
    assert word in tab.text("#panel pre")


def test_a_generated_step_has_times_on_its_layers_and_every_pass_draws(tab):
    tab.show(gr.view(image_step(), inputs=image_batch(2), device="cpu", kernels="generated"))
    strip, current = (tab.page.locator(f"#steps {s}").bounding_box() for s in ("", ">:last-child"))
    assert current["x"] + current["width"] <= strip["x"] + strip["width"] + 1
    tab.page.select_option("#overlay", "time")
    for layer in ("features", "head"):
        assert "s" in tab.box(layer, ".block").locator(".note").first.text_content()
    for name in ("forms", "primitives", "plan"):
        tab.step(name)
        assert {"features", "head"} <= set(tab.titles())
    assert "kernels" in tab.box("head", ".block").locator(".badge").text_content()


def test_an_output_shows_its_value(tab):
    graph = gr.Graph({"total": gr.sum(gr.input("x", (2,)))})
    tab.show(gr.view(graph, inputs={"x": [1.25, 2.0625]}, device="cpu"))
    tab.box("total", ".kind-output").click()
    assert "Value3.3125" in tab.text() and not tab.page.locator("#panel .histogram").count()


def test_names_stay_text(tab):
    tab.show(gr.view(awkward_graph()))
    assert set(AWKWARD_NAMES) <= set(tab.titles(".node"))
    assert {name.replace("/", "") for name in AWKWARD_NAMES} == set(tab.titles(".block"))
    for name in AWKWARD_NAMES[:2]:
        tab.find(f"input {name}")
        assert name in tab.text()
    assert tab.page.locator("img").count() == 0


def test_a_notebook_shows_the_page_in_a_frame(tab):
    tab.load(f"<!DOCTYPE html><meta charset=utf-8>{gr.view(awkward_graph())._repr_html_()}")
    titles = tab.page.frame_locator("iframe").locator(".node > .title")
    titles.first.wait_for()
    assert set(AWKWARD_NAMES) <= set(titles.all_text_contents())
