"""The float ops of com.microsoft and ai.onnx.ml."""

import copy

import numpy as np
import pytest
from onnx import parser

import gradir as gr
from gradir.onnx.importer import import_model
from gradir.onnx.opaque import Opaque
from tests.support.checks import assert_close
from tests.support.onnx_models import run_in_onnxruntime
from tests.support.single_nodes import BATCH as B
from tests.support.single_nodes import LENGTH as S
from tests.support.single_nodes import (
    Stored,
    assert_matches_in_float16,
    assert_matches_onnxruntime,
    each_case,
    integers,
    node,
    normal,
    run,
    translated,
)

PAST, KEYS = 3, 7
ROWS = normal(B, S, 12)


def ms(op, *operands, **options):
    return node(f"com.microsoft.{op}", *operands, **options)


def ml(op, *operands, **options):
    return node(f"ai.onnx.ml.{op}", *operands, **options)


def mask(*shape):
    values = integers(0, 2, *shape)
    values[..., 0] = 1
    return values


def int32(*values):
    return np.array(values, "int32")


def attention(*optional, width=36, bias=True, **options):
    weights = normal(12, width, scale=0.3), normal(width) if bias else None
    return ms("Attention", ROWS, *weights, *optional, num_heads=3, **options)


def multi_head(*optional, keys=KEYS, values=12, **options):
    k, v = normal(B, keys, 12), normal(B, keys, values)
    return ms("MultiHeadAttention", ROWS, k, v, *optional, num_heads=3, **options)


def tables(pairs):
    angles = normal(20, pairs)
    return Stored(np.cos(angles)), Stored(np.sin(angles))


def grouped(*optional, batch=1, length=S, room=0, last=None, total=None, packed=False, **options):
    """Six heads of 16 features share three. `room` is the cache's length."""
    last = int32(*(last or [room + length - 1] * batch))
    widths = [192, 0, 0] if packed else [96, 48, 48]
    qkv = [normal(batch, length, n) if n else None for n in widths]
    past = [normal(batch, 3, room, 16) for _ in "kv"]
    total = Stored(np.int32(last.max() + 1)) if total is None else total
    options = {"num_heads": 6, "kv_num_heads": 3, "outputs": (0, 1, 2), **options}
    return ms("GroupQueryAttention", *qkv, *past, last, total, *optional, **options)


def fused_conv(*optional, **options):
    return ms("FusedConv", normal(B, 4, 6, 7), normal(6, 4, 3, 3), *optional, **options)


def embed(segments=True, *optional, **options):
    ids = integers(0, 9, B, S), integers(0, 3, B, S) if segments else None
    tables = normal(9, 12), normal(8, 12), normal(3, 12) if segments else None
    return ms(
        "EmbedLayerNormalization", *ids, *tables, normal(12), normal(12), *optional, **options
    )


def classifier(classes, **options):
    weights = {"coefficients": normal(classes * 4).tolist(), "intercepts": normal(classes).tolist()}
    labels = [7, 3, 9][: max(classes, 2)]
    return ml(
        "LinearClassifier",
        normal(6, 4),
        outputs=(0, 1),
        classlabels_ints=labels,
        **weights,
        **options,
    )


def regressor(targets, **options):
    weights = normal(targets * 4).tolist()
    return ml("LinearRegressor", normal(B, 4), coefficients=weights, targets=targets, **options)


