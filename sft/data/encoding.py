"""Text to tokens, without tokenizing a system prompt or a conversation's earlier turns over and over."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

_MOST_REMEMBERED = 2_000_000
"""In characters."""


class Encoder:
    """Gives what the tokenizer gives for the whole text.

    A tokenizer cuts its text at added tokens and treats each stretch alone. So can we, at the one that ends turns.
    """

    def __init__(self, tokenizer: Any, end_of_turn: int) -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, list[int]] = {}
        self._size = 0
        self._cuts = re.compile("(?!)")
        added = tokenizer.added_tokens_decoder
        end = added.get(end_of_turn)
        # Not at a token whose match depends on the text around it.
        if end and tokenizer.is_fast and not (end.lstrip or end.single_word or end.normalized):
            alone = sum(end.content in token.content for token in added.values()) == 1
            self._cuts = re.compile(f"(?={re.escape(end.content)})") if alone else self._cuts

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        if self._size > _MOST_REMEMBERED:
            self._known, self._size = {}, 0
        cut = [self._cuts.split(text) for text in texts]
        if new := list({stretch for stretches in cut for stretch in stretches if stretch not in self._known}):
            encoded = self._tokenizer(new, add_special_tokens=False, return_attention_mask=False, verbose=False)
            self._known.update(zip(new, encoded["input_ids"], strict=True))
            self._size += sum(map(len, new))
        return [list(chain.from_iterable(map(self._known.__getitem__, stretches))) for stretches in cut]
