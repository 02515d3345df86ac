"""Tunes a sentence encoder so that each question lies nearest to its own answer.

    python examples/contrastive.py model.onnx tokenizer.json pairs.tsv -o tuned.onnx

The first two files are those of Xenova/all-MiniLM-L6-v2, or of any encoder like it. The model may
have been optimised by onnxruntime, converted to float16, or quantised to 8 or 4 bits. Each line of
the third is a question, a tab and its answer, as in examples/help_desk.tsv, whose
pairs are made up: an office with code names that no pretrained model knows.
"""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import gradir as gr
from gradir import nn, optim

SIDES = ("question", "answer")
TEMPERATURE = 0.05


def read_pairs(path: Path, tokenizer: Tokenizer) -> dict[str, NDArray]:
    """The tokens and masks of both sides. Each side is padded to its own longest text."""
    pairs = [line.split("\t") for line in path.read_text("utf-8").splitlines() if line.strip()]
    tokenizer.enable_padding()
    data = {}
    for side, texts in zip(SIDES, zip(*pairs, strict=True), strict=True):
        encodings = tokenizer.encode_batch(list(texts))
        data[f"{side}_ids"] = np.array([encoding.ids for encoding in encodings])
        data[f"{side}_mask"] = np.array([encoding.attention_mask for encoding in encodings])
    return data


def embed(encoder: gr.Graph, side: str) -> gr.Tensor:
    """The mean of a text's token vectors, scaled to length 1."""
    ids = gr.input(f"{side}_ids", ("batch", f"{side}_length"), "int64")
    mask = gr.input(f"{side}_mask", ids.shape, "int64")
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": gr.zeros_like(ids)}
    tokens = encoder({name: known[name] for name in encoder.inputs})["last_hidden_state"]
    total = (tokens.astype("float32") * mask[..., None].astype("float32")).sum(1)
    return nn.l2_normalize(total, axis=-1)


def contrastive_loss(encoder: gr.Graph) -> gr.Tensor:
    """The other answers of a batch are a question's wrong ones."""
    questions, answers = (embed(encoder, side) for side in SIDES)
    similarities = questions @ answers.T / TEMPERATURE
    return nn.cross_entropy(logits=similarities, labels=gr.arange(similarities.shape[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "tokenizer", "pairs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("-o", "--output", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    args = parser.parse_args()

    data = read_pairs(args.pairs, Tokenizer.from_file(str(args.tokenizer)))
    encoder = gr.load(args.model)
    if args.lora:
        encoder = gr.finetune.add_lora(encoder, rank=args.lora)
    graph = gr.Graph({"loss": contrastive_loss(encoder)})
    session = gr.compile(gr.training_step(graph, optim.Adam(args.lr)))
    gr.runtime.train(session, data, epochs=args.epochs, batch_size=args.batch_size)
    if args.output:
        gr.finetune.write_back(args.model, encoder.with_state(session.state), args.output)


if __name__ == "__main__":
    main()