CASES = {
    "Attention": attention(),
    "Attention with a scale": attention(scale=0.2),
    "Attention, causal": attention(unidirectional=1),
    "Attention with ends": attention(int32(3, 5)),
    "Attention with ends and starts": attention(int32(4, 5, 1, 2)),
    "Attention with a mask": attention(mask(B, S)),
    "Attention with a soft mask": attention(mask(B, S), mask_filter_value=-1.5),
    "Attention with a mask for each query": attention(mask(B, S, S), unidirectional=1),
    "Attention with a bias": attention(mask(B, S), None, normal(1, 3, S, S)),
    "Attention with wider values": attention(width=42, qkv_hidden_sizes=[12, 12, 18]),
    "Attention with a past": attention(
        mask(B, PAST + S), normal(2, B, 3, PAST, 4), outputs=(0, 1), unidirectional=1
    ),
    "Attention that starts a cache": attention(outputs=(0, 1)),
    "MultiHeadAttention": multi_head(),
    "MultiHeadAttention with wider values": multi_head(normal(42), values=18, scale=0.7),
    "MultiHeadAttention, causal": multi_head(keys=S, unidirectional=1),
    "MultiHeadAttention, causal across": multi_head(unidirectional=1),
    "MultiHeadAttention with ends": multi_head(None, int32(3, 6)),
    "MultiHeadAttention with a mask": multi_head(None, mask(B, KEYS), mask_filter_value=-2.0),
    "MultiHeadAttention with a bias": multi_head(None, mask(B, S, KEYS), normal(B, 1, S, KEYS)),
    "MultiHeadAttention with a past": multi_head(
        *(normal(36), mask(B, PAST + S), None, normal(B, 3, PAST, 4), normal(B, 3, PAST, 4)),
        keys=S,
        unidirectional=1,
        outputs=(0, 1, 2),
    ),
    "MultiHeadAttention on heads": ms(
        "MultiHeadAttention",
        ROWS,
        normal(B, 3, KEYS, 4),
        normal(B, 3, KEYS, 4),
        normal(36),
        num_heads=3,
    ),
    "MultiHeadAttention, causal with one query": ms(
        "MultiHeadAttention",
        normal(B, 1, 12),
        ROWS,
        normal(B, S, 12),
        num_heads=3,
        unidirectional=1,
    ),
    "GroupQueryAttention": grouped(batch=B),
    "GroupQueryAttention, packed": grouped(packed=True, scale=0.1),
    "GroupQueryAttention with a past": grouped(room=PAST),
    "GroupQueryAttention with a fed total": grouped(room=PAST, total=np.int32(PAST + S)),
    "GroupQueryAttention with pasts of two lengths": grouped(
        *tables(8), batch=B, length=1, room=6, last=[3, 6], do_rotary=1
    ),
    "GroupQueryAttention with room to spare": grouped(room=12, last=[7]),
    "GroupQueryAttention, not causal": grouped(room=PAST, causal=0),
    "GroupQueryAttention in a window": grouped(room=PAST, local_window_size=3),
    "GroupQueryAttention, rotary": grouped(*tables(8), batch=B, do_rotary=1),
    "GroupQueryAttention, interleaved": grouped(
        *tables(8), room=PAST, do_rotary=1, rotary_interleaved=1
    ),
    "GroupQueryAttention at positions": grouped(
        *tables(8), integers(0, 20, 1, S, dtype="int64"), room=PAST, do_rotary=1
    ),
    "GroupQueryAttention, a prompt at positions": grouped(
        *tables(8), integers(0, 9, B, S, dtype="int64"), batch=B, do_rotary=1
    ),
    "GroupQueryAttention with a bias and a cap": grouped(
        None, None, None, normal(1, 6, S, PAST + S), room=PAST, softcap=0.8
    ),
    "GroupQueryAttention with sinks": grouped(None, None, None, None, normal(6)),
    "GroupQueryAttention, smoothed": grouped(smooth_softmax=1, softcap=2.0),
    "RotaryEmbedding": ms(
        "RotaryEmbedding", ROWS, integers(0, 20, B, S, dtype="int64"), *tables(2)
    ),
    "RotaryEmbedding from an offset": ms(
        "RotaryEmbedding", ROWS, np.array([4]), *tables(3), interleaved=1
    ),
    "RotaryEmbedding of a part": ms(
        "RotaryEmbedding", ROWS, np.array([4]), *tables(2), num_heads=2, rotary_embedding_dim=4
    ),
    "RotaryEmbedding on heads": ms(
        "RotaryEmbedding", normal(B, 3, 7, 4), integers(0, 20, B, 7, dtype="int64"), *tables(2)
    ),
    "Gelu": ms("Gelu", ROWS),
    "BiasGelu": ms("BiasGelu", ROWS, normal(12)),
    "FastGelu": ms("FastGelu", ROWS),
    "FastGelu with a bias": ms("FastGelu", ROWS, normal(12)),
    "QuickGelu": ms("QuickGelu", ROWS),
    "QuickGelu as SiLU": ms("QuickGelu", ROWS, alpha=1.0),
    "FusedMatMul": ms("FusedMatMul", ROWS, normal(7, 12), transB=1, alpha=0.3),
    "FusedMatMul of a vector": ms("FusedMatMul", normal(6), normal(3, 6, 4), transA=1),
    "FusedMatMul across batches": ms(
        "FusedMatMul",
        normal(6, 3, 4, 7),
        normal(6, 3, 4, 8),
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    "TransposeMatMul": ms("TransposeMatMul", normal(3, 4, 6), normal(4, 7), transA=1, alpha=2.0),
    "FusedGemm": ms("FusedGemm", normal(B, 4), normal(4, 3), activation="Relu"),
    "FusedGemm with every attribute": ms(
        *("FusedGemm", normal(4, 6), normal(3, 4), normal(3)),
        transA=1,
        transB=1,
        alpha=0.5,
        beta=2.0,
        activation="HardSigmoid",
        activation_alpha=0.1,
        activation_beta=0.4,
    ),
    "FusedGemm with Selu": ms(
        "FusedGemm",
        normal(B, 4),
        normal(4, 3),
        activation="Selu",
        activation_alpha=1.2,
        activation_gamma=0.7,
    ),
    "FusedConv without an activation": fused_conv(normal(6), normal(B, 6, 4, 5)),
    "FusedConv with a sum": fused_conv(normal(6), normal(B, 6, 4, 5), activation="Tanh"),
    "FusedConv with a window": fused_conv(
        activation="Relu", strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1], kernel_shape=[3, 3]
    ),
    "FusedConv in groups": ms(
        "FusedConv",
        normal(B, 4, 6),
        normal(6, 2, 3),
        group=2,
        auto_pad="SAME_UPPER",
        activation="Sigmoid",
    ),
    "FusedConv with LeakyRelu": fused_conv(activation="LeakyRelu", activation_params=[0.3]),
    "FusedConv with Clip": fused_conv(activation="Clip", activation_params=[-12.0, 15.0]),
    "FusedConv with HardSigmoid": fused_conv(
        activation="HardSigmoid", activation_params=[0.03, 0.4]
    ),
    "SkipLayerNormalization": ms("SkipLayerNormalization", ROWS, normal(S, 12), normal(12)),
    "SkipLayerNormalization with every operand": ms(
        *("SkipLayerNormalization", ROWS, normal(B, S, 12), normal(12), normal(12), normal(12)),
        epsilon=0.1,
        outputs=(0, 1, 2, 3),
    ),
    "SkipSimplifiedLayerNormalization": ms(
        *("SkipSimplifiedLayerNormalization", ROWS, normal(1, S, 12), normal(12), normal(12)),
        epsilon=0.1,
        outputs=(0, 1, 2, 3),
    ),
    "SimplifiedLayerNormalization": node("SimplifiedLayerNormalization", ROWS, normal(12)),
    "SimplifiedLayerNormalization over two axes": node(
        "SimplifiedLayerNormalization",
        normal(B, 3, 4),
        normal(3, 4),
        axis=1,
        epsilon=0.1,
        outputs=(0, 1),
    ),
    "EmbedLayerNormalization": embed(False, outputs=(0, 1)),
    "EmbedLayerNormalization with every operand": embed(
        True, mask(B, S), integers(0, 8, 1, S), epsilon=0.1, mask_index_type=1, outputs=(0, 1, 2)
    ),
    "LinearClassifier": classifier(3, multi_class=1, post_transform="SOFTMAX"),
    "LinearClassifier of two classes": classifier(2, post_transform="LOGISTIC"),
    "LinearClassifier with one score": classifier(1),
    "LinearRegressor": regressor(1, intercepts=[0.5]),
    "LinearRegressor of three targets": regressor(3, post_transform="SOFTMAX"),
    "Scaler": ml("Scaler", normal(B, 3), offset=[1.0, 2.0, 3.0], scale=[0.5, 4.0, -1.0]),
    "Scaler of integers": ml("Scaler", integers(0, 9, B, 3), offset=[1.0], scale=[0.5]),
    **{
        f"Normalizer {norm}": ml("Normalizer", normal(7, 3), norm=norm)
        for norm in ["MAX", "L1", "L2"]
    },
    "Binarizer": ml("Binarizer", normal(B, 4), threshold=0.3),
    "Imputer": ml(
        "Imputer",
        np.array([[1, np.nan, 0.5]] * 2, "f"),
        imputed_value_floats=[4.0, 5.0, 6.0],
        replaced_value_float=np.nan,
    ),
    "Imputer of integers": ml(
        "Imputer", np.array([[1, 3, 0]]), imputed_value_int64s=[8], replaced_value_int64=3
    ),
    "ArrayFeatureExtractor": ml("ArrayFeatureExtractor", normal(B, 4), Stored(np.array([3, 0, 3]))),
    "ArrayFeatureExtractor of a vector": ml(
        "ArrayFeatureExtractor", normal(4), np.array([[3], [1], [1]])
    ),
    "FeatureVectorizer": ml(
        "FeatureVectorizer", normal(B, 4), normal(B, 1), inputdimensions=[3, 2]
    ),
}


