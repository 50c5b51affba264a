import json
from dataclasses import replace
from pathlib import Path

import pytest

from sft.data.chat.renderer import Renderer
from sft.data.rows import Row
from sft.errors import InputError
from sft.evaluation.eval_set import make_eval_suite
from sft.run.comparison import MetricByRow
from sft.run.evaluation import AnsweredRow, Evaluation
from sft.scoring.loading import load_scorer
from sft.settings import Settings, resolve
from sft.settings.sets import SetSettings
from tests.support import tiny
from tests.support.jobs import prepare

SCORERS = """
def total(predictions, references):
    return {"final": 0.5}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SCORERS)
    for name, answer in {"train": "blue", "short": "white", "long": "four and a half " * 20}.items():
        rows = [{"prompt": f"{name} {n}", "res": answer} for n in range(5)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_adding_a_set_changes_no_others_prompts_seeds_or_limit(model_dir):
    def requests(sets):
        job = prepare(model=model_dir, dataset="train.jsonl", eval_dataset=sets, temperature=1, eval_rows=3)
        return [replace(request, number=0) for request in job.eval_suite.requests]

    alone, both = requests("short.jsonl"), requests("long=long.jsonl,short=short.jsonl")
    assert both[3:] == alone
    assert both[0].params.max_tokens > alone[0].params.max_tokens == 32


def test_a_run_of_the_first_release_keeps_one_limit_and_one_series_of_seeds():
    renderer, user = Renderer(tiny.tokenizer()), [{"role": "user", "content": "ping"}]
    rows = [Row("1", "here", user, "z" * 40, "a"), Row("1", "here", user, "z", "b")]

    def params(rows, legacy):
        rendered, by_set = list(zip(rows, renderer.render(rows), strict=True)), dict.fromkeys("ab", SetSettings())
        return [
            request.params for request in make_eval_suite(rendered, renderer, 512, None, by_set, 7, legacy).requests
        ]

    assert params(rows, legacy=True) == params([replace(row, set="a") for row in rows], legacy=False)
    assert params(rows, legacy=True)[1] != params(rows, legacy=False)[1]


def test_evaluation_and_test_sets_of_one_name_keep_their_own_settings(model_dir):
    evaluated = {"a": {"path": "short.jsonl", "score": "f1"}, "b": "long.jsonl"}
    tested = {"a": {"path": "long.jsonl", "score": "chrf", "max_new_tokens": 5, "eval_rows": 2}, "b": "short.jsonl"}
    job = prepare(model=model_dir, dataset="train.jsonl", eval_dataset=evaluated, test_dataset=tested, eval_rows=4)
    assert [(len(one.rows), one.params.max_tokens) for one in job.test_suite.sets] == [(2, 5), (5, 32)]
    assert [suite.scorer.by_set["a"].function.__name__ for suite in (job.eval_suite, job.test_suite)] == ["f1", "chrf"]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"score": "mine.py:total", "guard": True}, "the set b is a guard.*as a list"),
        ({"score": "mine.py:nothing"}, "The set b: .* no function 'nothing'"),
        ({"score": "number"}, "long.jsonl, line 1"),
        ({"choices": "yes,no"}, "need vLLM"),
    ],
)
def test_a_set_that_cannot_be_scored_is_refused_before_training(model_dir, block, message):
    with pytest.raises(InputError, match=message):
        prepare(
            model=model_dir,
            dataset="train.jsonl",
            eval_dataset={"a": "short.jsonl", "b": {"path": "long.jsonl", **block}},
        )


def scored(scorer_of_b):
    sets = {"a": "short.jsonl", "b": {"path": "long.jsonl", "score": scorer_of_b}}
    scorer = load_scorer(resolve(Settings, {"model": "m", "dataset": "d", "eval_dataset": sets}), "final")
    answers = {"a": ["the sky is blue", "no"] * 10, "b": ["the sky is blue today", "the sky is grey"] * 10}
    rows = [
        AnsweredRow(id=str(n), set=name, samples=[text], finish_reasons=["stop"])
        for name, texts in answers.items()
        for n, text in enumerate(texts)
    ]
    return Evaluation(step=0, status="answered", rows=rows, reference=["the sky is blue"] * 40).scored_by(
        scorer
    ), scorer


def test_a_mean_over_a_corpus_score_and_a_row_score_has_a_true_interval():
    evaluation, _ = scored("bleu")
    metrics, by_row = evaluation.metrics, MetricByRow.of(evaluation, "final")
    assert metrics["final"] == pytest.approx((metrics["a_final"] + metrics["b_final"]) / 2)
    assert sum(value for _, value in by_row.rows.values()) / 40 == pytest.approx(metrics["final"])


def test_a_set_without_row_scores_leaves_the_others_theirs_and_the_mean_untested():
    evaluation, _ = scored("mine.py:total")
    assert [len(MetricByRow.of(evaluation, key).rows) for key in ("a_final", "b_final", "final")] == [20, 0, 0]
    assert list(evaluation.intervals) == ["a_final"]


def test_an_edit_of_one_sets_scorer_changes_the_revision():
    before = scored("mine.py:total")[1].revision
    Path("mine.py").write_text(SCORERS.replace("0.5", "0.25"))
    assert scored("mine.py:total")[1].revision != before
