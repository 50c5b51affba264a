"""TRL's trainer with its step replaced by flat passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl import SFTTrainer

from sft.training.fast.eager import EagerPasses
from sft.training.fast.graphs import GraphedPasses
from sft.training.fast.passes import collate


class FastTrainer(SFTTrainer):
    """Plain TRL until `take_flat_steps` is called."""

    args: Any
    _passes: EagerPasses | GraphedPasses | None = None

    def take_flat_steps(self, passes: EagerPasses | GraphedPasses) -> None:
        self.data_collator, self._passes = collate, passes
        self.args.logging_nan_inf_filter = False  # It waits for the GPU at every step.

    def training_step(self, model: Any, inputs: dict[str, Any], *more: Any, **options: Any) -> torch.Tensor:
        if not self.optimizer.state and (make := getattr(self._optimizer(), "make_state", None)):
            make()
        if not self._passes:
            return super().training_step(model, inputs, *more, **options)
        if not model.training:
            model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        return self._passes.run(inputs["passes"])

    def train(self, *arguments: Any, **options: Any) -> Any:
        with _optimizer_unhindered(self._passes is not None and "paged" not in self.args.optim):
            return super().train(*arguments, **options)

    def _optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)  # Inside accelerate's wrapper.

    def _clip_grad_norm(self, model: Any) -> Any:
        if clip := getattr(self._optimizer(), "clip_and_magnify", None):
            return clip()
        return super()._clip_grad_norm(model)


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
