"""The verdicts of a sweep, from run folders that are made of given answers."""

import pytest

from sft.errors import Diverged
from sft.run.inherit import policy_of
from sft.run.ranking import rank_runs
from sft.run.report.evaluations import RowTable
from sft.run.report.runs import RunView
from sft.run.selection import BestCheckpointPolicy
from sft.settings import resolve
from sft.settings.sweep import SweepSettings
from sft.sweep.folder import SweepFolder, record_failure
from sft.sweep.grid import expand_grid
from sft.sweep.summary import SweepSummary
from tests.support.runs import run_with

ROWS = 60


def right(count):
    return ["a"] * count + ["b"] * (ROWS - count)


@pytest.fixture
def made(tmp_path):
    """`counts` are the rows that each trial has right at its one trained step."""

    def make(vary, counts, **flags):
        given = {"model": "m", "dataset": "d", "output_dir": tmp_path, "vary": vary}
        trials = expand_grid(resolve(SweepSettings, given | flags))
        for trial, count in zip(trials, counts, strict=True):
            run = run_with(trial.run.path, ["a"] * ROWS, {0: right(5), 1: right(count)}, **flags)
            run.update(status="finished", best_step=1)
        return SweepFolder(tmp_path), trials

    return make


def claims(summary):
    return [verdict.claim for verdict in summary.ranking.verdicts]


def test_a_clear_lead_wins(made):
    summary = SweepSummary(*made({"lora": [1, 2, 3]}, [20, 55, 30]))
    assert (summary.ranking.order, summary.winner.name) == (["lora=2", "lora=3", "lora=1"], "lora=2")
    assert claims(summary) == ["lora=2 wins."]


def test_the_lowest_wins_if_lower_is_better(made):
    summary = SweepSummary(*made({"lora": [1, 2, 3]}, [20, 55, 1], lower_is_better=True))
    assert summary.winner.name == summary.ranking.order[0] == "lora=3"


def test_a_lead_that_suffices_between_two_is_too_close_among_many(made):
    folder, trials = made({"lora": list(range(1, 21))}, [38] + [30] * 19)
    assert claims(SweepSummary(folder, trials[:2])) == ["lora=1 wins."]
    assert claims(SweepSummary(folder, trials))[0].endswith(" and 16 others are too close to call.")


def test_the_best_of_many_trials_must_beat_the_untrained_model_by_more(made):
    folder, trials = made({"lora": list(range(1, 21))}, [13] + [5] * 19)
    views = [RunView(trial.run, policy_of(trial.run), RowTable()) for trial in trials]
    for view in views:
        view.update()
    assert "untrained" not in rank_runs([view.result() for view in views]).verdicts[0].claim
    assert claims(SweepSummary(folder, trials))[0] == "No run beats the untrained model by more than noise."


def test_a_trial_that_diverged_cannot_win_by_its_earlier_steps(made):
    folder, trials = made({"lora": [1, 2, 3]}, [55, 30, 10])
    trials[0].run.update(status="failed")
    record_failure(trials[0].run, Diverged("Training diverged."))
    summary = SweepSummary(folder, trials)
    assert (summary.winner.name, summary.exit_status) == ("lora=2", 0)
    assert [summary.ranking.table[-1][column] for column in (0, 1, 2, -1)] == ["-", "lora=1", "-", "diverged"]


@pytest.mark.parametrize(("failing", "order"), [([55], ["lora=2", "lora=1"]), ([55, 30], ["lora=1", "lora=2"])])
def test_a_trial_that_fails_a_guard_wins_only_if_all_do(made, monkeypatch, failing, order):
    def failed_guards(policy, scores):
        return {score.step: ["math"] for score in scores if round(score.metrics["final"] * ROWS) in failing}

    monkeypatch.setattr(BestCheckpointPolicy, "failed_guards", failed_guards)
    summary = SweepSummary(*made({"lora": [1, 2]}, [55, 30]))
    assert (summary.winner.name, summary.ranking.order) == (order[0], order)
    assert ("lora=1 is not ranked." in claims(summary)) == (len(failing) == 1)


def test_seeds_show_their_spread(made):
    text = SweepSummary(*made({"seed": [1, 2, 3]}, [24, 30, 36])).text()
    assert "mean 0.5000, standard deviation 0.1000, 0.4000 to 0.6000 over 3 seeds." in text


@pytest.mark.parametrize(
    ("counts", "claim"),
    [
        ([20, 24, 40, 44], "lora=2 has the best mean."),
        ([10, 42, 40, 44], "lora=2 has the best mean, but seeds matter as much."),
    ],
)
def test_settings_are_compared_over_their_seeds(made, counts, claim):
    assert claim in claims(SweepSummary(*made({"lora": [1, 2], "seed": [1, 2]}, counts)))
