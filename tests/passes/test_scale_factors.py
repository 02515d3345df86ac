"""Adaptive scaling's formulas: known answers, and plain NumPy as the reference."""

from statistics import NormalDist

import numpy as np
import pytest

import gradir as gr
from gradir.passes import AdaptiveScale
from gradir.passes.precision import factors
from gradir.passes.precision.adaptive import AdaptiveSweep
from gradir.passes.precision.products import contraction
from tests.support.checks import run_exported

Z = NormalDist().inv_cdf(0.5005)


def value(tensor):
    return run_exported(gr.Graph({"y": tensor}), {})["y"]


def half(array):
    return gr.constant(array, "float16")


def product_factor(g, w, **options):
    """For the layer x @ w.T, whose input gradient is g @ w."""
    g, w = np.atleast_2d(g), np.atleast_2d(w)
    sums = contraction((half(np.zeros((len(g), w.shape[1]))) @ half(w.T)).node, 0)
    options = AdaptiveScale(**options)
    return value(factors.product_factor(half(g), half(w.T), sums, gr.constant(1.0), options))


def test_the_least_product_is_lifted_to_u_min():
    options = {"method": "element_wise_range", "u_min": 6e-8}
    assert product_factor(1e-5, 1e-4, **options) == 32
    assert product_factor(1e-5, 1e-4, **options, power_of_two=False) == pytest.approx(
        59.9, abs=0.05
    )


def test_each_method_follows_its_formula():
    rng = np.random.default_rng(0)
    g, w = (np.float16(rng.normal(size=shape) * 1e-3).astype(float) for shape in [(5, 7), (7, 3)])
    g[0, :3] = 0
    products = np.abs(g[:, :, None] * w)
    smallest = {
        "approx_range": Z * np.sqrt(np.mean(g**2) * np.mean(w**2) * 7 / 2),
        "element_wise_range": products[products > 0].min(),
        "abs_range": 7 * np.abs(g[g != 0]).min() * np.abs(w).min(),
    }
    for method, size in smallest.items():
        found = product_factor(g, w, method=method, power_of_two=False)
        assert found == pytest.approx(2.0**-14 / size, rel=1e-4), method
        assert product_factor(g * 0, w, method=method) == 1
    found = product_factor(
        g * 1e3, w * 1e5, method="element_wise_range", power_of_two=False, u_max=9
    )
    assert found == pytest.approx(9 / (7 * products.max() * 1e8), rel=2e-3)


@pytest.mark.parametrize("method", ["approx_range", "element_wise_range", "abs_range"])
@pytest.mark.parametrize("spread", [1, 16])
def test_overflow_wins_a_conflict(method, spread):
    g, w = np.random.default_rng(0).normal(0, spread, (2, 32, 32))
    factor = product_factor(g, w, method=method, u_min=1e-3, u_max=1e3)
    assert np.abs(factor * (g @ w)).max() < 1e3
    assert spread == 1 or factor <= 1


def test_the_scaled_gradient_itself_stays_in_range():
    assert product_factor([1e3, 1e-7], [[1e-7], [1e-7]], method="abs_range") == 4


def test_both_cast_forms_follow_their_formulas():
    g = np.float32(np.random.default_rng(0).normal(size=200) * 1e-8)
    g[:20] = 0

    def factor(g, lognormal):
        options = AdaptiveScale(power_of_two=False)
        return value(
            factors.cast_factor(gr.constant(g), gr.constant(1.0), options, lognormal=lognormal)
        )

    logarithms = np.log(np.abs(g[20:]))
    edge = np.exp(logarithms.mean() + logarithms.std() * NormalDist().inv_cdf(1e-3))
    assert factor(g, False) == pytest.approx(2.0**-14 / (Z * g.std()), rel=1e-4)
    assert factor(g, True) == pytest.approx(2.0**-14 / edge, rel=1e-4)
    assert factor(g * 0, False) == factor(g * 0, True) == factor(np.ones(3), False) == 1
    assert factor(g * 1e14, False) == pytest.approx(4096 / np.abs(g * 1e14).max())


@pytest.mark.parametrize(
    ("scales", "size", "merged"), [((1, 2), 1, 2), ((65536, 2), 1, 2), ((2, 4), 8192, 0.25)]
)
def test_branches_merge_at_the_largest_safe_scale(scales, size, merged):
    gs = np.random.default_rng(0).normal(size=(2, 1000)) * size
    scales = [gr.constant(float(scale)) for scale in scales]
    options = AdaptiveScale(u_max=65504 if size == 1 else 8192)
    assert value(factors.common_scale([half(g) for g in gs], scales, options)) == merged


def test_a_linear_layer_stores_a_scaled_input_gradient():
    rng = np.random.default_rng(0)
    x = gr.input("x", (3, 4), "float16")
    w, b = (gr.parameter(k, rng.normal(size=s), "float16") for k, s in [("w", (4, 5)), ("b", 5)])
    y, seed = x @ w + b, half(rng.normal(size=(3, 5)))

    class Recording(AdaptiveSweep):
        def finish(self, total):
            stored[total.shape] = total, self.scale_of(total)
            return super().finish(total)

    stored = {}
    options = AdaptiveScale(2, method="fixed", factor=2)
    scaled = Recording(y, seed, [x, w, b], options, None).run()
    tensors = [*stored[x.shape], *scaled, *gr.gradients(y, [x, w, b], seed)]
    graph = gr.Graph({str(index): tensor for index, tensor in enumerate(tensors)})
    g, scale, *found = run_exported(graph, {"x": np.float16(rng.normal(size=(3, 4)))}).values()
    assert scale == 4
    np.testing.assert_array_equal(g, 4 * found[3])
    for ours, plain in zip(found[:3], found[3:], strict=True):
        np.testing.assert_array_equal(ours, plain)
