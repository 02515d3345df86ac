import numpy as np
import pytest

import gradir as gr
from gradir import models, nn
from gradir.ir import OptionError, ShapeError, evaluate
from tests.support.checks import assert_close, run_exported

RNG = np.random.default_rng(0)


def value_of(tensor, **feeds):
    return evaluate(gr.Graph({"y": tensor}), feeds)["y"]


@pytest.mark.parametrize("axis", [1, 3])
def test_downsample_averages_windows_and_puts_an_odd_zero_channel_last(axis):
    images = RNG.normal(size=(2, 7, 9, 2)).astype("f")
    expected = np.zeros((2, 3, 3, 5), "f")
    expected[..., 1:3] = images[:, :6].reshape(2, 3, 2, 3, 3, 2).mean((2, 4))
    images, expected = np.moveaxis(images, 3, axis), np.moveaxis(expected, 3, axis)
    y = nn.downsample(gr.input("x", ("n", *images.shape[1:])), 5, (2, 3), axis)
    assert_close(run_exported(gr.Graph({"y": y}), {"x": images})["y"], expected)


def test_downsample_does_only_what_is_needed():
    x = gr.input("x", (100, 32, 32, 3))
    assert nn.downsample(x, 5, (2, 2)).shape == (100, 16, 16, 5)
    assert nn.downsample(x, 3, 1) is x


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: nn.downsample(x, 2, 2), ShapeError, "to 2 channels: it has more"),
        (lambda x: nn.downsample(x, 8, 2, axis=2), OptionError, "axis must be 1 or 3"),
        (lambda x: nn.downsample(x[0], 8, 2), ShapeError, "rank 4"),
        (lambda x: nn.ReversibleUnit("u", 7, 8), OptionError, "in_channels must be a multiple"),
        (lambda x: nn.ReversibleUnit("u", 8, 12, bottleneck=True), OptionError, "multiple of 8"),
        (lambda x: nn.ReversibleUnit("u", 8, 16).inverse(x, x), ShapeError, "cannot be inverted"),
        (
            lambda x: nn.ReversibleUnit("u", 8, 8, strides=2)(x, x, training=True),
            ShapeError,
            r"shortcut gives f32\[1, 2, 3, 4\], but the branch beside it f32\[1, 3, 3, 4\]",
        ),
        (lambda x: models.RevNet(units=[1, 1], widths=[8]), OptionError, "each stage needs"),
    ],
)
def test_what_does_not_fit_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build(gr.input("x", (1, 5, 6, 4)))


def test_a_coupling_follows_its_equations():
    unit = nn.Coupling("unit", lambda x, training: gr.sin(x), lambda x, training: x * x)
    x = RNG.normal(size=(3, 4))
    y = nn.ReversibleSequence("all", [unit])(gr.input("x", x.shape, "float64"), training=True)
    y1 = x[:, :2] + np.sin(x[:, 2:])
    assert_close(value_of(y, x=x), np.hstack([y1, x[:, 2:] + y1 * y1]), 1e-12)


@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_sequence_can_be_inverted(bottleneck):
    options = {"bottleneck": bottleneck, "dropout_rate": 0.5, "dtype": "float64"}
    body = nn.ReversibleSequence("all", [nn.ReversibleUnit(n, 16, 16, **options) for n in "ab"])
    x = RNG.normal(size=(2, 5, 4, 16))
    y = body(gr.input("x", x.shape, "float64"), training=False)
    assert np.abs(value_of(y, x=x) - x).mean() > 0.1
    assert_close(value_of(body.inverse(y), x=x), x, 1e-10)


@pytest.mark.parametrize(
    ("model", "count"),
    [(models.RevNet38, 464_890), (models.RevNet110, 1_729_194), (models.RevNet164, 1_748_778)],
)
def test_revnets_have_the_published_numbers_of_parameters(model, count):
    network = model()
    logits = network(gr.input("images", ("batch", 32, 32, 3)), training=False)
    graph = gr.Graph({"logits": logits})
    assert str(logits.type) == "f32[batch, 10]"
    assert graph.parameters.keys() == network.parameters.keys()
    assert sum(tensor.size for tensor in graph.parameters.values()) == count
