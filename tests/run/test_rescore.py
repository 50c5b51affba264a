"""A run whose scorer changes between a stop and the resume."""

import logging
import shutil
from functools import partial
from pathlib import Path

import pytest

from sft import cli
from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.run.rescore import rescore_run
from sft.run.selection import BestCheckpointPolicy
from sft.scoring.loading import load_scorer
from sft.scoring.scorer import Scorer
from sft.settings.evaluation import ScoringSettings
from tests.support import runs
from tests.support.mock_judge import judging

CHECKPOINT = Path(__file__).parents[1] / "fixtures/format-1/finished/checkpoint-20"
POLICY = BestCheckpointPolicy()


def scorer(score):
    return load_scorer(ScoringSettings(score=score), "final")


def finals(run):
    return {score.step: score.metrics.get("final") for score in run.scores()}


@pytest.fixture
def run(tmp_path, caplog):
    """Scored by `contains`, under which step 1 is the best. Under `number`, step 2 is. It records no scorer."""
    caplog.set_level(logging.INFO, "sft")
    answers = {0: ["no", "no"], 1: ["3 or 4", "5 or 6"], 2: ["3", "no"], 3: ["no", "no"]}
    run = runs.run_with(tmp_path / "run", ["3", "5"], answers, score="contains")
    for step in (1, 2, 3):
        shutil.copytree(CHECKPOINT, run.checkpoint(step))
    run.best.mkdir()
    run.update(best_step=1)
    return run


def test_every_saved_score_is_replaced_and_the_best_step_follows(run, caplog):
    run.save_test(run.evaluation(1))
    rescore_run(run, scorer("number"), POLICY)
    assert finals(run) == {0: 0, 1: 0, 2: 0.5, 3: 0}
    assert (run.read_record().best_step, run.best.exists(), run.test().metrics["final"]) == (2, False, 0)
    assert "saved answers are scored again" in caplog.text


def test_a_new_best_step_without_weights_is_set_aside(run, caplog):
    shutil.rmtree(run.checkpoint(2))
    rescore_run(run, scorer("number"), POLICY)
    assert (finals(run), run.read_record().best_step) == ({0: 0, 1: 0, 3: 0}, 3)
    assert list(run.path.glob("set-aside-*/eval_2.json")) and "weights of step 2 are gone" in caplog.text


def test_an_unchanged_scorer_is_called_only_for_a_run_that_does_not_record_it(run):
    calls = []
    counting = Scorer(lambda p, r: calls.append(p) or {"final": 1}, "final")
    for _ in range(2):
        rescore_run(run, counting, POLICY)
        assert len(calls) == 4


def test_a_scorer_that_fails_on_saved_answers_changes_nothing(run):
    before = run.evaluations(), run.read_record()
    with pytest.raises(InputError, match=r"saved answers of step 2 could not be scored again.*ZeroDivisionError"):
        rescore_run(run, Scorer(lambda p, r: {"final": 1 / (p[0] != "3")}, "final"), POLICY)
    assert (run.evaluations(), run.read_record()) == before


def test_a_crash_part_way_is_mended_even_if_the_edit_is_undone(run, monkeypatch):
    rescore_run(run, scorer("exact"), POLICY)
    before = finals(run)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run, "prune_checkpoints", lambda *_: 1 / 0)
        rescore_run(run, Scorer(lambda p, r: {"final": 1}, "final"), POLICY)
    rescore_run(run, scorer("exact"), POLICY)
    assert finals(run) == before


def test_the_revision_follows_the_files_that_a_scorer_imports_and_not_their_place(tmp_path):
    def revision(folder="a"):
        return scorer(f"{tmp_path / folder}/s.py:f").revision

    (tmp_path / "a/parts").mkdir(parents=True)
    sources = {"s.py": "def f(p, r):\n from parts import one", "parts/one.py": "from .two import X", "parts/two.py": ""}
    for name, source in sources.items():
        (tmp_path / "a" / name).write_text(source)
    seen = {revision()}
    (tmp_path / "a/unused.py").write_text("X = 1")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert {revision(), revision("b")} == seen
    for name, source in sources.items():
        (tmp_path / "a" / name).write_text(f"{source}\nX = 2")
        assert revision() not in seen
        seen.add(revision())


def test_the_revision_of_a_function_follows_its_code_and_its_bound_arguments():
    def cell(value):
        return eval(f"lambda p, r, weight=1: {{'final': {value} * weight}}", {})

    functions = [cell(1), cell(1), cell(2), partial(cell(1), weight=2), partial(cell(1), weight=3)]
    revisions = [Scorer(function, "final").revision for function in functions]
    assert revisions[0] == revisions[1] and len(set(revisions)) == 4


def test_train_and_eval_score_again_after_an_edit_and_a_complete_run_only_warns(job, tmp_path, caplog):
    file, run = tmp_path / "s.py", RunFolder(tmp_path / "run")
    train = partial(job, f"{file}:f", max_new_tokens=1)

    def edit(value, stops_at_step=None):
        answers = str(run.path / f"eval_steps/eval_{stops_at_step}.json")
        stop = f"if os.path.exists({answers!r}): raise KeyboardInterrupt"
        file.write_text(f"import os\ndef f(p, r):\n {stop}\n return {value}")

    edit({"final": 0.9}, stops_at_step=4)
    with pytest.raises(KeyboardInterrupt):
        train()
    edit({"final": 0.1})
    assert (train()["best_step"], finals(run)) == (4, {0: 0.1, 2: 0.1, 4: 0.1})
    assert "The scorer has changed" in (run.logs / "train.log").read_text()

    edit({"final": 0.2})
    assert train()["metrics"][4] == {"final": 0.1} and "changed since this run finished" in caplog.text
    run.save(run.evaluation(4).model_copy(update={"status": "answered", "metrics": {}}))
    assert cli.run(["eval", str(run.path)]) == 0
    assert finals(run) == {0: 0.2, 4: 0.2} and (run.best / "config.json").exists()


def test_score_gives_the_judge_each_sets_own_rubric(tmp_path):
    run = RunFolder(tmp_path / "run")
    with judging() as judge:
        sets = {"a": {"path": "a.csv", "rubric": "Be brief."}, "b": {"path": "b.csv", "rubric": "Be kind."}}
        flags = {"score": "judge", "judge_url": judge.url, "judge_model": "j", "eval_dataset": sets}
        run.update(settings={"model": "tiny", "dataset": "rows.csv", **flags})
        run.save(runs.evaluation_of_sets(0, a=60, b=60))
        judged = ["--score", "judge", "--judge_url", judge.url, "--judge_model", "j"]
        assert cli.run(["score", str(run.path / "eval_steps/eval_0.json"), *judged]) == 0
    assert all(block["rubric"] in str(judge.requests) for block in sets.values())
