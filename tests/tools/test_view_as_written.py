"""The page shows the model as its author wrote it, and says only what is so."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from onnx.helper import make_node

import gradir as gr
from tests.support.browser import shared_tab, tab  # noqa: F401
from tests.support.viewed import save_nodes, save_residual_network, segmenter

# ruff: noqa: F811 - the tests name the imported fixtures

LAPTOP, PHONE = (1366, 650), (375, 667)
CONVOLUTIONS = {
    "conv_0": "Conv 3x3, 1 to 4",
    **dict.fromkeys(["conv_1", "conv_2"], "Conv 3x3, rate 2, 4 to 4"),
    **dict.fromkeys(["conv_3", "conv_4", "conv_5"], "Conv 3x3, rate 4, 4 to 4"),
}


@pytest.fixture(scope="module")
def demo():
    inputs = {"images": np.random.default_rng(0).random((2, 8, 8, 1)), "labels": np.ones((2, 8, 8))}
    options = {"atrous": "space-to-batch", "device": "cpu", "kernels": "portable"}
    return gr.view(segmenter(training=True), inputs=inputs, **options)


@pytest.fixture(scope="module")
def resnet_file(tmp_path_factory):
    return save_residual_network(tmp_path_factory.mktemp("models") / "resnet.onnx")


@pytest.fixture(scope="module")
def resnet(resnet_file):
    return gr.view(resnet_file, passes=False)


def texts_of(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


def is_within(box, frame):
    return all(
        frame[start] - 1 <= box[start] and box[end] <= frame[end] + 1
        for start, end in [("left", "right"), ("top", "bottom")]
    )


# The overview


def test_the_page_opens_on_the_layers_in_order_with_captions_and_badges(tab, demo):
    tab.show(demo, (1280, 1400))
    assert tab.text("#steps [aria-current=true]") == "model"
    assert {name: tab.caption(name)[0] for name in CONVOLUTIONS} == CONVOLUTIONS
    assert "relu" in tab.caption("conv_3")[1] and tab.caption("head")[0] == "Dense 4 to 3"
    order = ["images", *CONVOLUTIONS, "head", "cross_entropy", "loss"]
    heights = [tab.box(title).bounding_box()["y"] for title in order]
    assert heights == sorted(heights)
    for name in ("model", "atrous", "plan"):
        tab.step(name)
        assert {title: tab.caption(title)[0] for title in CONVOLUTIONS} == CONVOLUTIONS
        assert tab.box("conv_4").locator(".badge").text_content() == "space-to-batch"
        assert not any("space-to-batch" in title for title in tab.titles())


def test_an_optimised_file_and_its_picture_still_show_the_layers(tab, tmp_path):
    optimised = gr.optimize(segmenter(training=False), atrous="space-to-batch", device="cpu")
    gr.save(optimised, tmp_path / "model.onnx")
    view = gr.view(tmp_path / "model.onnx", tmp_path / "model.svg")
    texts = texts_of(tmp_path / "model.svg")
    assert {name: texts[texts.index(name) + 1] for name in CONVOLUTIONS} == CONVOLUTIONS
    assert texts.count("[space-to-batch]") == 5 and "forward" in texts
    tab.show(view)
    assert {name: tab.caption(name)[0] for name in CONVOLUTIONS} == CONVOLUTIONS


def test_measurements_map_back_onto_the_model(tab, demo):
    def figures():
        tab.box("conv_4").click()
        layer = tab.fact("Time"), tab.fact("Peak memory")
        tab.press("Escape")
        return layer, tab.fact("Time"), tab.fact("Peak memory")

    tab.show(demo)
    on_model = figures()
    tab.find("conv 3x3 rate 4")
    assert tab.fact("dilations") == "(4, 4)" and tab.fact("Type") == "f32[2, 4, 8, 8]"
    assert "s" in tab.fact("Time") and tab.page.locator("#panel .histogram").count() == 1
    tab.press("0")
    tab.step("plan")
    assert figures() == on_model


def test_a_file_without_scopes_opens_on_its_residual_blocks(tab, resnet):
    tab.show(resnet)
    assert [t for t in tab.titles(".block") if "res" in t] == [f"res{i}" for i in range(16)]
    assert tab.caption("stem") == ["Conv 7x7, stride 2, 3 to 4", "with BatchNormalization, Relu"]
    assert tab.caption("fc")[0] == "Dense 4 to 100" and tab.caption("res3")[0].startswith("2 Conv")
    tab.box("res3").dblclick()
    assert tab.caption("res3_a")[0] == "Conv 3x3, rate 2, 4 to 4"


def test_a_mask_that_every_layer_reads_has_one_arrow_that_says_so(tab):
    y, mask = gr.input("x", (2, 4)), gr.input("mask", (2, 4))
    for number in range(6):
        with gr.scope(f"layer{number}"):
            y = gr.tanh(y * mask)
    tab.show(gr.view(gr.Graph({"y": y}), passes=False))
    assert "also to 5 later blocks" in tab.page.locator(".arrow text").all_text_contents()
    tab.box("layer4").dblclick()
    assert "from mask" in tab.page.locator(".port").all_text_contents()


# Names and search


def test_an_imported_node_shows_and_is_found_by_its_own_op_and_name(tab, resnet):
    tab.show(resnet)
    assert tab.hits("Gemm") == tab.hits("n117") == tab.hits("transB=1") == ["Gemm n117"]
    assert len(set(tab.hits("BatchNormalization"))) == 33
    assert len(tab.hits("dilations 2")) == len(tab.hits("rate 2")) == 16
    tab.find("n1")
    assert tab.titles(".selected") == ["BatchNormalization"] and "n1" in tab.text(".selected")
    assert {"Conv n0", "Relu n2", "stem_bn_var"} <= set(tab.rows("#panel"))


def test_the_passes_know_an_imported_node_by_its_op_and_name_too(tab, tmp_path):
    tab.show(gr.view(save_residual_network(tmp_path / "m.onnx", 1), device="cpu"))
    tab.find("Gemm")
    tab.step("plan")
    assert tab.titles(".selected") == ["MatMul"] and "Gemm n12" in tab.text(".selected")
    assert "MatMul Gemm n12" in tab.hits("gemm")


def test_search_lists_all_its_hits(tab):
    y = gr.input("x", (2,))
    for number in range(1100):
        y = gr.sin(y).named(f"wave{number}")
    tab.show(gr.view(gr.Graph({"y": y}), passes=False))
    assert len(tab.hits("sin wave")) >= 500
    assert tab.text("#results p") == "1,100 found"
    tab.page.locator("#results").evaluate("list => { list.scrollTop = list.scrollHeight }")
    tab.page.locator("#results .row").nth(999).wait_for(state="attached")
    tab.press("ArrowUp")
    assert tab.rows("#results") == [f"Sin wave{number}" for number in range(1100)]
    tab.press("Enter")
    assert tab.fact("Name") == "wave1099"


# Sizes


def test_flops_are_counted_at_the_sizes_that_inspect_assumes(tab, gradir, resnet_file):
    for size, sizes in [("", "height=32, width=32"), ("--size height=64", "height=64, width=32")]:
        total = re.search(r"FLOPs +([\d.]+) ", gradir(f"inspect {resnet_file} {size}").out)[1]
        for flags in ("--no-passes", "--raw"):
            gradir(f"view {resnet_file} -o m.html {flags} {size}")
            tab.show("m.html")
            assert float(tab.fact("FLOPs").split()[0]) == pytest.approx(float(total), rel=0.01)
            assert all(each in tab.text() for each in ["n=1", *sizes.split(", ")])
            assert tab.rows("#panel")[0] == "Conv n0"


def test_a_file_that_cannot_be_imported_has_the_flops_of_its_products(tab, gradir):
    nodes = [make_node("Conv", ["x", "w"], ["c"], "conv"), make_node("Add", ["c", "ghost"], ["y"])]
    save_nodes("m.onnx", nodes, ("n", 1, "side", "side"), w=np.ones((5, 1, 3, 3)))
    for flags, flops in [("", "81 kFLOP"), ("--size side=12", "9 kFLOP")]:
        gradir(f"view m.onnx {flags}")
        tab.show("m.html")
        assert tab.fact("FLOPs") == flops


def test_sizes_that_do_not_fit_give_no_flops_but_a_reason(tab, gradir):
    nodes = [make_node("Conv", ["x", "w"], ["y"])]
    save_nodes("m.onnx", nodes, (1, 1, "side", "side"), w=np.ones((1, 1, 70, 70)))
    assert "--size" in gradir("view m.onnx").out
    tab.show("m.html")
    assert "FLOP" not in tab.text("#overlay") and "has no FLOPs" in tab.text()


# Moving about


def there_and_back(tab):
    def selection():
        return tab.page.locator(".selected").get_attribute("data-id")

    start = selection()
    tab.press("g")
    assert tab.titles(".selected.gradient")
    tab.press("g")
    assert selection() == start


def test_the_way_back_from_a_gradient_leads_to_the_start_on_every_tab(tab, demo):
    tab.show(demo)
    names = tab.page.locator("#steps button:enabled > :first-child").all_text_contents()
    assert {"model", "atrous", "plan"} <= set(names)
    for name in names:
        tab.step(name)
        for query in ("conv_3 forward conv2d", "conv_3/kernel"):
            tab.find(query)
            there_and_back(tab)


@pytest.mark.parametrize(
    "command",
    ["grad m.onnx --wrt x stem_w", "train-step m.onnx --loss mse --optimizer sgd --lr 0.1"],
)
def test_and_in_the_files_that_commands_write(tab, gradir, command):
    nodes = [
        make_node("Conv", ["x", "stem_w", "b"], ["c"], "stem"),
        make_node("Tanh", ["c"], ["y"]),
    ]
    save_nodes("m.onnx", nodes, (1, 2, 5, 5), stem_w=np.ones((2, 2, 3, 3)), b=[1, 2])
    gradir(f"{command} -o out.onnx --forms direct")
    gradir("view out.onnx --no-passes")
    tab.show("out.html")
    count = len(tab.hits("stem conv forward"))
    assert count > 1
    for place in range(count):
        tab.page.fill("#search", "stem conv forward")
        tab.press(*["ArrowDown"] * place, "Enter")
        there_and_back(tab)
    tab.find("stem conv gradient")
    tab.press("g")
    assert tab.titles(".selected.forward") == ["Conv"]


def test_open_blocks_and_the_selection_survive_a_step_to_another_tab(tab, demo):
    tab.show(demo)
    tab.box("head").dblclick()
    tab.find("conv_4 conv 3x3")
    opened = sorted(tab.titles(".open"))
    for name in ("simplify", "atrous", "plan", "model"):
        tab.step(name)
        assert sorted(tab.titles(".open")) == opened
        assert tab.fact("Scope") == "conv_4" and tab.titles(".selected.forward") == ["Conv"]
    tab.press("g")
    tab.step("atrous")
    tab.press("g")
    assert tab.fact("Scope") == "conv_4" and tab.titles(".selected.forward") == ["Conv"]


def test_the_address_keeps_the_tab_the_overlay_and_the_selection(tab, demo):
    tab.show(demo)
    tab.step("plan")
    tab.page.select_option("#overlay", "time")
    tab.find("conv_2/kernel")
    address = tab.page.url
    tab.page.reload()
    tab.wait()
    assert tab.page.url == address and tab.text("#steps [aria-current=true]") == "plan"
    assert tab.fact("Name") == "conv_2/kernel" and tab.page.locator(".by-time").count()
    tab.page.evaluate("location.hash = 'tab=none&item=999999&kernel=0&overlay=constructor'")
    tab.page.locator("#steps [aria-current=true]", has_text="model").wait_for()


def test_the_keys_work_again_after_a_menu_or_a_button(tab, demo):
    tab.show(demo)
    tab.box("head").click()
    tab.page.focus("#overlay")
    tab.page.select_option("#overlay", "flops")
    tab.press("Enter")
    assert tab.titles(".open") == ["head"]
    for button in ("#zoom-in", "#theme", "#steps button", "#panel .actions button >> nth=1"):
        tab.page.locator(button).first.click()
        assert tab.page.evaluate("document.activeElement.id") == "canvas"


# Colours and screens


@pytest.mark.parametrize("overlay", ["time", "memory", "flops", "bytes"])
def test_an_overlay_spans_its_scale_and_is_not_red(tab, demo, overlay):
    tab.show(demo)
    tab.page.select_option("#overlay", overlay)
    colours = "(all, name) => all.map(each => getComputedStyle(each)[name])"
    fills = tab.page.locator(".shaded > .shape").evaluate_all(colours, "fill")
    scale = tab.page.locator("#legend .scale i").evaluate_all(colours, "backgroundColor")
    assert {scale[0], scale[-1]} < set(fills)
    channels = [[*map(float, re.findall(r"[\d.]+", fill))] for fill in fills]
    assert all(blue > red for red, _, blue in channels)
    ends = re.findall(r"[\d.]+ [^\d]+", tab.text("#legend .scale"))
    assert len(ends) == 2 and set(ends) <= set(tab.page.locator(".note").all_text_contents())


def test_a_saved_picture_has_the_legend(tab, demo):
    tab.show(demo)
    for overlay, words in [("role", "forward.*gradient.*update"), ("flops", "FLOPs: .*FLOP.*FLOP")]:
        tab.page.select_option("#overlay", overlay)
        with tab.page.expect_download() as download:
            tab.page.click("#save")
        assert re.search(words, " ".join(texts_of(download.value.path())[-3:]))


@pytest.mark.parametrize("model", ["demo", "resnet"])
def test_the_overview_fits_a_laptop_and_can_be_read(tab, request, model):
    tab.show(request.getfixturevalue(model), LAPTOP)
    (stage,), (controls,) = tab.rectangles("#stage"), tab.rectangles("#controls")
    boxes = tab.rectangles(".shape")
    assert all(is_within(box, stage | {"top": controls["bottom"]}) for box in boxes)
    zoom = float(re.search(r"scale\((.*)\)", tab.page.get_attribute("#world", "transform"))[1])
    assert 13 * zoom > 11  # a title's size in pixels
    for box, text in zip(boxes, tab.rectangles(":is(.node, .block) > .title"), strict=True):
        assert is_within(text, box)


def test_the_panel_closes_and_the_picture_takes_its_room(tab, demo):
    tab.show(demo, LAPTOP)
    tab.page.click("#close-panel")
    tab.box("head").click()
    assert not tab.page.is_visible("#panel") and tab.rectangles("#stage")[0]["width"] == LAPTOP[0]
    tab.press("p")
    assert tab.text("#panel h2") == "head" and tab.page.is_visible("#panel")


def test_the_page_works_on_a_phone(tab, demo):
    tab.show(demo, PHONE)
    screen = {"left": 0, "top": 0, "right": PHONE[0], "bottom": PHONE[1]}
    controls = "header > button, #search, #controls :is(button, select), #steps > :last-child"
    assert all(is_within(box, screen) for box in tab.rectangles(controls))
    assert tab.rectangles("#stage")[0]["height"] > 480
    tab.page.fill("#search", "conv_5 conv 3x3")
    assert is_within(tab.rectangles("#results")[0], screen)
    tab.page.locator("#results .row").first.click()
    tab.wait()
    (stage,), (panel,) = tab.rectangles("#stage"), tab.rectangles("#panel")
    assert is_within(panel, screen) and panel["width"] == stage["width"] == PHONE[0]
    assert is_within(tab.rectangles(".selected > .shape")[0], stage)


# Comparisons


def test_a_file_and_its_optimised_form_differ_only_in_form(tab, gradir):
    nodes = [make_node("Conv", ["x", "w"], ["y"], dilations=[2, 2], pads=[2] * 4)]
    save_nodes("m.onnx", nodes, (1, 2, 8, 8), w=np.arange(36).reshape(2, 2, 3, 3))
    gradir("optimize m.onnx -o fast.onnx --atrous space-to-batch --forms direct")
    assert "only in form" in gradir("view m.onnx --diff fast.onnx").out
    tab.show("m.html")
    assert tab.text("#verdict").startswith("They differ only in form")
    assert "Transpose" in [row.split()[0] for row in tab.rows("#panel section:has-text('added')")]
    Path("copy.onnx").write_bytes(Path("m.onnx").read_bytes())
    gradir("view m.onnx --diff copy.onnx")
    tab.show("m.html")
    assert tab.text("#verdict") == "No differences." and not tab.titles(".is-changed")


def test_dropout_ratios_and_swapped_outputs_differ_in_meaning(tab, tmp_path):
    old, new = (
        save_nodes(tmp_path / f"{ratio}.onnx", [make_node("Dropout", "xr", "y")], r=ratio)
        for ratio in (0.5, 0.1)
    )
    tab.show(gr.view(old, diff=new))
    assert "in meaning: a Dropout's ratio was 0.5 and is 0.1" in tab.text("#verdict")
    assert tab.titles(".is-changed") == ["Dropout"]

    nodes = [make_node("Sin", "x", "a"), make_node("Cos", "x", "b")]
    old, new = (save_nodes(tmp_path / f"{ys}.onnx", nodes, outputs=ys) for ys in ("ab", "ba"))
    tab.show(gr.view(old, diff=new))
    assert "in meaning: their outputs come in another order" in tab.text("#verdict")
    assert sorted(tab.titles(".is-changed")) == ["a", "b"]
