"""Options without effect, sizes that were only assumed, and gradients checked on a kink."""

import warnings

import numpy as np
import pytest

import gradir as gr
from gradir.runtime import train
from tests.support.onnx_files import LABELS, X, save_mlp, save_model
from tests.support.trainee import DATA, step

TRAIN = "train m.onnx -o t.onnx --data d.npz --loss cross-entropy --optimizer sgd --lr 0.1"


@pytest.fixture(autouse=True)
def files(gradir):
    save_mlp("m.onnx")
    np.savez("d.npz", x=X, labels=LABELS)


def convolution(rate):
    x, w = gr.input("x", (1, 8, 8, 2)), gr.parameter("w", np.ones((3, 3, 2, 2)))
    return gr.Graph({"y": gr.nn.atrous_conv2d(x, w, rate, "SAME")})


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: gr.load("m.onnx", batch_norm="training"), "has no BatchNormalization"),
        (lambda: gr.load("m.onnx").with_sizes({"n": 8}), "no size named 'n'.*'N'"),
        (lambda: gr.load("m.onnx").with_sizes({"N": 8}).with_sizes({"N": 4}), "all fixed"),
        (lambda: train(gr.compile(step()), [DATA], seed=1, progress=False), "seed has no effect"),
        (lambda: gr.compile(step(), atrous="dilated"), "'atrous' has no effect.*no convolution"),
        (lambda: gr.optimize(step(), tune=True), "'tune' has no effect"),
        (lambda: gr.plan(step(), forms="direct"), "'forms' has no effect"),
        (lambda: gr.optimize(convolution(1), atrous="space-to-batch"), "no dilated convolution"),
        (lambda: gr.optim.Adam(0.1, no_decay="*bias"), "no_decay has no effect"),
    ],
)
def test_an_argument_without_effect_warns(call, message):
    with pytest.warns(UserWarning, match=message):
        call()


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    "line, subject",
    [
        (f"{TRAIN} --batch-norm training", "the batch norm mode 'training'"),
        (f"{TRAIN} --size N=2 --batch-size 6 --accumulate 2", "--accumulate"),
        (f"{TRAIN} --forms direct", "--forms"),
        ("optimize m.onnx -o o.onnx --atrous dilated", "--atrous"),
        ("run m.onnx --tune", "--tune"),
        ("check m.onnx --forms direct", "--forms"),
        ("profile m.onnx --runs 1 --forms direct", "--forms"),
        ("inspect m.onnx --plan --atrous dilated", "--atrous"),
        ("view m.onnx --atrous dilated", "--atrous"),
    ],
)
def test_a_flag_without_effect_warns_once(gradir, line, subject):
    said = gradir(line).err
    assert said.count("warning") == 1 and f"warning: {subject} has no effect" in said


def test_options_with_an_effect_do_not_warn():
    with warnings.catch_warnings(action="error"):
        written_out = gr.optimize(convolution(2), atrous="space-to-batch", forms="direct")
        gr.save(written_out, "s.onnx")
        gr.optimize(gr.load("s.onnx"), atrous="dilated")


def test_ordinary_training_warns_of_nothing(gradir):
    with warnings.catch_warnings(action="error"):
        gradir(f"{TRAIN} --validation d.npz --accumulate 2 --seed 1")


def test_a_window_that_does_not_fit_an_assumed_size_names_the_flags(gradir):
    text = """(float[N, 1, T] x) => (float[N, 1, U] y) { y = Conv(x, w) }"""
    save_model("m.onnx", text, w=np.ones((1, 1, 400)))
    for command in ("run", "check", "profile", "inspect --plan"):
        said = gradir.refuses(f"{command} m.onnx")
        assert "assumed sizes" in said and "T=32" in said and "--size" in said
        assert ("--data" in said) == (command != "inspect --plan")
    assert "unknown: with the assumed sizes" in gradir("inspect m.onnx").out
    assert "assumed" not in gradir.refuses("run m.onnx --size T=5")
    gradir("run m.onnx --size T=400")
    with pytest.raises(gr.ShapeError, match="sizes="):
        gr.plan(gr.load("m.onnx"))


def test_a_bad_label_is_named_by_its_row_in_the_file(gradir):
    np.savez("d.npz", x=X, y=np.where(np.arange(30) == 17, 255, LABELS))
    assert "255, in row 17 of 'labels' in the data" in gradir.refuses(f"{TRAIN} --batch-size 4")
    np.savez("d.npz", x=X, y=LABELS + 1)
    assert "numbered from 1" in gradir.refuses(f"{TRAIN} --batch-size 1")


@pytest.mark.parametrize(
    "body",
    [
        "d = Sub(mask, w)  n = Neg(d)  a = Relu(d)  b = Relu(n)  y = Sub(a, b)",
        "d = Sub(mask, w)  s = Mul(d, d)  y = Sqrt(s)",
        "d = Mul(mask, part)  e = Mul(d, ten)  f = Floor(e)  y = Mul(f, d)",  # 7, or 6.9999999
    ],
    ids=["two kinks", "norm at zero", "jump by rounding"],
)
def test_check_moves_off_a_kink(gradir, body):
    text = f"(float[N, 4] mask) => (float[N, 4] y) {{ {body} }}"
    save_model("m.onnx", text, w=[1] * 4, part=[0.7] * 4, ten=[10] * 4)
    assert "ok, off a kink" in gradir("check m.onnx").out


def test_check_blames_no_gradient_for_inputs_outside_the_domain(gradir):
    save_model("m.onnx", "(float[N, 4] x) => (float[N, 4] y) { y = Log(x) }")
    assert "result is not finite" in gradir.refuses("check m.onnx")


def test_check_reports_a_gradient_that_is_not_finite_on_real_data(gradir):
    save_model("m.onnx", "(float[N, 4] x) => (float[N, 4] y) { y = Sqrt(x) }")
    np.save("x.npy", np.zeros((2, 4)))
    assert "1 of 1 gradients are off" in gradir.refuses("check m.onnx --data x.npy")
