import pytest

from sft import cli
from sft.export.hub.card import model_card
from sft.run.evaluation import StepScore
from sft.run.folder import RunFolder
from sft.run.selection import BestCheckpointPolicy
from sft.run.summary import RunSummary
from tests.support.runs import evaluation_of_sets as evaluation

POLICY = BestCheckpointPolicy()


def guarded(*steps, **options):
    """From each step's (task, guard) counts."""
    return [evaluation(step, ["old"], task=task, old=old, **options) for step, (task, old) in enumerate(steps)]


def summary_of(path, evaluations):
    run = RunFolder(path)
    run.update(settings={"model": "tiny", "dataset": "rows.jsonl"})
    for one in evaluations:
        run.save(one)
    return RunSummary(run, POLICY)


def test_a_guard_has_its_own_score_and_no_part_in_final():
    metrics = evaluation(0, ["old"], task=30, other=0, old=60).metrics
    assert metrics == {"final": 0.25, "task_final": 0.5, "other_final": 0, "old_final": 1}


@pytest.mark.parametrize(
    ("steps", "best"),
    [
        ([(0, 50), (30, 49), (60, 20)], 1),
        ([(0, 50), (30, 50), (60, 47)], 2),
        ([(0, 50), (30, 20), (60, 10)], 2),
        ([(0, 50), (60, 20), (30, 60)], 2),
    ],
)
def test_a_step_that_is_worse_on_a_guard_is_chosen_only_if_all_are(steps, best):
    assert POLICY.best_step(guarded(*steps)) == POLICY.best_step(map(StepScore.of, guarded(*steps))) == best


def test_a_guard_may_point_the_other_way():
    assert POLICY.best_step(guarded((0, 30), (30, 0), (60, 60), lower=["old"])) == 1


def test_a_gain_at_the_guards_cost_does_not_renew_the_patience():
    assert BestCheckpointPolicy(patience=2).out_of_patience(guarded((0, 50), (20, 50), (40, 20), (60, 20)))


def test_no_checkpoint_is_deleted_until_the_guard_can_be_tested():
    baseline, *later = guarded((0, 50), (20, 50), (40, 20), (30, 20))
    unscored = baseline.model_copy(update={"status": "answered"})
    assert POLICY.prunable([1, 2, 3], [unscored, *later], keep=1) == []
    assert POLICY.prunable([1, 2, 3], [baseline, *later], keep=1) == [2]


def test_each_set_gets_a_verdict_and_one_that_got_worse_has_the_last_word(tmp_path):
    summary = summary_of(tmp_path, [evaluation(0, a=0, b=40, c=30), evaluation(1, a=60, b=20, c=31)])
    assert summary.verdicts == {"a": "better", "b": "worse", "c": "too close to call"}
    assert "The set b got WORSE, by more than noise. b_final is 0.3333 against 0.6667" in summary.summary()
    assert (
        summary.summary().splitlines()[-2].startswith("Warning: best/ is WORSE than the model you started with on b.")
    )
    card = model_card("ada/model", RunFolder(tmp_path).read_record(), summary)
    assert "**On an evaluation set it is worse" in card
    assert "The set b got WORSE" in card


def test_a_verdict_allows_for_the_number_of_sets(tmp_path):
    def verdict(**others):
        steps = [evaluation(0, b=40, **others), evaluation(1, b=33, **others)]
        return summary_of(tmp_path / str(len(others)), steps)

    assert verdict(a=0).verdicts["b"] == "worse"
    many = verdict(a=0, c=0, d=0, e=0)
    assert many.verdicts["b"] == "too close to call"
    assert "One of 5 sets can move by that much through luck." in many.summary()


def test_the_summary_says_which_steps_a_guard_ruled_out(tmp_path):
    text = summary_of(tmp_path, guarded((0, 50), (30, 49), (60, 20))).summary()
    assert "Passed over for being worse than step 0 on the guard old: step 2." in text
    assert text.splitlines()[3].endswith("worse on old")
    assert "final is 0.5000 against 0.0000: +0.5000" in text
    assert "Of 120 rows" not in text


def test_sets_that_a_release_saved_get_verdicts_too(tmp_path):
    steps = [evaluation(0, a=0, b=40), evaluation(1, a=60, b=20)]
    summary = summary_of(tmp_path, [one.model_copy(update={"by_set": {}}) for one in steps])
    assert summary.verdicts == {"a": "better", "b": "worse"}


def test_a_verdict_says_when_lower_is_better(tmp_path):
    text = summary_of(tmp_path, guarded((0, 30), (30, 0), lower=["old"])).summary()
    assert [line.split(",")[0] for line in text.splitlines() if "Lower is better." in line] == [
        "The guard old got better"
    ]


def test_the_summary_does_not_deny_a_gain_that_a_guard_ruled_out(tmp_path):
    text = summary_of(tmp_path, guarded((10, 50), (5, 50), (60, 20))).summary()
    assert "No step that passed the guards beat step 0" in text


def test_the_table_says_so_if_even_the_best_step_is_worse_on_a_guard(tmp_path):
    assert summary_of(tmp_path, guarded((0, 50), (60, 20))).summary().splitlines()[2].endswith("best; worse on old")


def test_a_ranking_of_runs_ends_with_the_sets_that_got_worse(tmp_path, capsys):
    summary_of(tmp_path / "forgot", guarded((0, 50), (60, 20)))
    summary_of(tmp_path / "kept", guarded((0, 50), (40, 50)))
    assert cli.run(["report", f"{tmp_path}/forgot", f"{tmp_path}/kept", "--output", f"{tmp_path}/page.html"]) == 0
    *_, before, last = capsys.readouterr().err.splitlines()
    assert last.startswith("Warning: forgot: The guard old got WORSE")
    assert not before.startswith("Warning")
