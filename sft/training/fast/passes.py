"""A step's rows, end to end in as few forward passes as a token budget allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sft.data.examples import NO_LOSS

TOKENS, POSITIONS, TARGETS, STEP_TARGETS = range(4)
"""The lines of a pass. The last repeats one number: how many targets the whole step has."""


@dataclass(frozen=True)
class Passes:
    """Not a plain list, so that the data loader leaves it on the CPU."""

    tensors: list[torch.Tensor]


@dataclass(frozen=True)
class PassCollator:
    budget: int
    multiple: int = 1
    """Each pass is padded to a multiple of this length."""

    def __call__(self, rows: Sequence[dict[str, Any]]) -> dict[str, Passes]:
        groups: list[list[dict[str, Any]]] = []
        room = 0
        for row in rows:
            if len(row["input_ids"]) > room:
                groups.append([])
                room = self.budget
            groups[-1].append(row)
            room -= len(row["input_ids"])
        count = sum(label != NO_LOSS for row in rows for label in row["labels"][1:])
        return {"passes": Passes([self._join(group, count) for group in groups])}

    def _join(self, rows: list[dict[str, Any]], count: int) -> torch.Tensor:
        tokens = [token for row in rows for token in row["input_ids"]]
        positions = [position for row in rows for position in range(len(row["input_ids"]))]
        targets = [label for row in rows for label in [*row["labels"][1:], NO_LOSS]]
        # At position 0, each padding token is a row of its own.
        pad = -len(tokens) % self.multiple
        lines = [tokens + [0] * pad, positions + [0] * pad, targets + [NO_LOSS] * pad, [count] * (len(tokens) + pad)]
        return torch.tensor(lines)
