"""Several training files as one dataset: how much of an epoch each gets, and in which order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sft.data.dataset import TokenizedDataset
from sft.errors import InputError
from sft.settings.data import Source


@dataclass(frozen=True)
class MixedFile:
    path: str
    rows: int
    sequences: range
    """Its part of the tokenized dataset."""
    trained_tokens: int
    per_epoch: int
    """How many of its sequences an epoch has."""


@dataclass(frozen=True)
class Mix:
    """An epoch has as many sequences as the files have together, whatever their weights."""

    files: Sequence[MixedFile]
    seed: int
    repeats_first_epoch: bool = False
    """Whether the sequences are picked once, as they must be before packing."""

    @classmethod
    def of(cls, sources: Sequence[Source], sizes: Sequence[int], dataset: TokenizedDataset, seed: int) -> "Mix":
        """`sizes` are the files' numbers of rows, of which the dataset may have dropped some."""
        bounds = np.searchsorted(dataset.row_indices, np.cumsum([0, *sizes])).tolist()
        parts = [range(start, end) for start, end in pairwise(bounds)]
        counts = list(map(len, parts))
        if any(source.weight for source in sources):
            counts = apportion(sum(counts), [source.weight or 1 for source in sources])
        files = []
        for source, part, count in zip(sources, parts, counts, strict=True):
            if not part:
                raise InputError(f"No training rows are left in {source.path}. Correct them, or remove its entry.")
            if not count:
                raise InputError(f"The weight of {source.path} gives it no row in an epoch. Raise it.")
            own = slice(part.start, part.stop)
            rows, tokens = len(np.unique(dataset.row_indices[own])), int(dataset.num_targets[own].sum())
            files.append(MixedFile(source.path, rows, part, tokens, count))
        return cls(files, seed)

    @property
    def is_weighted(self) -> bool:
        return any(file.per_epoch != len(file.sequences) for file in self.files)

    def __len__(self) -> int:
        return sum(file.per_epoch for file in self.files)

    def epoch(self, number: int) -> NDArray[np.int64]:
        """The indices of its sequences, in order. No sequence comes again before all others of its file have come."""
        parts = []
        for index, file in enumerate(self.files):
            size, start = len(file.sequences), number * file.per_epoch
            passes = range(start // size, math.ceil((start + file.per_epoch) / size))
            # Only RandomState gives the same stream in every numpy version, and a resumed run needs the same order.
            order = np.concatenate([np.random.RandomState([self.seed, 1 + index, n]).permutation(size) for n in passes])
            parts.append(file.sequences.start + order[start % size :][: file.per_epoch])
        return np.random.RandomState([self.seed, 0, number]).permutation(np.concatenate(parts))

    def describe(self, epochs: float) -> Iterator[str]:
        """A line for each file. `epochs` is the length of the run."""
        tokens = [file.trained_tokens * file.per_epoch / len(file.sequences) for file in self.files]
        for file, own_tokens in zip(self.files, tokens, strict=True):
            size, rows = len(file.sequences), f"{file.rows:,} rows" if file.rows > 1 else "1 row"
            split = f" in {size:,} sequences" if size > file.rows else ""
            unused = size - file.per_epoch if self.repeats_first_epoch else 0
            never = f", and {unused:,} never, since every epoch has the same rows" if unused > 0 else ""
            yield (
                f"{file.path}: {rows}{split}; {file.per_epoch / len(self):.1%} of the rows and "
                f"{own_tokens / sum(tokens):.1%} of the trained tokens; each is seen "
                f"{epochs * file.per_epoch / size:.3g} times on average{never}."
            )


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in the weights' proportions that add up to `total`, by the largest remainder."""
    scaled = np.array(weights) / max(weights)
    exact = total * scaled / scaled.sum()
    counts = np.floor(exact).astype(int)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()


class MixSampler:
    """torch's `Sampler` protocol. The order follows from the seed and the epoch alone."""

    def __init__(self, mix: Mix) -> None:
        self._mix, self._epoch = mix, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._mix)

    def __iter__(self) -> Iterator[int]:
        return iter(self._mix.epoch(self._epoch).tolist())