@each_case(CASES)
def test_values_and_gradients_match_onnxruntime(case):
    assert_matches_onnxruntime(*case)


@pytest.mark.parametrize(
    "name",
    [
        "Attention with a bias",
        "MultiHeadAttention with a past",
        "GroupQueryAttention, interleaved",
        "GroupQueryAttention with a bias and a cap",
        "GroupQueryAttention with sinks",
        "RotaryEmbedding",
        "SkipLayerNormalization",
        "SimplifiedLayerNormalization",
        "FastGelu with a bias",
    ],
)
def test_float16(name):
    assert_matches_in_float16(*CASES[name])


def test_heads_may_have_a_named_size():
    model, feeds = multi_head()
    model = copy.deepcopy(model)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[2].dim_param = "hidden"
    assert_matches_onnxruntime(model, feeds)


def test_a_layer_norm_from_before_its_opset():
    model, feeds = node("LayerNormalization", ROWS, normal(12), normal(12))
    model.opset_import[0].version = 11
    assert_matches_onnxruntime(model, feeds)


def spelled_out(case, text):
    """The model with other nodes, for one that onnxruntime runs only on a GPU."""
    reference = copy.deepcopy(case[0])
    del reference.graph.node[:]
    reference.graph.node.extend(parser.parse_graph(f"g () => () {{ {text} }}").node)
    return *case, reference


