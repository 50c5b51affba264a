"""A run's recorded flags, as the defaults of a later command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sft.data.hub_commits import pinned
from sft.data.splits import Splits, load_rows
from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.run.selection import Selection
from sft.scoring.builtin import BUILT_IN
from sft.settings import DataSettings, EngineSettings
from sft.settings.scoring import ScoringSettings


def run_at(path: str) -> RunFolder:
    run = RunFolder(Path(path))
    if not run.record():
        raise InputError(f"{path} is not a run of sft: it has no run.json of ours. Name a run's folder.")
    return run


def selection_of(run: RunFolder) -> Selection:
    recorded = run.record().get("settings", {})
    return Selection(recorded.get("metric", "final"), recorded.get("lower_is_better", False))


def rows_of(run: RunFolder, settings: DataSettings, settle: bool = True) -> Splits:
    """A Hub dataset is read at the commit that the run read."""
    with pinned(run.record().get("revisions", {}).get("datasets", {})):
        return load_rows(settings, settle)


def same_rows_of(run: RunFolder, settings: DataSettings) -> Splits:
    splits = rows_of(run, settings)
    if splits.fingerprint != run.record()["revisions"]["data"]:
        raise InputError(f"The rows have changed since {run.path} was trained. Name the same ones with --dataset.")
    return splits


def inherited(run: RunFolder, typed: Mapping[str, Any], named: bool) -> dict[str, Any]:
    """`typed` over the run's flags. A run that the user has not `named` is not trusted to run code or get a key."""
    recorded = dict(run.record().get("settings", {}))
    unwanted = set() if named else {"trust_remote_code", *EngineSettings.model_fields}
    if "score" in typed:
        unwanted |= set(ScoringSettings.model_fields) if "judge" not in typed["score"] else set()
    elif not named and any(spec.strip() not in BUILT_IN for spec in recorded.get("score", "exact").split(",")):
        raise InputError(f"{run.path} was scored by {recorded['score']}. Give that as --score, or another scorer.")
    return {name: value for name, value in recorded.items() if name not in unwanted} | dict(typed)
