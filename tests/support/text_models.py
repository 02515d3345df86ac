"""A tiny tokenizer, and tiny models of text whose outputs NumPy computes in a line."""

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.onnx_files import cross_entropy, save_model

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "b", "c", "é", "good", "bad"]
_rng = np.random.default_rng(1)
TABLE, POSITIONS, TYPES = (_rng.normal(size=(rows, 6)) for rows in (len(WORDS), 12, 2))
HIDDEN, HEAD = _rng.normal(size=(6, 5)), _rng.normal(size=(5, len(WORDS)))
_WEIGHTS = {"table": TABLE, "hidden": HIDDEN}


def save_tokenizer(path="tokenizer.json", *, special=False):
    """It asks for padding and truncation, as many published files do."""
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    if special:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_padding(pad_id=1, length=20)
    tokenizer.enable_truncation(3)
    tokenizer.save(path)


def save_language_model(path="m.onnx", shape="N, T", *, mask=True):
    """Each token's scores depend on that token alone."""
    inputs = f"int64[{shape}] input_ids" + f", int64[{shape}] attention_mask" * mask
    text = f"""({inputs}) => (float[{shape}, 10] logits) {{
        x = Gather(table, input_ids)  p = MatMul(x, hidden)  h = Tanh(p)
        logits = MatMul(h, head) }}"""
    save_model(path, text, head=HEAD, **_WEIGHTS)


def next_token_loss(pairs):
    """Of the language model, for pairs of a token and the next."""
    tokens, following = np.transpose(pairs)
    return cross_entropy(np.tanh(TABLE[tokens] @ HIDDEN) @ HEAD, following)


def save_classifier(path="m.onnx", outputs=2):
    names = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
    text = f"""({", ".join(f"int64[N, T] {name}" for name in names)}) => (float[N, {outputs}] y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}> {{
        w = Gather(table, input_ids)  t = Gather(types, token_type_ids)
        p = Gather(positions, position_ids)  x = Sum(w, t, p)
        m = Cast<to = 1>(attention_mask)  column = Unsqueeze(m, two)  kept = Mul(x, column)
        total = ReduceSum<keepdims = 0>(kept, one)  h = MatMul(total, hidden)  g = Tanh(h)
        y = MatMul(g, head) }}"""
    save_model(path, text, types=TYPES, positions=POSITIONS, head=HEAD[:, :outputs], **_WEIGHTS)


def classifier_scores(ids, types=0, outputs=2):
    total = (TABLE[ids] + TYPES[types] + POSITIONS[: len(ids)]).sum(0)
    return np.tanh(total @ HIDDEN) @ HEAD[:, :outputs]
