"""Bad files get one clear error, quickly. GRADIR_SEEDS=0:5000 damages many more."""

import os
import random
import tracemalloc

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir.ir.errors import GradirError
from gradir.onnx import import_model, limits
from tests.core.test_load_semantics import CASES
from tests.support.onnx_models import make_model

SEEDS = range(*map(int, os.environ.get("GRADIR_SEEDS", "0:200").split(":")))
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def dense():
    return make_model("g (float[n, 3] x) => (y) { y = MatMul(x, w) }", w=np.ones((3, 20)))


def with_external_data(folder, location, **more):
    model = dense()
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **more}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"PK\x03\x04 and so on", "PyTorch checkpoint"),
        (b"<!DOCTYPE html>", "web page"),
        (b"just some notes\n", "not an ONNX model"),
        (b"ir_version: 10 graph { nod", "not a valid ONNX model in text form"),
        (b"<ir_version: 10> g (float[", "not a valid ONNX model in text form"),
        (dense().SerializeToString()[:100], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(contents, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(gr.FileError, match=message):
        gr.load(tmp_path / "model.onnx")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(gr.FileError, match="No such file"):
        gr.load(tmp_path / "model.onnx")
    with pytest.raises(gr.FileError, match="is a folder"):
        gr.load(tmp_path)


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside"
    folder.mkdir()
    outside.write_bytes(bytes(240))
    (folder / "link").symlink_to(outside)
    (folder / "short").write_bytes(bytes(239))
    (folder / "pointer").write_bytes(LFS_POINTER)
    refusals = {
        **dict.fromkeys(["../outside", outside, "link"], "outside the model's folder"),
        "absent": "is missing",
        "short": "is truncated",
        "pointer": "Git LFS pointer",
    }
    for location, message in refusals.items():
        with pytest.raises(gr.FileError, match=message):
            gr.load(with_external_data(folder, location))
    for entry in {"offset": -1}, {"offset": "four"}, {"length": 8}:
        with pytest.raises(gr.FileError, match="does not fit its shape"):
            gr.load(with_external_data(folder, "short", **entry))


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(float[2] x) => (y) { a = Add(x, y) y = Sin(a) }", 21, "has a cycle: '.' -> '.'"),
        ("(float[2] x) => (y) { y = Add(x, z) }", 21, "'z' is needed, but nothing gives it"),
        ("(float[2] x) => (y) { y = Sin(x) y = Cos(x) }", 21, "two nodes give"),
        ("(float[2] x) => (y) { [here] y = Sine(x) }", 21, r"'here' \(Sine\): there is no such op"),
        ("(float[2] x) => (y) { y = Sin<axis=1>(x) }", 21, "Unrecognized attribute"),
        ("(float[2] x, float[3] z) => (y) { y = Add(x, z) }", 21, "2 and 3 do not broadcast"),
        ("(bfloat16[2] x) => (y) { y = Neg(x) }", 21, "element type bfloat16"),
        ("(float[] x) => (y) { y = Neg(x) }", 21, "no known rank"),
        ("(seq(float[2]) x) => (y) { y = SequenceLength(x) }", 21, "not a tensor"),
        ("(float[2] x) => (y) { y = BitCast<to=6>(x) }", 26, "opset 21 lacks BitCast"),
        ("(float[2] x) => (y) { y = Neg(x) }", 6, "reads opset 7 and later"),
        ("(float[2] x) => (y) { y = Neg(x) }", 999, "upgrade onnx"),
    ],
)
def test_a_model_that_makes_no_sense(text, opset, message, tmp_path):
    onnx.save(make_model(f"g {text}", opset), tmp_path / "model.onnx")
    with pytest.raises(gr.FileError, match=message):
        gr.load(tmp_path / "model.onnx")


def nested_functions(depth, calls, last="y = Sin(x)"):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    text = "g (float[2] x) => (y) { y = local.F0(x) }"
    for level in range(depth):
        body = " ".join(f"v{i + 1} = local.F{level + 1}(v{i})" for i in range(calls))
        text += f"{header} F{level} (v0) => (v{calls}) {{ {body} }}"
    return make_model(f"{text} {header} F{depth} (x) => (y) {{ {last} }}", domains=', "local": 1')


