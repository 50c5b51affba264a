"""Each step's loss, read from the device late and many at a time, so that no step waits for its own."""

import math
import time
from pathlib import Path
from typing import NamedTuple

import torch

from sft.run import training_log
from sft.run.training_log import LoggedStep

_MOST_UNREAD = 100


class _Step(NamedTuple):
    number: int
    parts: list[torch.Tensor]
    gradient_norm: torch.Tensor | None
    learning_rate: float
    seconds: float


class NotFinite(NamedTuple):
    step: int
    what: str


class Losses:
    def __init__(self, log: Path | None, first_step: int, may_overflow: bool) -> None:
        """`may_overflow` is for fp16, whose scaler finds its range by overflowing and skips those steps."""
        if log:
            training_log.rewind(log, first_step)
        self._log, self._may_overflow = log, may_overflow
        self._began = time.monotonic()
        self._parts: list[torch.Tensor] = []
        self._unread: list[_Step] = []

    def add(self, part: torch.Tensor) -> None:
        """A micro-batch's share of the step's loss."""
        self._parts.append(part.detach().clone())  # A CUDA graph writes every loss to the same place.

    def end_step(self, number: int, gradient_norm: object, learning_rate: float) -> None:
        if self._parts:
            norm = gradient_norm.clone() if isinstance(gradient_norm, torch.Tensor) else None
            self._unread.append(_Step(number, self._parts, norm, learning_rate, time.monotonic() - self._began))
            self._parts = []

    @property
    def overdue(self) -> bool:
        return len(self._unread) >= _MOST_UNREAD

    def read(self) -> NotFinite | None:
        """Wait for the device and log the unread steps, up to the first that went wrong."""
        steps, self._unread = self._unread, []
        parts = iter(_values([part for step in steps for part in step.parts]))
        norms = iter(_values([step.gradient_norm for step in steps if step.gradient_norm is not None]))
        sound: list[LoggedStep] = []
        fault = None
        for step in steps:
            loss = sum(next(parts) for _ in step.parts)
            norm = 0.0 if step.gradient_norm is None else next(norms)
            # A gradient that overflows spoils the weights, and would get the next step's rows blamed.
            if not self._may_overflow and not math.isfinite(loss + norm):
                what = f"the gradient's norm is {norm}" if math.isfinite(loss) else f"the loss is {loss}"
                fault = NotFinite(step.number, what)
                break
            if math.isfinite(loss):
                seconds = round(step.seconds, 3)
                sound.append(LoggedStep(step=step.number, loss=loss, learning_rate=step.learning_rate, seconds=seconds))
        if sound and self._log:
            training_log.append(self._log, sound)
        return fault


def _values(scalars: list[torch.Tensor]) -> list[float]:
    return torch.stack([scalar.reshape(()) for scalar in scalars]).tolist() if scalars else []
