"""DeepLabV3 and MobileNetV2: published counts, and the same networks in plain NumPy."""

import itertools
from functools import partial

import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.models import DeepLabV3, MobileNetV2
from tests.support.checks import assert_all_close, assert_close


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (DeepLabV3, 42_004_074 - 2_365_205),  # torchvision's, less the auxiliary head
        (partial(DeepLabV3, depth=101, output_stride=16), 60_996_202 - 2_365_205),
        (MobileNetV2, 3_504_872),
        (partial(MobileNetV2, width_multiplier=0.5), 1_968_680),
        (partial(MobileNetV2, width_multiplier=1.4), 6_108_776),
    ],
)
def test_parameter_counts(make, count):
    assert sum(tensor.size for tensor in make().parameters.values()) == count


class Reference:
    """Layers in training mode, over arrays that are named as the model's weights are."""

    def __init__(self, arrays, prefix):
        self.arrays = {name.removeprefix(f"{prefix}/"): x for name, x in arrays.items()}

    def unit(self, name, x, stride=1, rate=1, top=np.inf, bottom=0):
        kernel = self.arrays[f"{name}/conv/kernel"]
        is_depthwise = kernel.shape[2] != x.shape[3]
        cells = zip(taps(x, len(kernel), stride, rate), itertools.chain(*kernel), strict=True)
        y = sum(tap * weight[0] if is_depthwise else tap @ weight for tap, weight in cells)
        y = (y - y.mean((0, 1, 2))) / np.sqrt(y.var((0, 1, 2)) + 1e-5)
        gamma, beta = (self.arrays[f"{name}/norm/{role}"] for role in ("gamma", "beta"))
        return np.clip(y * gamma + beta, bottom, top)

    def linear_unit(self, name, x, stride=1, rate=1):
        return self.unit(name, x, stride, rate, bottom=-np.inf)

    def head(self, x):
        return x @ self.arrays["head/kernel"].squeeze() + self.arrays["head/bias"]