def test_limits_on_nesting_and_on_nodes():
    assert len(import_model(nested_functions(limits.MAX_NESTING - 1, 1)).nodes) == 2
    for model in nested_functions(limits.MAX_NESTING, 1), nested_functions(1, 1, "y = local.F0(x)"):
        with pytest.raises(gr.FileError, match="nest more than"):
            import_model(model)
    with pytest.raises(gr.FileError, match=r"expands to [\d,]{14,} nodes"):
        import_model(nested_functions(12, 10))


@pytest.mark.parametrize(
    "huge",
    ["c = ConstantOfShape(shape)", "c = Tile(cell, shape)", "c = Range(zero, many, one)"],
)
def test_a_huge_constant_is_left_unfolded(huge, tmp_path):
    text = f"g (float x) => (y) {{ {huge} d = Cos(c) e = ReduceMax<keepdims=0>(d) y = Add(x, e) }}"
    model = make_model(text, shape=[10**5, 10**5], cell=[[2.0]], zero=0.0, many=1e10, one=1.0)
    tracemalloc.start()
    gr.save(gr.optimize(import_model(model)), tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8 and (tmp_path / "model.onnx").stat().st_size < 10**4


def test_the_formula_of_a_size_does_not_grow_without_bound():
    steps = " ".join(f"v{i + 1} = Slice(v{i}, a, b, axes, steps)" for i in range(12))
    model = make_model(
        f"g (float[n] v0) => (v12) {{ {steps} }}", a=[-90], b=[-99], axes=[0], steps=[-2]
    )
    assert len(str(import_model(model).outputs["v12"].shape)) <= limits.MAX_SIZE_EXPRESSION + 3


def test_a_size_beyond_64_bits_is_an_error(tmp_path):
    text = "g (float[n] x) => (y) { n = Size(x) m = Mul(n, big) y = Mul(m, big) }"
    with pytest.raises(GradirError, match="64 bits"):
        gr.save(import_model(make_model(text, big=2**62)), tmp_path / "model.onnx")


def damage(model, rng):
    """Bytes changed at random seldom parse, so most of the damage is done to the structure."""
    node = rng.choice(model.graph.node)
    odd = rng.choice([-(2**63), -7, -2, -1, 0, 1, 2, 3, 1000, 2**31, 2**63 - 1])
    integers = [t for t in model.graph.initializer if t.data_type == t.INT64]
    match rng.randrange(9):
        case 0:
            node.op_type = rng.choice(sorted({s.name for s in onnx.defs.get_all_schemas()}))
        case 1:
            names = ["", "x", *(tensor.name for tensor in model.graph.initializer)]
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 2 if node.attribute:
            attribute = rng.choice(node.attribute)
            if attribute.ints:
                attribute.ints[rng.randrange(len(attribute.ints))] = odd
            else:
                attribute.i = odd
        case 3 if integers:
            tensor = rng.choice(integers)
            array = onnx.numpy_helper.to_array(tensor).copy()
            array.flat[rng.randrange(array.size)] = odd
            tensor.raw_data = array.tobytes()
        case 4:
            rng.choice(model.graph.input[0].type.tensor_type.shape.dim).dim_value = odd
        case 5:
            model.opset_import[0].version = rng.randrange(7, 30)
        case 6:
            return model.SerializeToString()[: rng.randrange(model.ByteSize())]
        case _:
            contents = bytearray(model.SerializeToString())
            contents[rng.randrange(len(contents))] ^= 1 << rng.randrange(8)
            return bytes(contents)
    return model.SerializeToString()


@pytest.mark.filterwarnings("ignore:.*is kept as it is")
def test_damage_never_gives_a_traceback_or_a_partial_file(tmp_path):
    source, target, loaded = tmp_path / "in.onnx", tmp_path / "out.onnx", 0
    for seed in SEEDS:
        rng, model = random.Random(seed), onnx.ModelProto()
        model.CopyFrom(rng.choice(CASES).values[0])
        source.write_bytes(damage(model, rng))
        try:
            gr.save(gr.load(source), target, device="cpu")
            onnx.checker.check_model(target)
            target.unlink()
            loaded += 1
        except GradirError:
            assert list(tmp_path.iterdir()) == [source]
        except Exception as error:
            error.add_note(f"with GRADIR_SEEDS={seed}:{seed + 1}")
            raise
    assert len(SEEDS) < 100 or 0 < loaded < len(SEEDS)
