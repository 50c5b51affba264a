"""Given a path, which model and flags? A run's recorded flags are the defaults of later commands."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sft.data.splits import Splits
from sft.errors import InputError
from sft.run.folder import SWEEP_RECORD, RunFolder, trial_runs
from sft.run.record import RunRecord
from sft.run.rows import load_pinned_rows, recorded_revisions
from sft.run.selection import BestCheckpointPolicy
from sft.scoring.builtin import BUILT_IN
from sft.settings import DataSettings, EngineSettings, Settings
from sft.settings.base import flags_where
from sft.settings.blocks import CONSTRAINT_KEYS, all_blocks, without_keys
from sft.settings.evaluation import JUDGE_FLAGS, ScoringSettings
from sft.settings.inference import HostingSettings
from sft.settings.objective import ObjectiveSettings

logger = logging.getLogger(__name__)

H = TypeVar("H", bound=HostingSettings)
S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class ModelRef:
    """Where a model is, and the run that it belongs to."""

    name: str
    """A Hub id as it was given, or the resolved path of `folder`."""

    folder: Path | None = None
    """None for a Hub id. For a run it is `best/`, which may not exist yet."""

    run: RunFolder | None = None
    """The run that was named, or that directly holds `folder`."""

    record: RunRecord | None = None
    """That run's record. It is None exactly when `run` is."""

    step: int | None = None
    """A checkpoint's step, or the run's best step for `best/`. None for any other folder."""

    names_run: bool = False
    """Whether the path was the run folder itself."""

    @property
    def flags(self) -> dict[str, Any]:
        """The run's recorded flags, or none for a model outside a run."""
        return self.record.settings if self.record else {}

    @property
    def is_best(self) -> bool:
        return self.run is not None and self.folder == self.run.best

    @property
    def is_checkpoint(self) -> bool:
        return self.step is not None and not self.is_best

    @property
    def is_adapter(self) -> bool:
        """The Hub is not asked, so this is False for a Hub id."""
        return self.folder is not None and (self.folder / "adapter_config.json").exists()


def locate_model(path: str | Path, *, local_only: bool = False) -> ModelRef:
    """A run stands for its `best/`. What is not a folder is taken for a Hub id, unless `local_only`.

    A missing or damaged model is not an error here, because each command has its own message for that.
    """
    if not local_only and not Path(path).is_dir():
        return ModelRef(str(path))
    folder = Path(path).resolve()
    run = RunFolder(folder)
    if record := run.read_record():
        return ModelRef(str(run.best), run.best, run, record, record.best_step, names_run=True)
    _refuse_sweep(Path(path))
    run = RunFolder(folder.parent)
    if record := run.read_record():
        steps = {run.best: record.best_step} | {run.checkpoint(step): step for step in run.checkpoints()}
        return ModelRef(str(folder), folder, run, record, steps.get(folder))
    return ModelRef(str(folder), folder)


def _refuse_sweep(folder: Path) -> None:
    if (folder / SWEEP_RECORD).exists() and trial_runs(folder):
        raise InputError(
            f"{folder} is a sweep, which comparison.html in it ranks. Name one trial's folder, or {folder / 'best'} "
            "for the winner's model."
        )


def best_if_run(name: str) -> str:
    """A run stands for its `best/`, unless a script has saved a model in the run folder itself."""
    model = locate_model(name)
    if not model.names_run or any(Path(name, file).exists() for file in ("config.json", "adapter_config.json")):
        return name
    _check_has_best(model, name)
    return model.name


def _check_has_best(model: ModelRef, name: str) -> None:
    if model.names_run and not Path(model.name).is_dir():
        raise InputError(f"{Path(name)} has no best/ yet. Finish the run, or name one of its checkpoints.")