def taps(x, size, stride, rate=1, fill=0):
    pad = (size // 2 * rate,) * 2
    padded = np.pad(x, [(0, 0), pad, pad, (0, 0)], constant_values=fill)
    for i, j in itertools.product(range(0, size * rate, rate), repeat=2):
        yield padded[:, i : i + x.shape[1] : stride, j : j + x.shape[2] : stride]


def stretched(x, axis, size):
    centres = (np.arange(size) + 0.5) * x.shape[axis] / size - 0.5
    return np.apply_along_axis(lambda row: np.interp(centres, range(len(row)), row), axis, x)


def plain_deeplab(arrays):
    net = Reference(arrays, "deeplab")
    x = np.max([*taps(net.unit("backbone/stem", arrays["x"], 2), 3, 2, fill=-np.inf)], 0)
    for stage, rates in enumerate([[1] * 3, [1] * 4, [1] + [2] * 5, [2, 4, 4]], 1):
        for block, rate in enumerate(rates, 1):
            name, stride = f"backbone/stage_{stage}/block_{block}", 1 + ((stage, block) == (2, 1))
            y = net.unit(f"{name}/second", net.unit(f"{name}/first", x), stride, rate)
            shortcut = net.linear_unit(f"{name}/shortcut", x, stride) if block == 1 else x
            x = np.maximum(net.linear_unit(f"{name}/third", y) + shortcut, 0)
    parts = [net.unit("aspp/point", x)]
    parts += [net.unit(f"aspp/atrous_{i}", x, rate=rate) for i, rate in [(1, 2), (2, 3), (3, 12)]]
    parts += [net.unit("aspp/image", x.mean((1, 2), keepdims=True)) + 0 * parts[0]]
    logits = net.head(net.unit("refine", net.unit("aspp/project", np.concatenate(parts, 3))))
    return stretched(stretched(logits, 1, arrays["x"].shape[1]), 2, arrays["x"].shape[2])


def plain_mobilenet(arrays):
    net = Reference(arrays, "mobilenet")
    x = net.unit("stem", arrays["x"], 2, top=6)
    for stage, count in enumerate([1, 2, 3, 4, 3, 3, 1], 1):
        for block in range(1, count + 1):
            name, stride = (
                f"stage_{stage}/block_{block}",
                1 + (block == 1 and stage in (2, 3, 4, 6)),
            )
            y = net.unit(f"{name}/expand", x, top=6) if stage > 1 else x
            y = net.linear_unit(f"{name}/project", net.unit(f"{name}/depthwise", y, stride, top=6))
            x = x + y if y.shape == x.shape else y
    return net.head(net.unit("last", x, top=6).mean((1, 2)))


SMALL = {
    "deeplab": (partial(DeepLabV3, width=2, rates=(2, 3, 12)), plain_deeplab),
    "mobilenet": (partial(MobileNetV2, width_multiplier=0.1), plain_mobilenet),
}


@pytest.mark.parametrize(("make", "reference"), SMALL.values(), ids=SMALL)
def test_values_and_gradients_are_those_of_the_plain_network(make, reference):
    # Resizing finds its weights in float32, which is exact for a factor of 8.
    rng, x = np.random.default_rng(0), gr.input("x", (3, 48, 40, 3), "float64")
    model = make(classes=4, dropout_rate=0, dtype="float64")
    y, sources = model(x, training=True), {"x": x, **model.parameters}
    slopes = gr.gradients(gr.sin(y).sum(), sources.values())
    graph = gr.Graph({"y": y} | {f"by {k}": d for k, d in zip(sources, slopes, strict=True)})
    arrays = {name: graph.state[name] for name in model.parameters}
    # Wide enough for relu6 to saturate, and no scale or offset is neutral.
    arrays |= {k: w + rng.normal(size=w.shape) for k, w in arrays.items() if w.ndim == 1}
    graph, arrays["x"] = graph.with_state(arrays), rng.normal(size=x.shape)
    found = evaluate(graph, {"x": arrays["x"]})
    assert_close(found["y"], reference(arrays), 1e-9)

    for _ in range(2):
        direction = {name: rng.normal(size=array.shape) for name, array in arrays.items()}
        ahead, behind = (
            np.sin(reference({k: arrays[k] + step * direction[k] for k in arrays})).sum()
            for step in (1e-10, -1e-10)
        )
        slope = sum((found[f"by {name}"] * direction[name]).sum() for name in arrays)
        assert slope == pytest.approx((ahead - behind) / 2e-10, rel=1e-4)


@pytest.mark.parametrize("name", SMALL)
def test_a_session_serves_images_of_any_size(name):
    x = gr.input("x", ("batch", "height", "width", 3))
    graph = gr.Graph({"y": SMALL[name][0](classes=4)(x, training=False)})
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 19, 34, 3))}
    assert_all_close(gr.compile(graph, threads=1).run(feeds), evaluate(graph, feeds), 1e-3)


@pytest.mark.parametrize("depth", [18, 50])
def test_a_smaller_output_stride_only_fills_in_features(depth):
    x = gr.constant(np.random.default_rng(0).normal(size=(1, 97, 70, 3)), "float64")
    features = {}
    for stride in (8, 16, 32):
        model = DeepLabV3(depth=depth, output_stride=stride, width=2, dtype="float64")
        features[stride] = evaluate(gr.Graph({"y": model.backbone(x, training=False)}))["y"]
    assert features[8].shape[1:3] == (13, 9) and features[32].any()
    assert_close(features[8][:, ::2, ::2], features[16], 1e-10)
    assert_close(features[8][:, ::4, ::4], features[32], 1e-10)


@pytest.mark.parametrize(("stride", "rates"), [(8, [12, 24, 36]), (16, [6, 12, 18])])
def test_the_default_rates_follow_the_output_stride(stride, rates):
    branches = DeepLabV3(depth=18, width=1, output_stride=stride).aspp.branches
    assert [branch.conv.rate[0] for branch in branches] == [1, *rates]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (DeepLabV3, {"depth": 20}, "depth.*18"),
        (DeepLabV3, {"output_stride": 4}, "output_stride.*16"),
        (DeepLabV3, {"width": 1, "rates": [0]}, "a rate"),
        (DeepLabV3, {"width": 0.5}, "width"),
        (MobileNetV2, {"width_multiplier": 0}, "width_multiplier"),
    ],
)
def test_bad_options_are_named(make, options, message):
    with pytest.raises(gr.OptionError, match=message):
        make(**options)
