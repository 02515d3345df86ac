import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.nn import initializers
from tests.support.checks import assert_close
from tests.support.running import run, run_with_gradients

IMAGES = gr.input("images", ("n", 6, 5, 4))


def initial(tensor):
    return tensor.op.value


def test_initial_values_depend_on_the_name_and_the_seed_alone():
    first, other = nn.Dense("a", 3, 4), nn.Dense("b", 3, 4)
    np.testing.assert_array_equal(initial(nn.Dense("a", 3, 4).kernel), initial(first.kernel))
    for different in (other, nn.Dense("a", 3, 4, seed=1)):
        assert (initial(different.kernel) != initial(first.kernel)).all()


def test_parts_inherit_the_name_the_seed_and_the_element_type():
    with gr.scope("net"):
        layer = nn.MultiHeadAttention("attention", 4, 2, use_bias=False, seed=3, dtype="float64")
    roles = ["query", "key", "value", "output"]
    assert list(layer.parameters) == [f"net/attention/{role}/kernel" for role in roles]
    assert (layer.key.seed, layer.key.kernel.dtype) == (3, "float64")
    assert (nn.Dense("after", 1, 1).seed, nn.Dense("after", 1, 1).dtype) == (0, "float32")


@pytest.mark.parametrize(
    ("initializer", "variance"),
    [
        (initializers.he_normal, 2 / 240),
        (initializers.he_uniform, 2 / 240),
        (initializers.lecun_normal, 1 / 240),
        (initializers.glorot_normal, 2 / (240 + 600)),
        (initializers.glorot_uniform, 2 / (240 + 600)),
        (initializers.orthogonal, 1 / 240),
        (initializers.truncated_normal(0.5), 0.25 * 0.774),
    ],
)
def test_initializers_have_their_variance(initializer, variance):
    kernel = initial(nn.Conv2d("conv", 40, 100, (3, 2), kernel_initializer=initializer).kernel)
    assert kernel.var() == pytest.approx(variance, rel=0.03)
    assert abs(kernel.mean()) < 0.03 * kernel.std()


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal_has_singular_values_of_one(shape):
    assert_close(
        np.linalg.svd(initializers.orthogonal(shape, np.random.default_rng(0)))[1], np.ones(3)
    )


def test_batch_norm_trains_on_the_batch_and_infers_from_its_averages():
    x, layer = gr.input("x", ("n", 1)), nn.BatchNorm("norm", 1, momentum=0.9, epsilon=0)
    training = gr.compile(gr.Graph({"y": layer(x, training=True)}))
    assert_close(training.run({"x": [[1], [3]]})["y"], [[-1], [1]])
    assert_close(training.state["norm/moving_mean"], [0.2])
    assert_close(training.state["norm/moving_variance"], [0.9 + 0.1 * 2])
    inference = gr.Graph({"y": layer(x, training=False)}).with_state(training.state)
    assert not inference.updates
    assert_close(gr.compile(inference).run({"x": [[1.3]]})["y"], [[1.1 / np.sqrt(1.1)]])


@pytest.mark.parametrize(
    "make",
    [
        lambda **f: nn.Conv2d("a", 4, 6, (3, 2), strides=(2, 1), groups=2, bias_initializer=1, **f),
        lambda **f: nn.Conv2dTranspose("a", 4, 6, 3, strides=2, bias_initializer=range(6), **f),
        lambda **f: nn.GroupNorm("a", 4, 2, **f),
        lambda **f: nn.InstanceNorm("a", 4, **f),
        lambda **f: lambda x: nn.BatchNorm("a", 4, **f)(x, training=True),
    ],
)
def test_both_data_formats_give_the_same(make):
    def channels_first(x):
        return gr.moveaxis(make(data_format="NCHW")(gr.moveaxis(x, 3, 1)), 1, 3)

    x = np.random.default_rng(0).normal(size=(2, 6, 5, 4)).astype("float32")
    assert_close(run(channels_first, x, free=(0, 1, 2))[0], run(make(), x, free=(0, 1, 2))[0])


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"kernel_size": 3, "strides": 2}, (12, 10)),
        ({"kernel_size": 3, "strides": 2, "padding": "VALID"}, (13, 11)),
        ({"kernel_size": 1, "strides": 2, "padding": "VALID"}, (12, 10)),
        ({"kernel_size": 4, "strides": 2, "padding": 1}, (12, 10)),
        ({"kernel_size": 3, "rate": 2, "padding": "VALID", "groups": 2}, (10, 9)),
    ],
)
def test_the_size_after_a_transposed_convolution(options, size):
    assert nn.Conv2dTranspose("up", 4, 2, **options)(IMAGES).shape[1:] == (*size, 2)


def test_multi_head_attention_matches_a_loop_over_the_heads():
    layer = nn.MultiHeadAttention("attention", 6, 2, use_bias=False)
    rng = np.random.default_rng(0)
    x, context = (rng.normal(size=(3, n, 6)).astype("float32") for n in (4, 5))
    mask = (rng.random((3, 1, 5)) < 0.5) | (np.arange(5) == 1)
    wq, wk, wv, wo = map(initial, layer.parameters.values())
    heads = []
    for head in (slice(0, 3), slice(3, 6)):
        weights = np.exp(x @ wq[:, head] @ (context @ wk[:, head]).mT / np.sqrt(3)) * mask
        heads.append(weights / weights.sum(-1, keepdims=True) @ context @ wv[:, head])
    (y,) = run(lambda x, c, m: layer(x, c, training=False, mask=m), x, context, mask)
    assert_close(y, np.concatenate(heads, -1) @ wo)


