"""The loss on the evaluation rows' references."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from sft.data.rendering import Tokens
from sft.training.last_logits import last_logits

_TOKENS_A_PASS = 2048
_TOKENS_IN_FLOAT = 256
"""The logits of a long answer, all in float32 at once, could take more memory than a training step."""


def answer_losses(model: Any, rows: Sequence[Tokens]) -> list[tuple[float, int]]:
    """For each row, the loss summed over its answer's tokens, and their number."""
    lengths = [len(row.prompt) + len(row.answer) for row in rows]
    waiting = sorted(range(len(rows)), key=lengths.__getitem__)
    sums: dict[int, float] = {}
    while waiting:
        count = max(1, _TOKENS_A_PASS // lengths[waiting[-1]])
        batch = waiting[-count:]
        del waiting[-count:]
        sums |= zip(batch, _one_pass(model, [rows[index] for index in batch]), strict=True)
    return [(sums[index], len(row.answer)) for index, row in enumerate(rows)]


def _one_pass(model: Any, rows: list[Tokens]) -> list[float]:
    width = max(len(row.prompt) + len(row.answer) for row in rows)
    # Padding on the right needs no mask: no token looks ahead.
    tokens = torch.tensor([(row.prompt + row.answer + [0] * width)[:width] for row in rows], device=model.device)
    kept = width - min(len(row.prompt) for row in rows)
    sums = []
    predicted = last_logits(model, tokens, kept, [row.scene for row in rows])
    for row, logits, targets in zip(rows, predicted, tokens[:, -kept:], strict=True):
        start = len(row.prompt) - (width - kept)
        parts = (part[start : start + len(row.answer)].split(_TOKENS_IN_FLOAT) for part in (logits, targets))
        losses = [cross_entropy(a.float(), b, reduction="sum") for a, b in zip(*parts, strict=True)]
        sums.append(torch.stack(losses).sum())
    return torch.stack(sums).tolist()
