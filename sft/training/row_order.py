"""Which rows a step trained on, worked out afterwards from the seed, so that no step pays for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from math import ceil
from typing import Any

import torch
from transformers.trainer_pt_utils import LengthGroupedSampler

_MOST_NAMED = 16


@dataclass(frozen=True)
class Origins:
    dataset: Any
    """The training sequences, before TRL packs or shuffles them."""
    of: Callable[[int], str]
    """The file and row of the sequence at an index."""


def seed_by_epoch(sampler: Any, seed: int) -> None:
    """Grouping by length draws on the global generator, so a resumed epoch would come in another order."""
    if isinstance(sampler, LengthGroupedSampler):
        sampler.generator = torch.Generator()
        sampler.set_epoch = lambda epoch: sampler.generator.manual_seed(seed + epoch)


def rows_of_step(step: int, loader: Any, args: Any, origins: Origins | None) -> str | None:
    """This disturbs `loader`, so it is for a run that is ending. None where the order cannot be had again."""
    batches = getattr(loader, "batch_sampler", None)
    repeatable = args.train_sampling_strategy == "sequential" or hasattr(getattr(batches, "sampler", None), "set_epoch")
    if batches is None or not repeatable or args.ignore_data_skip or not hasattr(loader.dataset, "__len__"):
        return None
    width = args.gradient_accumulation_steps
    epoch, before = divmod(step - 1, ceil(len(batches) / width))
    loader.set_epoch(epoch)
    indices = sorted(index for batch in islice(batches, before * width, (before + 1) * width) for index in batch)
    if origins is None:
        names = [f"trainer.train_dataset[{index}]" for index in indices]
    else:
        if args.packing or args.shuffle_dataset:
            indices = _before_packing([loader.dataset[index] for index in indices], origins.dataset)
        names = list(dict.fromkeys(map(origins.of, indices)))
    more = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return "; ".join(names[:_MOST_NAMED]) + more or None


def _before_packing(packs: Sequence[dict[str, Any]], dataset: Any) -> list[int]:
    wanted = {
        tuple(pack["input_ids"][start:end])
        for pack in packs
        for start, end in pairwise([0, *accumulate(pack.get("seq_lengths") or [len(pack["input_ids"])])])
    }
    return [index for index, tokens in enumerate(dataset["input_ids"]) if tuple(tokens) in wanted]
