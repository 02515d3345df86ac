"""Imported loops give onnxruntime's values, and gradients that match its differences."""

import numpy as np
import pytest

import gradir as gr
from gradir.onnx.importer import import_model
from tests.support.checks import assert_all_close, assert_close, run_exported
from tests.support.onnx_models import make_model, run_in_onnxruntime

SCALARS = {"zero": 0, "one": 1, "two": 2, "three": 3, "yes": True, "no": False, "huge": 2**63 - 1}
VECTORS = {"first": [0], "ones": [1], "far": [10**9]}


def loop(operands, body, results="", after="y = Identity(last)", carry="", time="t"):
    """A Loop over x of shape (t, n, 3), which carries h from x[0]. The body gives `on` and `g`."""
    text = f"""g (double[{time}, n, 3] x) => (y) {{
        bound = Constant<value = double {{9}}>()  half = Constant<value = double {{0.5}}>()
        shape = Shape(x)  length = Gather(shape, zero)  start = Gather(x, zero)  {operands}
        <body = b (int64 i, bool go, double[n, 3] h {carry}) => (bool on, double[n, 3] g {results})
        {{ {body} }}>  {after} }}"""
    constants = SCALARS | VECTORS
    return make_model(text, **{k: v for k, v in constants.items() if k in text})


def counter(first, test, stride="one", limit='""'):
    """The counter c, compared with `length` or 0 by `test`, picks the row that a step reads."""
    return loop(
        f"end = Sub(length, one)  begins = {test.format(first)}"
        f"  last, final, y = Loop({limit}, begins, start, {first})",
        f"row = Gather(x, c)  s = Add(h, row)  g = Sin(s)  out = Mul(g, h)"
        f"  d = {stride}  on = {test.format('d')}",
        results=", int64 d, double[n, 3] out",
        carry=", int64 c",
        after="",
    )


GROWS = "a = Abs(h)  s = Sin(start)  b = Mul(s, s)  c = Add(a, b)  g = Add(c, half)"
UNTIL_LARGE = f"{GROWS}  m = ReduceMax<keepdims=0>(g)  on = Less(m, bound)"
WITH_ROWS = {"body": f"{UNTIL_LARGE}  out = Sin(g)", "results": ", double[n, 3] out", "after": ""}

CASES = {
    "counting up": ("Scan", counter("zero", "Less({}, length)", "Add(c, one)")),
    "counting in twos from 1": ("Scan", counter("one", "LessOrEqual({}, end)", "Add(two, c)")),
    "counting down": ("Scan", counter("end", "GreaterOrEqual({}, zero)", "Sub(c, one)", "huge")),
    "counting to a trip count": (
        "Scan",
        counter("zero", "Less({}, length)", "Add(c, one)", "three"),
    ),
    "doubling": ("While", counter("one", "Less({}, length)", "Mul(c, two)")),
    "comparing floats, with x carried unchanged and sliced in strides, as by tf2onnx": (
        "Scan",
        loop(
            'last, final, same = Loop("", yes, start, zero, x)',
            "at = Unsqueeze(c, first)  part = Slice(z, at, far, first, far)"
            "  row = Squeeze(part, first)  s = Add(h, row)  g = Sin(s)  d = Add(c, one)"
            "  p = Cast<to=1>(d)  q = Cast<to=1>(length)  on = Less(p, q)  w = Identity(z)",
            results=", int64 d, double[t, n, 3] w",
            carry=", int64 c, double[t, n, 3] z",
        ),
    ),
    "a sliding window": (
        "Scan",
        loop(
            'steps = Sub(length, one)  last = Loop(steps, "", start)',
            "at = Unsqueeze(i, first)  end = Add(at, two)  part = Slice(x, at, end, first)"
            "  row = ReduceSum<keepdims=0>(part, first)  s = Add(h, row)  g = Sin(s)"
            "  on = Identity(go)",
        ),
    ),
    "reading one list and appending to another, as by torch.jit.script": (
        "Scan",
        loop(
            "rows = SplitToSequence<keepdims=0>(x, one)  count = SequenceLength(rows)"
            "  begun = SequenceConstruct(start)  last, all = Loop(count, yes, start, begun)",
            "row = SequenceAt(rows, i)  s = Add(h, row)  g = Sin(s)  on = Identity(go)"
            "  some = SequenceInsert(list, g)  more = SequenceInsert(some, s)",
            results=", seq(double[n, 3]) more",
            carry=", seq(double[n, 3]) list",
            after="z = SequenceAt(all, two)  end = SequenceInsert(all, z)"
            "  y = ConcatFromSequence<axis=1>(end)",
        ),
    ),
    "a carry that grows over known steps": (
        None,
        loop(
            'last = Loop(three, "", start)',
            "s = Sin(h)  g = Concat<axis=0>(h, s)  on = Identity(go)",
        ),
    ),
    "a condition": ("While", loop('last = Loop("", yes, start)', UNTIL_LARGE)),
    "a condition and a trip count": ("While", loop("last = Loop(length, yes, start)", UNTIL_LARGE)),
    "a condition, with rows": ("While", loop('last, y = Loop("", yes, start)', **WITH_ROWS)),
    "a trip count from the data, with rows": (
        "While",
        loop(
            "p = ReduceL1<keepdims=0>(start)  q = Cast<to=7>(p)  r = Add(q, one)"
            "  last, y = Loop(r, yes, start)",
            **WITH_ROWS,
        ),
    ),
}


