"""Turns lines of text into sequences of tokens that are no longer than a model allows."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradir.extras import require_extra
from gradir.ir import Array
from gradir.ir.errors import FileError, OptionError, first_line
from gradir.tools.datasets.lines import Line

_PADDING_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


class Tokens(NamedTuple):
    """One sequence, with an entry for each token in each array."""

    ids: Array
    types: Array
    is_target: Array
    """Whether a language model is to predict it."""


class Tokenizer:
    """A tokenizer.json, without the padding and truncation that the file may ask for."""

    def __init__(self, path: Path, max_length: int) -> None:
        library = require_extra("tokenizers", "data", "text data")
        content = path.read_bytes()
        try:
            self._tokenizer = library.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # the library raises no narrower kind
            hint = "give the tokenizer.json that was published with the model"
            raise FileError(f"{path} is not a tokenizer: {first_line(error)}", hint=hint) from None
        known = map(self._tokenizer.token_to_id, _PADDING_TOKENS)
        default = next((index for index in known if index is not None), 0)
        self.pad_id: int = (self._tokenizer.padding or {}).get("pad_id", default)
        self._max_length = max_length
        self._tokenizer.no_padding()

    def windows(self, lines: Iterable[Line]) -> list[Tokens]:
        """For predicting tokens. Of a pair, the first text is a prompt, and only context.

        A long line is cut into windows that overlap by one token, so each is predicted once.
        """
        self._tokenizer.no_truncation()
        sequences, long, short = [], [], []
        for line in lines:
            encoding = self._tokenizer.encode("".join(line.texts))
            ends = np.array([end for _, end in encoding.offsets], int)
            in_prompt = np.maximum.accumulate(ends) <= len(line.texts[0])
            tokens = _tokens(encoding.ids, encoding.type_ids, ~in_prompt | (len(line.texts) == 1))
            parts = [part for part in _split(tokens, self._max_length) if part.is_target[1:].any()]
            sequences += parts
            if not parts:
                short.append(line.place)
            elif len(encoding) > self._max_length:
                long.append(line.place)
        _warn_of(long, f"split, for having over {self._max_length} tokens (--max-length)")
        _warn_of(short, "left out, for having no next token to predict")
        return sequences

    def truncated(self, lines: Iterable[Line]) -> list[Tokens]:
        """One sequence for each line. The end of a long one is cut, but not its special tokens."""
        sequences, long = [], []
        self._tokenizer.enable_truncation(self._max_length)
        for line in lines:
            special = self._tokenizer.num_special_tokens_to_add(len(line.texts) > 1)
            if special + len(line.texts) > self._max_length:
                raise OptionError(f"a length of {self._max_length} tokens leaves no room for text")
            encoding = self._tokenizer.encode(*line.texts)
            if not len(encoding):
                raise FileError(f"{line.place} has an empty text")
            sequences.append(_tokens(encoding.ids, encoding.type_ids, [False] * len(encoding)))
            if encoding.overflowing:
                long.append(line.place)
        _warn_of(long, f"cut short, for having over {self._max_length} tokens (--max-length)")
        return sequences


def _tokens(ids: Sequence[int], types: Sequence[int], is_target: np.typing.ArrayLike) -> Tokens:
    return Tokens(np.array(ids, np.int32), np.array(types, np.uint8), np.array(is_target, bool))


def _split(tokens: Tokens, length: int) -> Iterator[Tokens]:
    for start in range(0, len(tokens.ids) - 1, length - 1):
        yield Tokens(*(values[start : start + length] for values in tokens))


def _warn_of(places: Sequence[str], fate: str) -> None:
    if places:
        more = f" and {len(places) - 1} more are" if len(places) > 1 else " is"
        warnings.warn(f"{places[0]}{more} {fate}", stacklevel=3)
