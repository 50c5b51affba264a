"""One evaluation: answers from the current weights, saved, then scored."""

import logging
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch

from sft.data.examples import Exam
from sft.data.rendering import Renderer
from sft.engine.embedded import TransformersEngine, refuse_constraint
from sft.engine.interface import Answer, Decoding, Engine, Questions
from sft.engine.server import Place
from sft.errors import EngineError
from sft.run.evaluation import AnsweredRow, Evaluation, swap_seconds
from sft.run.folder import RunFolder
from sft.run.report.live import LiveReport
from sft.run.selection import Selection
from sft.scoring.reasoning import left_open, without_reasoning
from sft.scoring.scorer import Scorer, as_text
from sft.settings import EngineSettings
from sft.training.held_out_loss import answer_losses
from sft.training.stopwatch import Stopwatch
from sft.training.weights import plain_model, weight_stream

logger = logging.getLogger(__name__)

_PROMPT_TAIL = 16
"""Enough of a prompt's last tokens to see whether it opens a reasoning block."""


@dataclass(frozen=True)
class Examiner:
    """What is asked, who answers, and how it is graded."""

    exam: Exam
    renderer: Renderer
    scorer: Scorer
    selection: Selection
    place: Place | None
    engine: EngineSettings
    decoding: Decoding = field(default_factory=Decoding)
    measures_loss: bool = False
    reports_to: RunFolder | None = None
    """The run whose report is refreshed from its folder after each evaluation."""

    def __post_init__(self) -> None:
        if self.place is None:
            refuse_constraint(self.decoding)


class Respondent(Protocol):
    """vLLM, with a way to give it the model's current weights."""

    has_started: bool

    @property
    def quantized(self) -> bool: ...

    def answer_persistently(self, questions: Questions, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        """The checksum of the current weights, and their answers."""

    def stop(self) -> None: ...


class Evaluator:
    def __init__(self, model: Any, examiner: Examiner, swap: Respondent | None) -> None:
        """Without a `swap`, the embedded engine answers."""
        self._model, self._swap = model, swap
        self._exam, self._renderer, self._scorer = examiner.exam, examiner.renderer, examiner.scorer
        exam = self._exam
        questions = Questions(exam.prompts, exam.limits, self._renderer.stop_ids, examiner.decoding, scenes=exam.scenes)
        self._questions = questions.with_probe() if swap else questions
        self._references = self._renderer.render(self._exam.rows) if examiner.measures_loss else None
        self._report = examiner.reports_to and LiveReport(examiner.reports_to, examiner.selection)

    def evaluate(self, step: int, optimizer: Any, save: Callable[[Evaluation], None]) -> Evaluation:
        """The answers are saved before they are scored, so a failing scorer loses nothing."""
        watch = Stopwatch()
        with _unseen_by_training(self._model):
            try:
                evaluation = self._record(step, *self._answer(optimizer, watch))
                self._add_losses(evaluation, watch)
            except EngineError as error:
                if self._swap and not self._swap.has_started:
                    raise  # A run that cannot evaluate at all should say so now, not after training.
                evaluation = Evaluation(step=step, status="failed", error=str(error))
            else:
                save(evaluation)
                evaluation = evaluation.graded_by(self._scorer)
                watch.lap("score")
        evaluation.seconds = watch.seconds
        save(evaluation)
        self._log(evaluation)
        if self._report:
            self._report.refresh()
        return evaluation

    def close(self) -> None:
        if self._swap:
            self._swap.stop()

    def _answer(self, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        if self._swap:
            return self._swap.answer_persistently(self._questions, optimizer, watch)
        engine: Engine = TransformersEngine(plain_model(self._model), self._renderer.tokenizer)
        result = engine.load(weight_stream(self._model)), engine.generate(self._questions)
        watch.lap("generate")
        return result

    def _record(self, step: int, checksum: str, answers: list[Answer]) -> Evaluation:
        spans = list(pairwise(self._questions.first_answers()))
        rows = [self._row(index, answers[slice(*spans[index])]) for index in range(len(self._exam.ids))]
        return Evaluation(
            step=step,
            status="answered",
            checksum=checksum,
            decoding={
                "engine": "vllm" if self._swap else "transformers",
                "weights": "fp8" if self._swap and self._swap.quantized else "as trained",
                **asdict(self._questions.decoding),
                "max_new_tokens": self._exam.max_new_tokens,
                "stop_token_ids": self._renderer.stop_ids,
            },
            predictions=[without_reasoning(row.samples[0]) for row in rows],
            reference=self._exam.references,
            rows=rows,
        )

    def _row(self, index: int, answers: list[Answer]) -> AnsweredRow:
        row, prompt = self._exam.rows[index], self._exam.prompts[index]
        return AnsweredRow(
            id=row.id,
            set=row.set,
            samples=[text_of(answer.tokens, prompt, self._renderer, self._questions.decoding) for answer in answers],
            finish_reasons=[answer.finish_reason for answer in answers],
            lengths=[len(answer.tokens) for answer in answers],
            prompt=as_text(row.prompt),
            columns=row.columns,
        )

    def _add_losses(self, evaluation: Evaluation, watch: Stopwatch) -> None:
        if self._references:
            for row, loss in zip(evaluation.rows, answer_losses(self._model, self._references), strict=True):
                if not math.isfinite(loss[0]):
                    raise EngineError(f"the loss on row {row.id} of {row.set} is not finite")
                row.loss = loss
            watch.lap("loss")

    def _log(self, evaluation: Evaluation) -> None:
        if evaluation.status != "scored":
            logger.warning("Step %d has no score: %s", evaluation.step, evaluation.error)
            return
        answers = f"{evaluation.answer_tokens:.0f} tokens an answer, {evaluation.cut_off_share:.0%} cut off"
        swap = f", swap {swap_seconds(evaluation.seconds):.2f} s" if self._swap else ""
        answers += ", from weights in FP8" if evaluation.rounded else ""
        spent = f"answers {evaluation.seconds['generate']:.1f} s{swap}"
        logger.info("Step %d: %s; %s (%s).", evaluation.step, evaluation.describe(), answers, spent)


def text_of(answer: list[int], prompt: list[int], renderer: Renderer, decoding: Decoding) -> str:
    # With its opening tag, reasoning that was cut off cannot pass for an answer. A constraint allows none.
    opening = "" if decoding.constraint else left_open(renderer.text_of(prompt[-_PROMPT_TAIL:]))
    return opening + decoding.before_stop(renderer.decode(answer))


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