def resolve_model(settings: H) -> H:
    """`settings` with `--model` located. A model inside a run is prompted as that run prompted it."""
    model = locate_model(settings.model)
    if model.folder is None:
        return settings
    _check_has_best(model, settings.model)
    names = ["system"]
    if model.is_adapter:
        names += sorted(flags_where(type(settings), patches_base_model=True))
    inherited = {
        name: model.flags[name] for name in names if model.flags.get(name) and name not in settings.model_fields_set
    }
    if model.run and inherited:
        logger.info("Using the %s of the run in %s.", ", ".join(f"--{name}" for name in inherited), model.run.path)
    return settings.model_copy(update=inherited | {"model": str(model.folder.resolve())})


def inherit_system_prompt(settings: S) -> S:
    """Training goes on from a model in a run with that run's `--system`, unless it is given another."""
    model, run = locate_model(settings.model), RunFolder(settings.run_path)
    if settings.system is not None or not model.run or model.flags.get("system") is None:
        return settings
    record = run.read_record()
    if record and record.settings.get("system") is None and run.has_begun():
        return settings  # The first release began this run without it.
    logger.info("Using the --system of the run in %s.", model.run.path)
    return settings.model_copy(update={"system": model.flags["system"]})


def open_run(path: str) -> RunFolder:
    run = RunFolder(Path(path))
    if not run.read_record():
        _refuse_sweep(Path(path))
        raise InputError(f"{path} is not a run of sft: it has no run.json of ours. Name a run's folder.")
    return run


def policy_of(run: RunFolder) -> BestCheckpointPolicy:
    record = run.read_record()
    return record.policy if record else BestCheckpointPolicy()


def settings_from_run(run: RunFolder, explicit_flags: Mapping[str, Any], named: bool) -> dict[str, Any]:
    """The run's flags, overridden by `explicit_flags`.

    A run that the user has not `named` was only found next to a model or a file. It is not trusted to run code or
    to choose the server that receives an API key.
    """
    record = run.read_record()
    # A flag that is given now also takes the place of the recorded blocks' keys.
    recorded = without_keys(record.settings if record else {}, explicit_flags)
    if explicit_flags.keys() & CONSTRAINT_KEYS:  # A block's constraint of another kind would cancel it.
        recorded = without_keys(recorded, CONSTRAINT_KEYS)
    ignored = set(ObjectiveSettings.model_fields)  # No command that inherits flags trains.
    scores = [block.get("score", "exact") for _, block in [("", recorded), *all_blocks(recorded)]]
    if "judge" not in map(str.strip, ",".join([*scores, explicit_flags.get("score", "")]).split(",")):
        ignored |= set(JUDGE_FLAGS)  # They may have been given for the reward.
    if "text_key" in explicit_flags:
        ignored |= {"prompt_key", "res_key"}
    elif explicit_flags.keys() & {"prompt_key", "res_key"}:
        ignored.add("text_key")
    if not named:
        ignored |= {"trust_remote_code", *EngineSettings.model_fields}
    if "score" in explicit_flags:
        if "judge" not in map(str.strip, explicit_flags["score"].split(",")):
            ignored |= set(ScoringSettings.model_fields)
            recorded = without_keys(recorded, ScoringSettings.model_fields)
    elif not named:
        for score in scores:
            if any(spec.strip() not in BUILT_IN for spec in score.split(",")):
                remedy = "Give that as --score, or another scorer."
                if score != recorded.get("score"):
                    remedy = f"To trust it, use `sft eval {run.path} --model ...`. Else give every set one --score."
                raise InputError(f"{run.path} was scored by {score}. {remedy}")
    return {name: value for name, value in recorded.items() if name not in ignored} | dict(explicit_flags)


def load_unchanged_rows(run: RunFolder, settings: DataSettings) -> Splits:
    splits, _ = load_pinned_rows(settings, recorded_revisions(run))
    if splits.fingerprint != run.revisions().data:
        raise InputError(f"The rows have changed since {run.path} was trained. Name the same ones with --dataset.")
    return splits
