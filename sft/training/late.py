"""An evaluation that goes on while the model trains."""

from concurrent.futures import Future, wait
from typing import Any

from sft.run.evaluation import Evaluation
from sft.training.evaluator import Stages


class Late:
    """Making it hands the weights over."""

    def __init__(self, step: int, epoch: float | None, stages: Stages) -> None:
        self.step, self.epoch, self._stages = step, epoch, stages
        self._awaited: Future[Any] | Evaluation = self._advance()

    def result(self, waits: bool) -> Evaluation | None:
        """Does what is ready to be done. Without `waits`, None while other threads are still at work."""
        while isinstance(self._awaited, Future):
            if wait([self._awaited], timeout=None if waits else 0).not_done:
                return None
            self._awaited = self._advance()
        return self._awaited

    def _advance(self) -> Future[Any] | Evaluation:
        try:
            return next(self._stages)
        except StopIteration as end:
            return end.value
