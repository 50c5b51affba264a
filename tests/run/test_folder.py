import pytest

from sft.errors import InputError
from sft.run import atomic
from sft.run.evaluation import Evaluation
from sft.run.folder import RunFolder
from sft.run.outcome import Outcome
from sft.run.selection import Selection


def history(*scores):
    return [
        Evaluation(step=step, status="failed")
        if s is None
        else Evaluation(step=step, status="scored", metrics={"final": s})
        for step, s in enumerate(scores)
    ]


@pytest.mark.parametrize(
    ("scores", "best", "lowest"),
    [([0.9, 0.2, 0.5], 2, 1), ([0, 0.5, 0.5, 0.1], 2, 3), ([0.5, None], None, None), ([0, -1, None], 1, 1)],
)
def test_step_0_is_never_the_best_and_ties_go_to_the_later_step(scores, best, lowest):
    assert Selection().best_step(history(*scores)) == best
    assert Selection(lower_is_better=True).best_step(history(*scores)) == lowest


def test_the_best_the_newest_and_the_unscored_checkpoints_stay():
    assert Selection().expendable([1, 2, 3, 4, 5], history(0, 0.2, 0.9, None, 0.4, 0.3), keep=1) == [1, 4]


@pytest.mark.parametrize(
    ("scores", "warnings"), [([0.1, 0.1], ["never moved"]), ([0.5, 0.1, 0.5], ["No step beat step 0"]), ([0, 1], [])]
)
def test_a_run_that_gained_nothing_says_so(tmp_path, scores, warnings):
    run = RunFolder(tmp_path)
    for evaluation in history(*scores):
        run.save(evaluation)
    found = Outcome(run, Selection()).warnings()
    assert all(wanted in warning for wanted, warning in zip(warnings, found, strict=True))


def test_a_failed_write_leaves_the_old_content(tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/old").touch()
    with pytest.raises(OSError, match="full"), atomic.staged(tmp_path / "best") as partial:
        partial.mkdir()
        raise OSError("full")
    assert [path.name for path in tmp_path.rglob("*")] == ["best", "old"]


def test_a_folder_has_one_writer(tmp_path):
    with RunFolder(tmp_path).claimed(), pytest.raises(InputError, match="Another run"), RunFolder(tmp_path).claimed():
        pass
