"""Which of a run's weights are exported, and the flags and rows that go with them."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sft.data.splits import Splits
from sft.errors import InputError
from sft.run.checkpoints import has_weights
from sft.run.evaluation import Evaluation
from sft.run.folder import RunFolder
from sft.run.inherit import load_unchanged_rows, locate_model, settings_from_run
from sft.run.record import RunRecord
from sft.settings import DataSettings, ModelSettings, Settings, resolve
from sft.settings.base import Group
from sft.settings.blocks import without_keys
from sft.settings.evaluation import ScoringSettings
from sft.settings.export import ExportSettings
from sft.settings.paths import changed_blocks

_TRAINER_FILES = ("optimizer*", "scheduler.pt", "scaler.pt", "rng_state*", "trainer_state.json", "training_args.bin")
_OVERRIDES = {"dataset", "eval_dataset", "test_dataset", "score"}


@dataclass(frozen=True)
class Source:
    run: RunFolder
    record: RunRecord
    step: int
    folder: Path
    """best/ or a checkpoint."""
    evaluation: Evaluation | None
    explicit_flags: dict[str, Any]
    """Those of `export` that override the run's."""

    @classmethod
    def of(cls, settings: ExportSettings) -> "Source":
        """A run stands for its best step."""
        model = locate_model(settings.run, local_only=True)
        run, record, step = model.run, model.record, model.step
        names = [run.checkpoint(number).name for number in run.checkpoints()] if run else []
        there = f"Its checkpoints are: {', '.join(names) or 'none'}."
        if not (run and record and (model.is_best or model.is_checkpoint)):
            raise InputError(f"{settings.run} is neither a run of sft nor a checkpoint in one. {there if run else ''}")
        if step is None:
            raise InputError(f"{run.path} has no best step yet. Train on, or name a checkpoint. {there}")
        folder = run.best if step == record.best_step and run.best.is_dir() else run.checkpoint(step)
        if folder == run.best and not run.has_best():
            raise InputError(f"{folder} is missing or damaged. `sft eval {run.path}` writes it again.")
        if not has_weights(folder):
            raise InputError(f"{folder} is missing or damaged. Restore it, or name another checkpoint. {there}")
        if settings.format == "adapter":
            _check_has_adapter(run.checkpoint(step))
        explicit_flags = settings.model_dump(include=_OVERRIDES, exclude_none=True)
        return cls(run, record, step, folder, run.evaluation(step), explicit_flags)

    @property
    def trust_remote_code(self) -> bool:
        return bool(self.record.settings.get("trust_remote_code"))

    @cached_property
    def splits(self) -> Splits:
        return load_unchanged_rows(self.run, self.run_settings())

    def run_settings(self, *groups: type[Group], **changes: Any) -> Settings:
        """The run's flags for its model, its rows and these `groups`. How it was executed no longer matters."""
        if not self.record.has_flags:
            raise InputError(
                f"{self.run.path} was trained by a script of your own, so its rows and base model are unknown. "
                "Export its best/ as merged or gguf, without --evaluate."
            )
        groups = (ModelSettings, DataSettings, *groups)
        names = {name for group in groups for name in group.model_fields}
        unused = {*changes, *(Settings.model_fields.keys() - names)}
        flags = without_keys(settings_from_run(self.run, self.explicit_flags, named=True), unused)
        settings = resolve(Settings, {name: value for name, value in flags.items() if name in names} | changes)
        unused |= set(ScoringSettings.model_fields) if "score" in self.explicit_flags else set()
        was, now = (without_keys(one, unused) for one in (self.record.settings, settings.model_dump(mode="json")))
        for what, (recorded, _) in changed_blocks(was, now).items():
            raise InputError(f"The run has {what} {recorded!r}. Give its blocks whole, with only the paths changed.")
        return settings

    def copy_to(self, folder: Path, *left_out: str) -> None:
        """It never links, because an edit of the export must not reach the run."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns(".*", *_TRAINER_FILES, *left_out))

    def differs_from(self, checksum: str) -> bool:
        """Whether other weights answered at this step. False for a step that has no answers."""
        return bool(self.evaluation and self.evaluation.checksum not in (None, checksum))


def _check_has_adapter(checkpoint: Path) -> None:
    if not has_weights(checkpoint):
        raise InputError(f"{checkpoint} is missing or damaged, and best/ holds no adapter. Use --format merged.")
    if not locate_model(checkpoint).is_adapter:
        raise InputError(f"{checkpoint.parent} trained all weights, so it has no adapter. Use --format merged.")
