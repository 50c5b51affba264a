"""Passes launched from Python, which get smaller if memory runs out."""

import logging
from typing import Any

import torch

from sft.training.fast.flat import forward_backward
from sft.training.fast.passes import Step

logger = logging.getLogger(__name__)


class EagerPasses:
    def __init__(self, model: Any, budget: int, recompute: bool) -> None:
        self._model, self._budget, self._recompute = model, budget, recompute

    def run(self, step: Step) -> torch.Tensor:
        """Set the model's gradients to the step's, and return its loss."""
        while True:
            passes = step.passes(self._budget)
            try:
                return torch.stack([forward_backward(self._model, part, self._recompute) for part in passes]).sum()
            except torch.OutOfMemoryError:
                largest = max(part.lines.shape[1] for part in passes)
                if largest > step.longest:
                    self._budget = max(largest // 2, step.longest)
                elif not self._recompute:
                    self._recompute = True
                else:
                    raise
            self._model.zero_grad()
            recomputed = " and activation checkpointing" if self._recompute else ""
            logger.warning("The GPU ran out of memory. Going on with %d tokens a pass%s.", self._budget, recomputed)