PARTS = "a, b, c = Split<axis=3, num_outputs=3>(x0) s = Constant<value_ints=[0, 0, -1]>()"
ON_GPUS = {
    "GemmFastGelu": spelled_out(
        ms("GemmFastGelu", ROWS, normal(12, 3), normal(3)),
        "p = MatMul(x0, x1) y0 = com.microsoft.FastGelu(p, x2)",
    ),
    "BiasSplitGelu": spelled_out(
        ms("BiasSplitGelu", ROWS, normal(12)),
        "s = Add(x0, x1) a, b = Split<axis=2, num_outputs=2>(s) g = Gelu(b) y0 = Mul(a, g)",
    ),
    "MultiHeadAttention, packed": spelled_out(
        ms("MultiHeadAttention", normal(B, S, 4, 3, 6), None, None, normal(72), num_heads=4),
        f"""{PARTS} q = Reshape(a, s) k = Reshape(b, s) v = Reshape(c, s)
        y0 = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v, x3)""",
    ),
    "MultiHeadAttention, keys packed with values": spelled_out(
        ms("MultiHeadAttention", ROWS, normal(B, KEYS, 3, 2, 4), num_heads=3),
        """a, b = Split<axis=3, num_outputs=2>(x1) s = Constant<value_ints=[0, 0, -1]>()
        k = Reshape(a, s) v = Reshape(b, s)
        y0 = com.microsoft.MultiHeadAttention<num_heads=3>(x0, k, v)""",
    ),
}


@each_case(ON_GPUS)
def test_ops_without_a_cpu_kernel_match_their_parts(case):
    assert_matches_onnxruntime(*case)


def test_a_padded_prompt_gives_onnxruntimes_values_at_its_tokens():
    model, feeds = grouped(*tables(8), batch=B, last=[2, 4], do_rotary=1, local_window_size=2)
    expected, found = run_in_onnxruntime(model, feeds), run(translated(model), feeds)
    assert np.isfinite(found["y0"]).all()
    assert_close(found["y0"][0, :3], expected["y0"][0, :3], 2e-5)
    assert_close(found["y0"][1], expected["y0"][1], 2e-5)


def test_a_fed_total_that_does_not_fit_the_cache_is_refused():
    model, feeds = grouped(room=12, last=[7], total=np.int32(8))
    with pytest.raises(gr.FeedError, match="total_sequence_length must be"):
        run(translated(model), feeds)


UNSUPPORTED = {
    "fancy": ms("Gelu", ROWS, fancy=1),
    "do_rotary": attention(do_rotary=1),
    "past_present_share_buffer": attention(past_present_share_buffer=1),
    "input 6": attention(None, None, None, int32(1)),
    "mask has rank 4": attention(mask(B, 1, S, S)),
    "output 'y3'": multi_head(outputs=(0, 3)),
    "qk_output": grouped(qk_output=1),
    "k_quant_type": grouped(k_quant_type="PER_TENSOR"),
    "sliding_window_cache": grouped(sliding_window_cache=1),
    "input 15": grouped(*[None] * 7, normal(16), normal(16)),
    "scale": ms("RotaryEmbedding", ROWS, np.array([4]), *tables(3), scale=2.0),
    "activation 'ScaledTanh'": ms("FusedGemm", normal(B, 4), normal(4, 3), activation="ScaledTanh"),
    "post_transform": classifier(3, post_transform="PROBIT"),
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_has_no_rule_leaves_the_node_opaque(cause):
    with pytest.warns(UserWarning, match="is kept as it is"):
        graph = import_model(UNSUPPORTED[cause][0])
    (reason,) = [n.op.reason for n in graph.nodes if isinstance(n.op, Opaque)]
    assert cause in reason


def test_a_missing_input_is_named():
    with pytest.raises(gr.FileError, match=r"its input 2 \(gamma\) is missing"):
        import_model(ms("SkipLayerNormalization", ROWS, ROWS)[0])
