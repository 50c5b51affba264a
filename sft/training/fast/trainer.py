"""TRL's trainer with its step replaced by flat passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl import SFTTrainer

from sft.training.fast.flat import forward_backward
from sft.training.fast.graphs import LENGTH_STEP, GraphedPasses
from sft.training.fast.passes import PassCollator


class FastTrainer(SFTTrainer):
    """Plain TRL until `take_flat_steps` is called."""

    args: Any
    _graphed: GraphedPasses | None = None

    def take_flat_steps(self, budget: int, graphs: bool) -> None:
        self.data_collator = PassCollator(budget, LENGTH_STEP if graphs else 1)
        self._graphed = GraphedPasses(self.model, budget) if graphs else None
        self.args.logging_nan_inf_filter = False  # It waits for the GPU at every step.

    def training_step(self, model: Any, inputs: dict[str, Any], *more: Any, **options: Any) -> torch.Tensor:
        if "passes" not in inputs:
            return super().training_step(model, inputs, *more, **options)
        if not model.training:
            model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        passes = inputs["passes"].tensors
        if self._graphed:
            return self._graphed.run(passes)
        return torch.stack([forward_backward(model, lines.to(model.device)) for lines in passes]).sum()

    def train(self, *arguments: Any, **options: Any) -> Any:
        try:
            with _optimizer_unhindered(isinstance(self.data_collator, PassCollator) and "paged" not in self.args.optim):
                return super().train(*arguments, **options)
        finally:
            self._graphed = None


@contextmanager
def _optimizer_unhindered(wanted: bool) -> Iterator[None]:
    """bitsandbytes waits for the GPU after every parameter, which only its paged optimizers need."""
    if not wanted or not torch.cuda.is_available():
        yield
        return
    from bitsandbytes.optim import optimizer

    library: Any = optimizer
    wait, library.sync_gpu = library.sync_gpu, lambda tensor: None
    try:
        yield
    finally:
        library.sync_gpu = wait
