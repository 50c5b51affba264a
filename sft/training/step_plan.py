"""How a training step is carried out in the memory there is. What it computes is the same in every case."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from sft.errors import InputError
from sft.training.fast.flat import LONGEST_PASS
from sft.training.fast.graphs import LENGTH_STEP
from sft.training.memory import ENGINE_ASLEEP, GIB, Footprint, Gpu

_CPU_PASS = 512


@dataclass(frozen=True)
class StepPlan:
    rows: int
    """Rows that TRL takes at once."""
    peak: int
    checkpointing: bool = False
    flat_budget: int | None = None
    """Tokens in one flat pass; None for TRL's own step."""
    why_not_flat: str | None = None

    def __str__(self) -> str:
        if self.flat_budget:
            return f"rows end to end, at most {self.flat_budget} tokens a pass"
        recomputed = " and activation checkpointing" if self.checkpointing else ""
        return f"TRL's own, with {self.rows} rows a pass{recomputed}; not the fast one, because {self.why_not_flat}"


def plan_step(
    model: Footprint,
    lengths: Sequence[int],
    batch: int,
    gpu: Gpu | None,
    why_not_flat: str | None,
    checkpointing: bool | None = None,
) -> StepPlan:
    """The quickest way that fits, beside a sleeping engine if any does. `checkpointing` is the user's, if set."""
    longest, ways = max(lengths), []
    if why_not_flat is None:
        usual = batch * statistics.fmean(lengths) + 2.5 * math.sqrt(batch) * statistics.pstdev(map(float, lengths))
        for tokens in (max(longest, min(usual, LONGEST_PASS if gpu else _CPU_PASS)), longest):
            budget = math.ceil(tokens / LENGTH_STEP) * LENGTH_STEP
            logits = 14 * budget * model.vocabulary
            ways.append(StepPlan(batch, model.training(budget, False) + logits, flat_budget=budget))
    reason = why_not_flat or "memory is short"
    divisors = [rows for rows in range(batch, 0, -1) if batch % rows == 0]
    tries = [(batch, False), *((rows, True) for rows in divisors)]
    for rows, recompute in tries if checkpointing is None else [(rows, checkpointing) for rows in divisors]:
        ways.append(StepPlan(rows, model.training(rows * longest, recompute), recompute, why_not_flat=reason))
    if gpu is None:
        return ways[0]
    for engine in (ENGINE_ASLEEP, 0):
        for way in ways:
            if way.peak + engine <= gpu.ours:
                return way
    raise InputError(
        f"Training needs about {ways[-1].peak / GIB:.1f} GiB, and this GPU has {gpu.ours / GIB:.1f} GiB free. "
        f"Train less with --lora or --qlora, shorten the longest row ({longest} tokens), or free the GPU."
    )
