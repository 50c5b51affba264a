"""One evaluation: answers from the current weights, saved, then scored."""

import logging
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sft.data.examples import Exam
from sft.data.rendering import Renderer
from sft.engine.embedded import TransformersEngine
from sft.engine.interface import Answer, Engine, Questions
from sft.engine.server import Place
from sft.errors import EngineError, ScorerError
from sft.run.evaluation import AnsweredRow, Evaluation
from sft.run.selection import Selection
from sft.scoring.scorer import Scorer
from sft.settings import EngineSettings
from sft.training.stopwatch import Stopwatch
from sft.training.swap import Swap
from sft.training.weights import plain_model, weight_stream

logger = logging.getLogger(__name__)

_NOT_THE_SWAP = {"start", "generate", "score"}


def swap_seconds(seconds: dict[str, float]) -> float:
    """What an evaluation spent on changing places with an engine that was already running."""
    return sum(spent for phase, spent in seconds.items() if phase not in _NOT_THE_SWAP)


@dataclass(frozen=True)
class Examiner:
    """What is asked, who answers, and how it is graded."""

    exam: Exam
    renderer: Renderer
    scorer: Scorer
    selection: Selection
    place: Place | None
    engine: EngineSettings


class Evaluator:
    def __init__(self, model: Any, examiner: Examiner, swap: Swap | None) -> None:
        """Without a `swap`, the embedded engine answers."""
        self._model, self._swap = model, swap
        self._exam, self._renderer, self._scorer = examiner.exam, examiner.renderer, examiner.scorer
        self._questions = Questions(self._exam.prompts, self._exam.limits, self._renderer.stop_ids)

    def evaluate(self, step: int, optimizer: Any, save: Callable[[Evaluation], None]) -> Evaluation:
        """The answers are saved before they are scored, so a failing scorer loses nothing."""
        watch = Stopwatch()
        with _unseen_by_training(self._model):
            try:
                evaluation = self._record(step, *self._answer(optimizer, watch))
                save(evaluation)
                metrics = self._scorer.score(evaluation.predictions, evaluation.reference)
                watch.lap("score")
                evaluation = evaluation.model_copy(update={"status": "scored", "metrics": metrics})
            except ScorerError as error:
                evaluation = evaluation.model_copy(update={"error": f"the score function failed: {error}"})
            except EngineError as error:
                if self._swap and not self._swap.has_started:
                    raise  # A run that cannot evaluate at all should say so now, not after training.
                evaluation = Evaluation(step=step, status="failed", error=str(error))
        evaluation.seconds = watch.seconds
        save(evaluation)
        self._log(evaluation)
        return evaluation

    def close(self) -> None:
        if self._swap:
            self._swap.stop()

    def _answer(self, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        if self._swap:
            return self._swap.answer_persistently(self._questions, optimizer, watch)
        engine: Engine = TransformersEngine(plain_model(self._model))
        result = engine.load(weight_stream(self._model)), engine.generate(self._questions)
        watch.lap("generate")
        return result

    def _record(self, step: int, checksum: str, answers: list[Answer]) -> Evaluation:
        texts = [self._renderer.decode(answer.tokens) for answer in answers]
        return Evaluation(
            step=step,
            status="answered",
            checksum=checksum,
            decoding={
                "engine": "vllm" if self._swap else "transformers",
                "temperature": 0,
                "max_new_tokens": self._exam.max_new_tokens,
                "stop_token_ids": self._renderer.stop_ids,
            },
            predictions=texts,
            reference=self._exam.references,
            rows=[
                AnsweredRow(id=key, samples=[text], finish_reasons=[answer.finish_reason])
                for key, text, answer in zip(self._exam.ids, texts, answers, strict=True)
            ],
        )

    def _log(self, evaluation: Evaluation) -> None:
        if evaluation.status != "scored":
            logger.warning("Step %d has no score: %s", evaluation.step, evaluation.error)
            return
        scores = ", ".join(f"{key} {value:.4f}" for key, value in evaluation.metrics.items())
        swap = f", swap {swap_seconds(evaluation.seconds):.2f} s" if self._swap else ""
        logger.info("Step %d: %s (answers %.1f s%s).", evaluation.step, scores, evaluation.seconds["generate"], swap)


@contextmanager
def _unseen_by_training(model: Any) -> Iterator[None]:
    """Put back the modes and the random state, which an engine or a score function may change."""
    modes = [(module, module.training) for module in model.modules()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            model.eval()
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, training in modes:
            module.training = training
