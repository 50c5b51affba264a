"""The sweep's folder: where each trial is, how far it has come, and `sweep.json`. Imports no torch."""

import json
import logging
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sft import files
from sft.errors import Diverged, InputError, NoSignal, OutOfMemory
from sft.run.adapter import resolve_adapter
from sft.run.folder import SWEEP_RECORD, RunFolder, trial_runs
from sft.run.inherit import inherit_system_prompt, policy_of
from sft.run.output import check_outside_records
from sft.run.resume import can_resume_newest, unscored_steps
from sft.settings import Settings
from sft.settings.base import flags_where
from sft.settings.paths import same_value
from sft.sweep.grid import Trial
from sft.training.inputs import policy_for

logger = logging.getLogger(__name__)

FAILURES: dict[type[Exception], str] = {Diverged: "diverged", NoSignal: "no signal", OutOfMemory: "out of memory"}
"""The errors that end only a trial, with the status that each gives it."""

_FORMAT = 1
_FAILURE_FILE = "failure.json"


@dataclass(frozen=True)
class TrialResult:
    """An entry of `sweep.json`."""

    folder: str
    """The name of the run folder, which lies in the sweep's."""
    settings: dict[str, Any]
    status: str
    """A run's status, `waiting`, or one of `FAILURES`."""
    score: float | None = None
    """The metric at the best step. Only a finished trial has one."""
    best_step: int | None = None
    failed_guards: Sequence[str] = ()
    """The guard sets on which even the best step is worse than step 0."""
    error: str | None = None


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.best = self.path / "best"
        self.comparison = self.path / "comparison.html"
        self.workspace = RunFolder(self.path)
        """The lock, the logs and the engine's shared folder are where a run has them."""
        self._record = self.path / SWEEP_RECORD

    def check_usable(self) -> None:
        check_outside_records(self.path, "--output_dir")
        if self.path.is_file() or (self.workspace.has_files() and not self._is_ours()):
            raise InputError(f"{self.path} is not empty and is not a sweep of sft. Choose another --output_dir.")

    def place(self, trials: Sequence[Trial]) -> list[Trial]:
        """A grid that has gained a key has new names, so a trial is found again by the flags that its run recorded."""
        names = {trial.name for trial in trials}
        others = {run.path.name: run.read_record() for run in trial_runs(self.path) if run.path.name not in names}
        ignored = flags_where(Settings, affects_result=False) - {"dataset"}
        placed = []
        for trial in trials:
            for name, record in others.items():
                if record and not trial.run.read_record() and _has_flags(record.settings, trial, ignored):
                    trial = trial.in_folder(name)
                    del others[name]
                    break
            placed.append(trial)
        if others:
            logger.info("These are not on this grid, so they stay unranked: %s.", "; ".join(others))
        return placed

    def write_record(self, results: Sequence[TrialResult]) -> None:
        files.write_json(self._record, {"format": _FORMAT, "trials": [asdict(result) for result in results]})

    def link_best(self, winner: Trial | None) -> None:
        """A link leads other commands to the winner's run, whose flags, such as --system, they take."""
        if self.best.is_symlink() or not self.best.is_dir():
            self.best.unlink(missing_ok=True)
        else:  # The sweep was copied by a tool that follows links.
            files.remove_folder(self.best)
        if winner:
            self.best.symlink_to(winner.run.best.relative_to(self.path), target_is_directory=True)

    def _is_ours(self) -> bool:
        try:
            content = json.loads(self._record.read_bytes())
        except (FileNotFoundError, ValueError):
            return False
        return isinstance(content, dict) and content.get("format") == _FORMAT


def read_results(trials: Sequence[Trial]) -> list[TrialResult]:
    """Best first. As among steps, a trial that passes the guards is above any that does not. A tie goes by name."""
    sign = 1 if policy_for(trials[0].settings).lower_is_better else -1

    def order(result: TrialResult) -> tuple[bool, bool, float, str]:
        return result.score is None, bool(result.failed_guards), sign * (result.score or 0), result.folder

    return sorted(map(_read_result, trials), key=order)


def is_trained(run: RunFolder) -> bool:
    """Whether it has finished, and has no missing score that resuming it would fill in."""
    record = run.read_record()
    if record is None or record.status != "finished":
        return False
    return not (unscored_steps(run) and can_resume_newest(run))


def needs_training(trial: Trial) -> bool:
    """A trial that ended with one of `FAILURES` is tried again only with other flags."""
    record = trial.run.read_record()
    if record and _read_failure(trial.run):
        return not _has_flags(record.settings, trial, ignored={"output_dir", "push_to_hub", "push_checkpoints"})
    return not is_trained(trial.run)


def record_failure(run: RunFolder, error: Exception) -> None:
    files.write_json(run.logs / _FAILURE_FILE, {"status": FAILURES[type(error)], "error": str(error)})


def clear_failure(run: RunFolder) -> None:
    (run.logs / _FAILURE_FILE).unlink(missing_ok=True)


def _read_failure(run: RunFolder) -> dict[str, Any] | None:
    record, path = run.read_record(), run.logs / _FAILURE_FILE
    return json.loads(path.read_bytes()) if record and record.status == "failed" and path.exists() else None


def _read_result(trial: Trial) -> TrialResult:
    run, record = trial.run, trial.run.read_record()
    if failure := _read_failure(run):
        return TrialResult(trial.name, trial.values, **failure)
    policy, scores = policy_of(run), run.scores()
    if record and record.status == "finished" and (best := policy.best_score(scores)):
        guards = policy.failed_guards(scores).get(best.step, [])
        return TrialResult(trial.name, trial.values, record.status, best.metrics[policy.metric], best.step, guards)
    return TrialResult(trial.name, trial.values, record.status if record else "waiting")


def _has_flags(recorded: dict[str, Any], trial: Trial, ignored: Container[str]) -> bool:
    """A flag that the record lacks was added to sft after the run began."""
    flags = resolve_adapter(inherit_system_prompt(trial.settings)).model_dump(mode="json")
    return all(same_value(name, recorded.get(name, flags[name]), flags[name]) for name in flags if name not in ignored)
