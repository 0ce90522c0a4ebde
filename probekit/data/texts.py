"""Texts as a model's own tokens, with the tokens that each label belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from probekit.arrays import Ints
from probekit.errors import ProbekitError


@dataclass(frozen=True, eq=False)
class Tokenised:
    """Some texts, in the user's order.

    Attributes:
        strings: Each text as the tokenizer was given it.
        ids: Each text's token ids.
        words: Each text's words, if they were given as lists.
        word_spans: The first and last token of each of those words. [words, 2]
    """

    strings: list[str]
    ids: list[Ints]
    words: list[list[str]] | None = None
    word_spans: list[Ints] | None = None


def tokenise(tokenizer: Any, texts: Any) -> Tokenised:
    """Tokenise strings, lists of words or conversations, with the tokenizer's special tokens."""
    is_listed = hasattr(texts, "__iter__") and not isinstance(texts, str | Mapping)
    given = list(texts) if is_listed and getattr(texts, "ndim", 1) == 1 else []
    kinds = [_kind(text) for text in given]
    if not given or None in kinds or len(set(kinds)) > 1:
        odd = next((n for n, kind in enumerate(kinds) if kind is None or kind != kinds[0]), None)
        raise ProbekitError(
            "texts must be a list of strings, of lists of words, or of conversations such as "
            "[{'role': 'user', 'content': 'Hello'}], with none empty."
            + ("" if odd is None else f" Text {odd} is {given[odd]!r:.60}.")
        )
    if kinds[0] == "conversation":
        if not getattr(tokenizer, "chat_template", None):
            raise ProbekitError("This tokenizer has no chat template. Pass the texts as strings.")
        strings = [tokenizer.apply_chat_template(list(chat), tokenize=False) for chat in given]
        return Tokenised(strings, _ids(tokenizer(strings, add_special_tokens=False, verbose=False)))
    if kinds[0] == "string":
        strings = list(map(str, given))
        return Tokenised(strings, _ids(tokenizer(strings, verbose=False)))
    if not getattr(tokenizer, "is_fast", False):
        raise ProbekitError(
            "This tokenizer cannot say which tokens are a word's. Load its fast version, or pass "
            "token ids as data=."
        )
    # Joined by spaces, each word gets the leading space that it had in training.
    words = [list(map(str, text)) for text in given]
    strings = [" ".join(text) for text in words]
    encoded = tokenizer(strings, return_offsets_mapping=True, verbose=False)
    spans = list(map(_word_spans, range(len(words)), words, encoded["offset_mapping"]))
    return Tokenised(strings, _ids(encoded), words, spans)


def _kind(text: Any) -> str | None:
    if isinstance(text, str):
        return "string" if text.strip() else None
    if not isinstance(text, list | tuple | np.ndarray) or not len(text):
        return None
    if all(isinstance(part, str) for part in text):
        return "words"
    return "conversation" if all(isinstance(part, Mapping) for part in text) else None


def _ids(encoded: Mapping[str, Any]) -> list[Ints]:
    found = [np.array(ids, np.int64) for ids in encoded["input_ids"]]
    if not all(map(len, found)):
        raise ProbekitError(f"Text {[*map(len, found)].index(0)} has no tokens. Leave it out.")
    return found


def _word_spans(number: int, words: list[str], offsets: Any) -> Ints:
    """Return the first and last token of each word, from each token's range of characters."""
    sizes = np.array([len(word) for word in words])
    ends = np.cumsum(sizes + 1) - 1
    start, stop = np.reshape(offsets, (-1, 2)).T
    real = np.flatnonzero(stop > start)  # a special token covers no characters
    first = np.searchsorted(stop[real], ends - sizes, side="right")
    last = np.searchsorted(start[real], ends, side="left") - 1
    lacks_token = (last < first) | (np.diff(last, prepend=-1) == 0) | (sizes == 0)
    if lacks_token.any():
        raise ProbekitError(
            f"The tokenizer gives the word {words[lacks_token.argmax()]!r} of text {number} no "
            "token of its own. Remove that word and its label."
        )
    return np.column_stack([real[first], real[last]])
