"""Language models of one attention layer, with the inputs and outputs of published files."""

import numpy as np

from tests.support.onnx_models import make_model

VOCABULARY, HEADS, SIZE = 11, 2, 16
_CACHE = "float[batch_size, 2, past_sequence_length, 16]"
_INTERFACE = f"""decoder (
        int64[batch_size, sequence_length] input_ids,
        int64[batch_size, total_sequence_length] attention_mask,
        int64[batch_size, sequence_length] position_ids,
        {_CACHE} "past_key_values.0.key", {_CACHE} "past_key_values.0.value"
    ) => (float[batch_size, sequence_length, {VOCABULARY}] logits,
        "present.0.key", "present.0.value")"""
_PROJECTIONS = """
    h = Gather(embedding, input_ids)
    q = MatMul(h, to_query)  k = MatMul(h, to_key)  v = MatMul(h, to_value)"""


def _model(attention, **constants):
    rng, width = np.random.default_rng(0), HEADS * SIZE
    weights = {f"to_{x}": rng.normal(0, 0.3, (width, width)) for x in ("query", "key", "value")}
    return make_model(
        f"{_INTERFACE} {{ {_PROJECTIONS} {attention} logits = MatMul(attended, head) }}",
        domains=', "com.microsoft": 1' * ("microsoft" in attention),
        embedding=rng.normal(size=(VOCABULARY, width)),
        head=rng.normal(0, 0.3, (width, VOCABULARY)),
        zero=0,
        one=1,
        **weights,
        **constants,
    )


def written_out():
    """As Optimum exports one: the mask's sizes come from the shapes of the cache and the tokens."""
    return _model(
        """
        placed = Gather(positions, position_ids)  moved = Add(k, placed)
        q4 = Reshape(q, split)  k4 = Reshape(moved, split)  v4 = Reshape(v, split)
        queries = Transpose<perm=[0, 2, 1, 3]>(q4)
        keys = Transpose<perm=[0, 2, 1, 3]>(k4)
        values = Transpose<perm=[0, 2, 1, 3]>(v4)
        "present.0.key" = Concat<axis=2>("past_key_values.0.key", keys)
        "present.0.value" = Concat<axis=2>("past_key_values.0.value", values)
        turned = Transpose<perm=[0, 1, 3, 2]>("present.0.key")
        scores = MatMul(queries, turned)
        cache_shape = Shape("past_key_values.0.key")  past = Gather(cache_shape, two)
        ids_shape = Shape(input_ids)  length = Gather(ids_shape, one)  total = Add(past, length)
        columns = Range(zero, total, one)  rows = Range(past, total, one)
        row = Unsqueeze(rows, second)  causal = LessOrEqual(columns, row)
        wide = Unsqueeze(attention_mask, middle)  real = Cast<to=9>(wide)  open = And(causal, real)
        masked = Where(open, scores, lowest)
        weights = Softmax(masked)
        mixed = MatMul(weights, "present.0.value")
        back = Transpose<perm=[0, 2, 1, 3]>(mixed)
        attended = Reshape(back, join)""",
        positions=np.random.default_rng(1).normal(size=(32, HEADS * SIZE)),
        split=[0, 0, HEADS, SIZE],
        join=[0, 0, -1],
        two=2,
        second=[1],
        middle=[1, 2],
        lowest=-1e9,
    )


def fused():
    """As onnxruntime's model builder writes one: the lengths come from the mask."""
    angles = np.arange(32)[:, None] * 0.7 ** np.arange(SIZE // 2)
    return _model(
        """
        counts = ReduceSum(attention_mask, second)  lasts = Sub(counts, one)
        seqlens_k = Cast<to=6>(lasts)
        mask_shape = Shape(attention_mask)  length = Gather(mask_shape, one)
        total = Cast<to=6>(length)
        queries = com.microsoft.RotaryEmbedding(q, position_ids, cos_cache, sin_cache)
        keys = com.microsoft.RotaryEmbedding(k, position_ids, cos_cache, sin_cache)
        attended, "present.0.key", "present.0.value" =
            com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(
                queries, keys, v, "past_key_values.0.key", "past_key_values.0.value",
                seqlens_k, total)""",
        cos_cache=np.cos(angles),
        sin_cache=np.sin(angles),
        second=[1],
    )


DECODERS = {"written out": written_out, "fused": fused}


def decoder_feeds(length, past, batch=3):
    """The inputs that follow from the tokens, and the caches."""
    rng = np.random.default_rng(0)
    tokens = {
        "input_ids": rng.integers(0, VOCABULARY, (batch, length)),
        "attention_mask": np.ones((batch, past + length), "int64"),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
    }
    names = ["past_key_values.0.key", "past_key_values.0.value"]
    return tokens, {k: rng.normal(size=(batch, HEADS, past, SIZE)).astype("f") for k in names}
