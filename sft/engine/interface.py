"""What every engine does."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from tqdm import tqdm

Bucket = dict[str, torch.Tensor]
"""Some of a model's weights, under their names in a checkpoint."""


@dataclass(frozen=True)
class Questions:
    """Prompts to answer greedily."""

    prompts: Sequence[list[int]]
    limits: Sequence[int]
    """The most new tokens for each prompt."""
    stop_ids: Sequence[int]

    def batches(self, size: int) -> Iterator[tuple[int, list[int]]]:
        """A limit, and the indices of up to `size` prompts that share it and are of similar length."""
        by_limit: dict[int, list[int]] = {}
        for index in sorted(range(len(self.prompts)), key=lambda index: -len(self.prompts[index])):
            by_limit.setdefault(self.limits[index], []).append(index)
        for limit, indices in by_limit.items():
            for start in range(0, len(indices), size):
                yield limit, indices[start : start + size]

    def progress_bar(self) -> "tqdm[None]":
        return tqdm(total=len(self.prompts), desc="Answering", unit="row", leave=False)


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    """With the stop token, if there was one."""
    finish_reason: str
    """`stop` or `length`. An answer that ended in any other way is an `EngineError`."""


class Engine(Protocol):
    def load(self, weights: Iterable[Bucket]) -> str:
        """Take these weights, and return their checksum once it is certain that they will answer."""

    def generate(self, questions: Questions) -> list[Answer]:
        """One answer for each prompt, in order."""
