"""`evaluate`, and what it costs in a run."""

import threading
from concurrent.futures import Future
from itertools import pairwise

import pytest

from sft.data.chat.renderer import Renderer
from sft.data.rows import Row
from sft.engine.types import Completion
from sft.errors import EngineError
from sft.evaluation.evaluate import evaluate
from sft.run.evaluation import Evaluation
from sft.sampling.sampler import Sampler, Samples
from sft.scoring.scorer import Scorer
from tests.support import tiny
from tests.support.jobs import eval_suite_of

RENDERER = Renderer(tiny.tokenizer())
ROWS = [
    Row(str(n), f"row {n}", [{"role": "user", "content": thing}], colour)
    for n, (thing, colour) in enumerate(tiny.COLOURS.items())
]


class FakeSampler(Sampler):
    """The test decides when it answers."""

    def __init__(self, error=None, has_started=True):
        self.model, self.has_started, self.future, self._error = None, has_started, Future(), error

    def submit(self, requests, timer, background=False):
        if self._error:
            raise self._error
        timer.lap("generate")
        return self.future

    def answer(self, *texts):
        completions = [
            [Completion([*RENDERER.tokenizer.encode(text), RENDERER.stop_token_ids[0]], "stop")] for text in texts
        ]
        self.future.set_result(Samples(completions, "the checksum", "fake"))


def test_answers_are_saved_before_they_are_scored_and_both_by_the_callers_thread():
    sampler, saved = FakeSampler(), []

    def save(evaluation):
        saved.append((evaluation.status, threading.current_thread()))

    pending = evaluate(eval_suite_of(ROWS, RENDERER), sampler, 7, save, background=True)
    assert (pending.done(), saved) == (False, [])
    sampler.answer("blue", "green", "blue", "blue")
    result = pending.result()
    assert (result.step, result.metrics, result.checksum) == (7, {"final": 0.5}, "the checksum")
    assert saved == [("answered", threading.current_thread()), ("scored", threading.current_thread())]


def test_a_users_function_never_scores_in_another_thread():
    threads, sampler = [], FakeSampler()
    scorer = Scorer(lambda predictions, references: threads.append(threading.current_thread()) or {"final": 1}, "final")
    sampler.answer(*"abcd")
    assert evaluate(eval_suite_of(ROWS, RENDERER, scorer=scorer), sampler, 1, lambda _: None, background=True).done()
    assert threads == [threading.current_thread()]


def test_an_engines_failure_costs_the_score_unless_the_engine_never_worked():
    eval_suite, error, saved = eval_suite_of(ROWS, RENDERER), EngineError("it crashed"), []
    assert evaluate(eval_suite, FakeSampler(error), 3, saved.append).metrics() == {}
    assert [(one.status, one.error, one.rows) for one in saved] == [("failed", "it crashed", [])]
    with pytest.raises(EngineError, match="it crashed"):
        evaluate(eval_suite, FakeSampler(error, has_started=False), 0, saved.append)


def test_a_late_evaluation_of_a_run_parses_no_more_than_an_early_one(job, monkeypatch):
    parse, parsed, marks = Evaluation.model_validate_json, [], []
    monkeypatch.setattr(Evaluation, "model_validate_json", lambda text: parsed.append(text) or parse(text))

    def score(predictions, references):
        marks.append(len(parsed))
        return {"final": len(marks)}

    job(score, max_steps=10, eval_steps=1, patience=5, max_new_tokens=1)
    per_evaluation = [after - before for before, after in pairwise(marks[1:])]
    assert len(per_evaluation) == 10 and max(per_evaluation) <= 1
