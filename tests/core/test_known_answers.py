"""Values that some framework has got wrong. test_sweep.py has those of the primitives."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from tests.support.checks import assert_close, run_exported
from tests.support.running import run, run_with_gradients

INF = np.inf
both_sizings = pytest.mark.parametrize("free", [(), (0, 1, 2)], ids=["fixed", "dynamic"])


def row(*values):
    """An image with one row and one channel."""
    return np.float32(values).reshape(1, 1, -1, 1)


def taps(*values):
    return np.float32(values).reshape(1, -1, 1, 1)


def assert_values(actual, *expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found.ravel(), np.ravel(wanted))


@both_sizings
def test_the_first_maximum_wins(free):
    x = np.float32([[1, 1, 1], [1, 0, 1], [1, 1, 1]]).reshape(1, 3, 3, 1)

    def pool(x):
        y, argmax = nn.max_pool_with_argmax(x, 2, 1, "VALID")
        weights = np.float32([11, 12, 13, 14])
        return argmax, gr.gradients(y.reshape(4), x, weights)

    assert_values(run(pool, x, free=free), [0, 1, 3, 5], [11, 12, 0, 13, 0, 14, 0, 0, 0])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("geometry", [(2, 2, "VALID"), (3, 2, "SAME"), (2, 1, "SAME")], ids=str)
def test_among_ties_the_gradient_goes_where_the_argmax_points(dtype, geometry):
    x = np.random.default_rng(0).integers(0, 4, (2, 7, 6, 3)).astype(dtype)

    def gradients(x):
        y, argmax = nn.max_pool_with_argmax(x, *geometry, include_batch_in_index=True)
        return argmax, gr.gradients(y, x), gr.gradients(nn.max_pool(x, *geometry), x)

    argmax, with_argmax, without = run(gradients, x)
    counts = np.bincount(argmax.ravel(), minlength=x.size)
    assert_values([with_argmax, without], counts, counts)


@pytest.mark.parametrize(
    ("values", "window", "dx"), [((1, 9, 2, 3), 2, [0, 2, 0, 1]), ((5, 5, 1), 3, [1, 0, 0])]
)
def test_the_pools_gradient_adds_where_windows_overlap_and_only_there(values, window, dx):
    found = run_with_gradients(lambda x: nn.max_pool(x, (1, window), 1, "VALID"), row(*values))
    assert_values(found[1:], dx)


@both_sizings
def test_padding_never_wins(free):
    def pool(x):
        y, argmax = nn.max_pool_with_argmax(x, (1, 3), (1, 2), "SAME")
        return y, argmax, gr.gradients(y, x)

    found = run(pool, row(-INF, -INF, -3, -2, -5).repeat(2, 1), free=free)
    assert_values(found, [-INF, -2, -2] * 2, [0, 3, 3, 5, 8, 8], [1, 0, 0, 2, 0] * 2)


@both_sizings
def test_the_average_counts_real_cells(free):
    found = run_with_gradients(lambda x: nn.avg_pool(x, 2, 2, "SAME"), row(1, 2, 3), free=free)
    assert_values(found, [1.5, 3], [0.5, 0.5, 1])


@pytest.mark.parametrize("free", [(), (2,)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("length", [5, 6])
def test_a_strided_convolution_leaves_unread_cells_without_gradient(length, free):
    def convolve(x, w):
        return nn.conv2d(x, w, (1, 2), "VALID")

    found = run_with_gradients(convolve, row(*range(1, length + 1)), taps(1, 2, 3), free=free)
    assert_values(found, [14, 26], [1, 2, 4, 2, 3, 0][:length], [4, 6, 8])


def test_transposed_convolution():
    def convolve(x, w):
        return nn.conv2d_transpose(x, w, (1, 1, 5, 1), (1, 2), "VALID")

    found = run_with_gradients(convolve, row(1, 2), taps(1, 2, 3))
    assert_values(found, [1, 2, 5, 4, 6], [6, 6], [3, 3, 3])


@pytest.mark.parametrize("atrous", ["auto", "space-to-batch", "dilated"])
def test_stride_and_dilation_together(atrous):
    x = gr.input("x", (1, 1, 8, 1))
    y = nn.conv2d(x, taps(1, 1, 1), (1, 2), [[0, 0], [0, 0], [3, 3], [0, 0]], dilations=(1, 3))
    found = gr.compile(gr.Graph({"y": y}), atrous=atrous).run({"x": row(*range(1, 9))})
    assert_values(found.values(), [5, 9, 15, 11])


@pytest.mark.parametrize("free", [(), (0,)], ids=["fixed", "dynamic"])
@pytest.mark.parametrize(
    ("x", "dx", "hessian"),
    [
        ([3, 0, 5], [0, 15, 0], [[0, 5, 0], [5, 0, 3], [0, 3, 0]]),
        ([0, 0, 5], [0, 0, 0], [[0, 5, 0], [5, 0, 0], [0, 0, 0]]),
    ],
)
def test_product_with_zeros(x, dx, hessian, free):
    def derivatives(x):
        first = gr.gradients(gr.prod(x), x)
        return first, gr.stack([gr.gradients(first[i], x) for i in range(3)])

    assert_values(run(derivatives, x, free=free), dx, hessian)


def test_norm_and_deviation_have_no_slope_at_zero():
    found = run_with_gradients(lambda x: gr.norm(x, axis=1), [[0, 0], [3, 4]])
    assert_values(found, [0, 5], [[0, 0], [0.6, 0.8]])
    assert_values(run_with_gradients(gr.std, [2, 2]), 0, [0, 0])


@pytest.mark.parametrize(
    ("function", "x", "y", "dx"),
    [
        (nn.relu, [-1, 0, 2], [0, 0, 2], [0, 0, 1]),
        (nn.leaky_relu, [-1, 0, 2], [-0.2, 0, 2], [0.2, 0.2, 1]),
        (nn.softplus, [-1e4, 0, 1e4], [0, np.log(2), 1e4], [0, 0.5, 1]),
        (nn.softmax, [-1e4, 1e4], [0, 1], [0, 0]),
        (nn.log_softmax, [-1e4, 1e4], [-2e4, 0], [1, -1]),
        (nn.gelu, [-1e4, 1e4], [0, 1e4], [0, 1]),
        (lambda x: nn.gelu(x, True), [-1e4, 1e4], [0, 1e4], [0, 1]),
        (nn.silu, [-1e4, 1e4], [0, 1e4], [0, 1]),
        (nn.elu, [-1e4, 1e4], [-1, 1e4], [0, 1]),
        (gr.logsumexp, [-INF, 1e4, 1e4], 1e4 + np.log(2), [0, 0.5, 0.5]),
        (
            lambda x: nn.sigmoid_cross_entropy_with_logits([1, 1, 0], x),
            *([-1e4, 0, 1e4], [1e4, np.log(2), 1e4], [-1, -0.5, 1]),
        ),
    ],
)
def test_kinks_and_extreme_inputs(function, x, y, dx):
    assert_values(run_with_gradients(function, x), y, dx)


def test_mean_cross_entropy_from_one_file_uses_each_batchs_size():
    logits, labels = gr.input("logits", ("n", 4)), gr.input("labels", ("n",), "int64")
    loss = gr.mean(nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    graph = gr.optimize(gr.Graph({"gradient": gr.gradients(loss, logits)}), device="cpu")
    for n in (1, 5, 7):
        feeds = {"logits": np.zeros((n, 4), "float32"), "labels": np.arange(n) % 4}
        expected = (0.25 - np.eye(4)[feeds["labels"]]) / n
        assert_close(run_exported(graph, feeds)["gradient"], expected)


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize(
    "function",
    [nn.sparse_softmax_cross_entropy_with_logits, lambda i, x: nn.embedding_lookup(x.T, i)[:, 0]],
)
def test_an_index_out_of_range_is_an_error_in_a_session_and_nan_in_a_file(function, bad):
    graph = gr.Graph({"y": function(gr.input("i", (2,), "int64"), gr.input("x", (2, 3)))})
    feeds = {"i": np.array([2, bad]), "x": np.ones((2, 3), "float32")}
    with pytest.raises(gr.GradirError, match="outside the range of the 3"):
        gr.compile(graph).run(feeds)
    assert np.isnan(run_exported(graph, feeds)["y"]).tolist() == [False, True]


def test_ignored_labels_count_for_nothing():
    def loss(labels, logits):
        return nn.cross_entropy(labels, logits, ignore_label=255)

    logits = [[0, 0], [5, -5]]
    found = run_with_gradients(loss, np.array([1, 255]), logits)
    assert_values(found, np.log(2), [[0.5, -0.5], [0, 0]])
    assert_values(run_with_gradients(loss, np.array([255, 255]), logits), 0, np.zeros(4))
    found = run_with_gradients(loss, np.array([1, 255]), [[-INF, 0, 0]] * 2)
    assert_values(found, np.log(2), [[0, -0.5, 0.5], [0, 0, 0]])
    found = run_with_gradients(
        lambda x: nn.mean_squared_error([1, np.nan], x, ignore_label=np.nan), [3, 7]
    )
    assert_values(found, 4, [4, 0])


def test_space_to_batch_refuses_a_dynamic_size_that_the_block_does_not_divide():
    y = nn.space_to_batch(gr.input("x", (1, "n")), [2], [[0, 0]])
    session = gr.compile(gr.Graph({"y": y}))
    assert session.run({"x": [[1, 2, 3, 4]]})["y"].tolist() == [[1, 3], [2, 4]]
    with pytest.raises(gr.FeedError, match="not a multiple of the block"):
        session.run({"x": [[1, 2, 3]]})


def test_one_number_is_a_square_block():
    found = run(lambda x: nn.batch_to_space(x, 2, [[0, 0]] * 2), [[[1]], [[2]], [[3]], [[4]]])
    assert found[0].tolist() == [[[1, 2], [3, 4]]]


def test_the_slope_of_leaky_relu_can_be_trained():
    assert_values(run_with_gradients(nn.leaky_relu, [-2, 0, 3], 0.5), [-1, 0, 3], [0.5, 0.5, 1], -2)


def test_top_k_takes_the_lower_index_among_equals():
    def top(x):
        values, indices = nn.top_k(x, 3)
        return values, indices, gr.gradients(values, x, [1, 2, 3])

    assert_values(run(top, [2, 7, 2, 7, 2]), [7, 7, 2], [1, 3, 0], [3, 1, 0, 2, 0])


def test_batch_norm_divides_by_the_biased_variance_and_returns_the_unbiased_one():
    found = run(lambda x: nn.fused_batch_norm(x, [1], [0], epsilon=0), row(1, 3), free=(2,))
    assert_values(found, [-1, 1], 2, 2)
    assert_values(run(lambda x: nn.fused_batch_norm(x, [1], [0]), row(5)), 0, 5, 0)


def test_statistics_survive_float16_and_a_large_mean():
    x = gr.input("x", (1, 1, 2, 1), "float16")
    results = nn.fused_batch_norm(x, [1], [0])
    assert [t.dtype for t in results] == ["float16", "float32", "float32"]
    found = evaluate(gr.Graph(results._asdict()), {"x": row(-1000, 1000)})
    assert_values(found.values(), [-1, 1], 0, 2e6)
    far = row(9999, 10001)
    assert_values(run(lambda x: nn.fused_batch_norm(x, [1], [0], epsilon=0).y, far), [-1, 1])
    assert_values(run(lambda x: nn.layer_norm(x, epsilon=0), far[..., 0]), [-1, 1])