def gradient_graph(model):
    graph = import_model(model)
    y, x = graph.outputs["y"], graph.inputs["x"]
    dx = gr.gradients(gr.sin(y), x)
    return gr.Graph({"y": y, "dx": dx, "hvp": gr.gradients(dx, x, gr.cos(x))})


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives(name):
    kind, model = CASES[name]
    kinds = {node.op.kind for node in import_model(model).nodes if node.op.bodies}
    assert kinds == {kind} - {None}
    session, rng = gr.compile(gradient_graph(model)), np.random.default_rng(0)
    for shape in [(2, 1, 3), (7, 2, 3)]:
        x, step = rng.normal(size=shape), 1e-6
        found, direction = session.run({"x": x}), np.cos(x)
        y, above, below = (
            run_in_onnxruntime(model, {"x": x + k * step * direction})["y"] for k in (0, 1, -1)
        )
        assert_close(found["y"], y, 1e-10)
        slope = np.sum(np.sin(above) - np.sin(below)) / (2 * step)
        assert_close(np.sum(found["dx"] * direction), slope, 1e-6)
        above, below = (session.run({"x": x + k * step * direction})["dx"] for k in (1, -1))
        assert_close(found["hvp"], (above - below) / (2 * step), 1e-6)


def test_a_counted_loop_has_as_many_rows_as_its_input():
    graph = import_model(CASES["counting up"][1])
    assert graph.outputs["y"].shape == graph.inputs["x"].shape


def test_a_loop_of_no_steps_has_no_rows_and_passes_the_gradient_on():
    operands = "m = ReduceMax<keepdims=0>(x)  c = Less(bound, m)  last, rows = Loop(two, c, start)"
    after = "z = ReduceSum<keepdims=0>(rows, first)  y = Add(z, last)"
    graph = gradient_graph(loop(operands, **WITH_ROWS | {"after": after}))
    x = np.random.default_rng(0).normal(size=(1, 2, 3))
    expected = {"y": x[0], "dx": np.cos(x), "hvp": -np.sin(x) * np.cos(x)}
    for found in (gr.compile(graph).run({"x": x}), run_exported(graph, {"x": x})):
        assert_all_close(found, expected)


def test_the_gradient_of_rows_survives_a_file_and_the_checker(tmp_path):
    model, feeds = CASES["a condition, with rows"][1], {"x": np.full((1, 2, 3), 0.7)}
    graph = gradient_graph(model)
    gr.save(gr.optimize(graph), tmp_path / "grad.onnx")
    found = gr.compile(gr.load(tmp_path / "grad.onnx")).run(feeds)
    assert_all_close(found, gr.compile(graph).run(feeds))
    assert gr.check_gradients(graph.outputs["y"], [graph.inputs["x"]], feeds)


def test_a_window_that_may_leave_its_axis_is_not_taken_for_one_of_fixed_width():
    body = (
        "at = Unsqueeze(i, first)  end = Add(at, two)  part = Slice(x, at, end, first)"
        "  row = ReduceSum<keepdims=0>(part, first)  g = Add(h, row)  on = Identity(go)"
    )
    model = loop('last = Loop(length, "", start)', body, time="4")
    feeds = {"x": np.random.default_rng(0).normal(size=(4, 2, 3))}
    found = gr.compile(gradient_graph(model)).run(feeds)
    assert_close(found["y"], run_in_onnxruntime(model, feeds)["y"])
