"""Rendered rows, checked against the length limits, in the forms that training and evaluation take."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from sft.data.rendering import Renderer, Tokens
from sft.data.rows import Row
from sft.errors import InputError

logger = logging.getLogger(__name__)

NO_LOSS = -100
FEWEST_NEW_TOKENS = 32
MOST_NEW_TOKENS = 8000
ROOM_TO_REASON = 2048


@dataclass(frozen=True)
class Exam:
    """The evaluation rows. The references come from the rows and never go to an engine."""

    ids: list[str]
    prompts: list[list[int]]
    references: list[str]
    reference_lengths: list[int]
    max_new_tokens: int
    context: int
    rows: Sequence[Row] = ()
    """What the lists above were made from, in their order."""

    @property
    def limits(self) -> list[int]:
        """The new tokens that each prompt may get."""
        return [min(self.max_new_tokens, self.context - len(prompt)) for prompt in self.prompts]


def training_columns(rows: Sequence[Row], renderer: Renderer, max_length: int) -> dict[str, list[list[int]]]:
    rendered = _render(rows, renderer, max_length)
    return {
        "input_ids": [tokens.prompt + tokens.answer for tokens in rendered],
        "labels": [[NO_LOSS] * len(tokens.prompt) + tokens.answer for tokens in rendered],
    }


def make_exam(rows: Sequence[Row], renderer: Renderer, context: int, max_new_tokens: int | None) -> Exam:
    rendered = _render(rows, renderer, context)
    lengths = [len(tokens.answer) for tokens in rendered]
    generous = max(2 * max(lengths), FEWEST_NEW_TOKENS) + ROOM_TO_REASON * renderer.can_reason
    limit = max_new_tokens or min(generous, MOST_NEW_TOKENS)
    if beyond := [row for row, length in zip(rows, lengths, strict=True) if length > limit]:
        logger.warning(
            "%d references are longer than the %d new tokens allowed; the first is %s. Raise --max_new_tokens.",
            len(beyond),
            limit,
            beyond[0].where,
        )
    prompts = [tokens.prompt for tokens in rendered]
    return Exam([row.id for row in rows], prompts, [row.answer for row in rows], lengths, limit, context, rows)


def fingerprint(*sets: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for number, rows in enumerate(sets):
        for row in rows:
            digest.update(json.dumps([number, row.set, row.id, row.prompt, row.answer]).encode())
    return digest.hexdigest()


def _render(rows: Sequence[Row], renderer: Renderer, limit: int) -> list[Tokens]:
    rendered = renderer.render(rows)
    lengths = [len(tokens.prompt) + len(tokens.answer) for tokens in rendered]
    if long := [f"{row.where} has {n}" for row, n in zip(rows, lengths, strict=True) if n > limit]:
        raise InputError(
            f"{len(long)} of {len(rows)} rows are longer than {limit} tokens: {'; '.join(long[:5])}. Shorten or "
            "remove them, or allow more with --max_length (and --yarn_factor, past the model's context)."
        )
    return rendered
