"""What the log says of an evaluation: its scores, each under its scorer's name, and one of its answers."""

import logging
from typing import NamedTuple

from sft.evaluation.eval_set import EvalSuite
from sft.run.evaluation import Evaluation, swap_seconds
from sft.run.metric_names import describe_scores, name_beside_training_loss

logger = logging.getLogger(__name__)

_PROMPT_CHARACTERS = 80
_ANSWER_CHARACTERS = 60


class LatestScore(NamedTuple):
    """What the progress display needs of an evaluation."""

    step: int
    name: str
    value: float
    seconds: float
    """Without the engine's start, which the next evaluation will not need."""

    @classmethod
    def of(cls, evaluation: Evaluation, eval_suite: EvalSuite, metric: str) -> "LatestScore":
        name = name_beside_training_loss(evaluation, _scorers(eval_suite))[metric]
        seconds = sum(spent for phase, spent in evaluation.seconds.items() if phase != "start")
        return cls(evaluation.step, name, evaluation.metrics[metric], seconds)


def log_evaluation(title: str, evaluation: Evaluation, eval_suite: EvalSuite, overhead: str | None) -> None:
    """`overhead` names the time that the sampler spends on other things than generating."""
    if evaluation.status != "scored":
        logger.warning("%s has no score: %s", title, evaluation.error)
        return
    scores = describe_scores(evaluation, _scorers(eval_suite))
    if evaluation.answer_tokens is None:
        logger.info("%s: %s.", title, scores)
        return
    answers = f"{evaluation.answer_tokens:.0f} tokens per answer, {evaluation.cut_off_share:.0%} cut off"
    if evaluation.fp8:
        answers += ", from weights in FP8"
    spent = f"generation {evaluation.seconds['generate']:.1f} s"
    if overhead:
        spent += f", {overhead} {swap_seconds(evaluation.seconds):.2f} s"
    logger.info("%s: %s; %s (%s).", title, scores, answers, spent)
    _log_sample(evaluation)


def _log_sample(evaluation: Evaluation) -> None:
    """Always the same row, so that one can watch its answer change."""
    index, row = next((index, row) for index, row in enumerate(evaluation.rows) if row.samples)
    question = f"\n\n{row.prompt}".rpartition("\n\nuser: ")[2]
    answer, reference = evaluation.predictions[index] or row.samples[0], evaluation.reference[index]
    logger.info("  Prompt: %s", _quote(question, _PROMPT_CHARACTERS))
    expected = f" (reference: {_quote(reference, _ANSWER_CHARACTERS)})" if reference else ""
    logger.info("  Answer: %s%s", _quote(answer, _ANSWER_CHARACTERS), expected)


def _quote(text: str, limit: int) -> str:
    """On one line. A long text keeps its end too, where the result often is."""
    text = text.strip()
    return repr(text if len(text) <= limit else f"{text[: limit * 2 // 3]}...{text[-(limit // 3) :]}")


def _scorers(eval_suite: EvalSuite) -> str:
    """Where the sets' scorers differ, the evaluation records each one's."""
    return next((one.settings.score for one in eval_suite.sets if one.params), "")
