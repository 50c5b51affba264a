"""One evaluation: answers from the current weights, saved, then scored."""

import logging
import math
import random
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from sft.data.examples import Exam
from sft.data.rendering import Renderer
from sft.engine.embedded import TransformersEngine, refuse_constraint
from sft.engine.inside.link import in_thread
from sft.engine.interface import Answer, Decoding, Engine, Questions
from sft.engine.server import Place
from sft.errors import EngineError
from sft.ranks.team import team
from sft.run.evaluation import AnsweredRow, Evaluation, swap_seconds
from sft.run.folder import RunFolder
from sft.run.report.live import LiveReport
from sft.run.selection import Selection
from sft.scoring.reasoning import left_open, without_reasoning
from sft.scoring.scorer import Scorer, as_text, name_of
from sft.settings import EngineSettings
from sft.training.elsewhere import Elsewhere
from sft.training.held_out_loss import answer_losses
from sft.training.parallel.following import call_others, dismiss, follow
from sft.training.stopwatch import Stopwatch
from sft.training.weights import plain_model, weight_stream

logger = logging.getLogger(__name__)

T = TypeVar("T")
Stages = Generator[Future[Any], None, Evaluation]
"""An evaluation that yields whatever it waits for. Other threads only compute: they write nothing."""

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
        self._model, self._swap, self._closed = model, swap, False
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
                evaluation = self._record(step, *self._answer(optimizer, watch), self._losses(watch))
            except EngineError as error:
                evaluation = self._failed(step, error)
            else:
                save(evaluation)
                evaluation = evaluation.graded_by(self._scorer)
                watch.lap("score")
        return self._conclude(evaluation, watch, save)

    def evaluating(self, step: int, save: Callable[[Evaluation], None]) -> Stages:
        """`evaluate` for an engine elsewhere. Only what comes before the first yield needs this step's weights."""
        engine, watch = self._swap, Stopwatch()
        assert isinstance(engine, Elsewhere)
        try:
            with _unseen_by_training(self._model):
                checksum, losses = engine.hand_over(self._questions, watch), self._losses(watch)
            yield (answering := in_thread(lambda: self._answer_unseen(engine, checksum, watch)))
            evaluation = self._record(step, checksum, answering.result(), losses)
        except EngineError as error:
            engine.stop()
            return self._conclude(self._failed(step, error), watch, save)
        save(evaluation)

        def grade() -> Evaluation:
            own = Stopwatch()
            graded = evaluation.graded_by(self._scorer)
            own.lap("score")
            watch.seconds |= own.seconds
            return graded

        if all(name_of(f).startswith("sft.") for f in [self._scorer.function, *self._scorer.several.values()]):
            yield (grading := in_thread(grade))
            return self._conclude(grading.result(), watch, save)
        # A user's function may seed or draw random numbers, whose generators every thread shares with training.
        with _unseen_by_training(self._model):
            graded = grade()
        return self._conclude(graded, watch, save)

    def on_first_rank(self, action: Callable[[], T]) -> T | None:
        """Only the first rank has an engine elsewhere. Until `action` ends, the others lend it their shards."""
        if not team().is_first:
            with _unseen_by_training(self._model):
                follow(self._model)
            return None
        result = action()
        dismiss()
        return result

    def close(self) -> None:
        self._closed = True
        if self._swap:
            self._swap.stop()

    def _answer(self, optimizer: Any, watch: Stopwatch) -> tuple[str, list[Answer]]:
        if self._swap:
            return self._swap.answer_persistently(self._questions, optimizer, watch)
        engine: Engine = TransformersEngine(plain_model(self._model), self._renderer.tokenizer)
        result = engine.load(weight_stream(self._model)), engine.generate(self._questions)
        watch.lap("generate")
        return result

    def _answer_unseen(self, engine: Elsewhere, checksum: str, watch: Stopwatch) -> list[Answer]:
        questions = replace(self._questions, on_answer=lambda: None)  # The progress bar is training's.
        try:
            return engine.answers(questions, checksum)
        except EngineError as error:
            if self._closed:
                raise
            logger.warning("%s. Asking again.", error)
            return engine.answers(questions, checksum)
        finally:
            watch.lap("generate")

    def _losses(self, watch: Stopwatch) -> list[tuple[float, int]]:
        if not self._references:
            return []
        if isinstance(self._swap, Elsewhere):
            call_others(self._model, answer_losses, self._references)
        losses = answer_losses(self._model, self._references)
        for row, (loss, _) in zip(self._exam.rows, losses, strict=True):
            if not math.isfinite(loss):
                raise EngineError(f"the loss on row {row.id} of {row.set} is not finite")
        watch.lap("loss")
        return losses

    def _record(self, step: int, checksum: str, answers: list[Answer], losses: list[tuple[float, int]]) -> Evaluation:
        engine = "vllm" if self._swap else "transformers"
        weights = "fp8" if self._swap and self._swap.quantized else "as trained"
        evaluation = recorded(self._exam, self._renderer, self._questions, step, answers, engine, weights, checksum)
        for row, loss in zip(evaluation.rows, losses, strict=False):
            row.loss = loss
        return evaluation

    def _failed(self, step: int, error: EngineError) -> Evaluation:
        if self._swap and not self._swap.has_started:
            raise error  # A run that cannot evaluate at all should say so now, not after training.
        return Evaluation(step=step, status="failed", error=str(error))

    def _conclude(self, evaluation: Evaluation, watch: Stopwatch, save: Callable[[Evaluation], None]) -> Evaluation:
        evaluation.seconds = watch.seconds
        save(evaluation)
        self._log(evaluation)
        if self._report:
            self._report.refresh()
        return evaluation

    def _log(self, evaluation: Evaluation) -> None:
        if evaluation.status != "scored":
            logger.warning("Step %d has no score: %s", evaluation.step, evaluation.error)
            return
        answers = f"{evaluation.answer_tokens:.0f} tokens an answer, {evaluation.cut_off_share:.0%} cut off"
        kind = "hand-over" if isinstance(self._swap, Elsewhere) else "swap"
        swap = f", {kind} {swap_seconds(evaluation.seconds):.2f} s" if self._swap else ""
        answers += ", from weights in FP8" if evaluation.rounded else ""
        spent = f"answers {evaluation.seconds['generate']:.1f} s{swap}"
        logger.info("Step %d: %s; %s (%s).", evaluation.step, evaluation.describe(), answers, spent)


def recorded(
    exam: Exam,
    renderer: Renderer,
    questions: Questions,
    step: int,
    answers: list[Answer],
    engine: str,
    weights: str,
    checksum: str | None,
) -> Evaluation:
    """Any engine's `answers` to an exam, not yet scored."""
    rows = []
    for row, prompt, span in zip(exam.rows, exam.prompts, pairwise(questions.first_answers()), strict=False):
        own = answers[slice(*span)]
        rows.append(
            AnsweredRow(
                id=row.id,
                set=row.set,
                samples=[text_of(answer.tokens, prompt, renderer, questions.decoding) for answer in own],
                finish_reasons=[answer.finish_reason for answer in own],
                lengths=[len(answer.tokens) for answer in own],
                prompt=as_text(row.prompt),
                columns=row.columns,
            )
        )
    return Evaluation(
        step=step,
        status="answered",
        checksum=checksum,
        decoding={
            "engine": engine,
            "weights": weights,
            **asdict(questions.decoding),
            "max_new_tokens": exam.max_new_tokens,
            "stop_token_ids": renderer.stop_ids,
        },
        predictions=[without_reasoning(row.samples[0]) for row in rows],
        reference=exam.references,
        rows=rows,
    )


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