def test_a_query_that_may_look_nowhere_gives_zeros_and_no_nan():
    mask = np.array([[True, False], [False, False]])
    y, dx = run_with_gradients(lambda x: nn.attention(x, x, x, mask=mask), [[1, 2], [3, 4]])
    assert (y.tolist(), dx.tolist()) == ([[1, 2], [0, 0]], [[1, 1], [0, 0]])


def test_an_embedding_learns_only_the_rows_that_it_reads():
    layer = nn.Embedding("words", 3, 2, initializer=1)
    loss = layer(gr.input("ids", ("n",), "int32")).sum()
    session = gr.compile(gr.training_step(gr.Graph({"loss": loss}), optim.SGD(1)))
    session.run({"ids": [2, 0, 2]})
    assert session.state["words/table"].tolist() == [[0, 0], [1, 1], [-1, -1]]


W, VECTOR = np.ones((3, 3, 4, 2)), gr.input("vector", ("n",))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Dense(3, 4, 5), "first argument must be its name"),
        (lambda: nn.Dense("d", 0, 5), "each size of 'd/kernel'"),
        (lambda: nn.Dense("d", 2, 5, kernel_initializer=np.ones(5)), "initial value"),
        (lambda: nn.Conv2d("c", 2, 4, 3)(IMAGES), "takes 2 channels in NHWC"),
        (lambda: nn.Conv2d("c", 4, 3, 3, groups=2), "2 groups must divide"),
        (lambda: nn.BatchNorm("b", 5)(IMAGES, training=True), "does not fit the 4 channels"),
        (lambda: nn.GroupNorm("g", 4, 3), "3 equal groups"),
        (lambda: nn.LayerNorm("l", 5)(IMAGES), "does not fit axes"),
        (lambda: nn.MultiHeadAttention("m", 5, 2), "among 2 heads"),
        (lambda: nn.conv2d(IMAGES, W[:, :, :3], 1, "SAME"), "the 4 channels"),
        (lambda: nn.conv2d(IMAGES, W[0], 1, "SAME"), "4 axes"),
        (lambda: nn.conv2d(IMAGES[0], W, 1, "SAME"), "rank 4"),
        (lambda: nn.conv2d(IMAGES, W, 0, "SAME"), "strides must be"),
        (lambda: nn.conv2d(IMAGES, W, [2, 1, 1, 1], "SAME"), "1 for the batch"),
        (lambda: nn.conv2d(IMAGES, W, 1, "FULL"), "padding must be"),
        (lambda: nn.conv2d(IMAGES, W, 1, [[1, 1]] * 4), "padding must be"),
        (lambda: nn.conv2d(IMAGES, W, 1, "SAME", "HWCN"), "data_format must be"),
        (lambda: nn.atrous_conv2d(IMAGES, W, 3, "VALID"), "does not fit into"),
        (lambda: nn.depthwise_conv2d(IMAGES, W[:, :, :2], 1, "SAME"), "depthwise filter"),
        (lambda: nn.conv2d_transpose(IMAGES, W.mT, (-1, 20, 10, 2), 2), "convolves to"),
        (lambda: nn.max_pool(IMAGES, 2, 1, 2), "less than the window"),
        (lambda: nn.max_unpool(IMAGES, [0], (-1, 12, 10, 4)), "cannot unpool"),
        (lambda: nn.fused_batch_norm(IMAGES, [1] * 4, [0] * 4, is_training=False), "need both"),
        (lambda: nn.dropout(IMAGES, rate=1), "rate must be"),
        (lambda: nn.dropout(IMAGES, rate=0.5, noise_shape=[3]), "do not broadcast"),
        (lambda: nn.top_k(IMAGES, 5), "top 5"),
        (lambda: nn.resize(IMAGES, (3, 3), "bicubic"), "method must be"),
        (lambda: nn.resize(IMAGES, (0, 3)), "positive height and width"),
        (lambda: nn.mean_squared_error(VECTOR, VECTOR[:, None]), "do not have the shape"),
        (lambda: nn.softmax_cross_entropy_with_logits([[1]], [[0.0, 1.0]]), "for class indices"),
        (lambda: nn.one_hot([0], -3), "cannot be negative"),
        (lambda: nn.cross_entropy([[0, 1]], [[0.0, 1.0]]), "labels are class indices"),
        (lambda: nn.cross_entropy([0], [[0.0, 1.0]], weights=[1, 2]), "do not fit the losses"),
        (lambda: nn.attention(IMAGES, IMAGES, IMAGES, mask=[1] * 5), "boolean or float"),
        (lambda: nn.einsum("ij,jk->ik", W[0, 0], W[0, 0]), "'j' has sizes 2 and 4"),
        (lambda: nn.einsum("ij->ik", W[0, 0]), "must name axes of the operands"),
        (lambda: nn.einsum("i", W[0, 0]), "subscripts 'i' do not fit"),
        (lambda: nn.einsum("i-j", W[0, 0]), "not an equation"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(gr.GradirError, match=message):
        build()
