"""Where a run keeps its record, evaluations and checkpoints."""

import json
import re
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from importlib import metadata
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout
from pydantic import ValidationError

from sft import files
from sft.errors import InputError
from sft.run.checkpoints import is_whole_model
from sft.run.evaluation import Evaluation, StepScore
from sft.run.record import FORMAT, Revisions, RunRecord, RunStatus
from sft.run.selection import BestCheckpointPolicy

FileVersion = tuple[int, int, int]
"""A file's inode, modification time and size. It changes whenever the file is written."""

SWEEP_RECORD = "sweep.json"

_PACKAGES = ["sft", "torch", "transformers", "trl", "peft", "datasets", "bitsandbytes", "vllm"]

# The trainer's thread and the checkpoint writer's both use a run folder. The locks are not attributes, because one
# folder may have several RunFolder objects.
_RECORD_LOCK = threading.Lock()
_SCORES_LOCK = threading.Lock()


class _Unchanged(Enum):
    """The default of an argument for which None is a value."""

    UNCHANGED = auto()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.best = self.path / "best"
        self.base = self.path / "base"
        """What the adapter is trained on, in a run whose `--model` is changed on loading or may not last."""
        self.logs = self.path / "logs"
        self.training_log = self.logs / "training.jsonl"
        self.shared_dir = self.path / ".exchange"
        """The trainer shares this folder with the engine while the engine runs."""
        self.row_hashes = self.path / ".rows.json"
        self._record = self.path / "run.json"
        self._evaluations = self.path / "eval_steps"
        self._test = self.path / "test.json"
        self._lock = self.path / ".lock"
        self._scores: dict[int, tuple[FileVersion, StepScore]] = {}

    def has_files(self) -> bool:
        # The root of a freshly made volume holds lost+found.
        return self.path.is_dir() and any(path.name != "lost+found" for path in self.path.glob("[!.]*"))

    def check_usable(self) -> None:
        if self.path.is_file() or (self.has_files() and not self.read_record()):
            raise InputError(f"{self.path} is not empty and is not a run of sft. Choose another --output_dir.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Become the only writer and clear a killed run's leftovers. The kernel frees the lock if the process dies."""
        lock = FileLock(self._lock)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Wait, or change --output_dir.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Change --output_dir.") from None
        try:
            for folder in [self.path, self._evaluations, self.logs, *map(self.checkpoint, self.checkpoints())]:
                files.remove_partial(folder)
            shutil.rmtree(self.shared_dir, ignore_errors=True)
            yield
        finally:
            with suppress(OSError):
                self.shared_dir.rmdir()
            lock.release()

    def read_record(self) -> RunRecord | None:
        """None if there is no `run.json`, or if another tool wrote it."""
        try:
            content = json.loads(self._record.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise InputError(f"Cannot read {self._record}: {error.strerror}. Check the path and who owns it.") from None
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            return None
        if content["format"] > FORMAT:
            raise InputError(f"{self.path} was written by a newer sft (format {content['format']}). Upgrade.")
        try:
            return RunRecord.model_validate(content)
        except ValidationError:
            return None

    def revisions(self) -> Revisions:
        """The recorded revisions, which are all unset if there is no record."""
        record = self.read_record()
        return record.revisions if record else Revisions()

    def update(
        self,
        *,
        status: RunStatus | None = None,
        best_step: int | _Unchanged | None = _Unchanged.UNCHANGED,
        settings: dict[str, Any] | None = None,
        revisions: Revisions | None = None,
        versions: dict[str, str] | None = None,
        scorer_revision: str | None = None,
        default_adapter_learning_rate: float | None = None,
    ) -> None:
        """Change the given fields of `run.json`, which is created if it is missing."""
        given = {"status": status, "settings": settings, "revisions": revisions, "versions": versions}
        changes: dict[str, object] = {name: value for name, value in given.items() if value is not None}
        if scorer_revision is not None:
            changes["scorer_revision"] = scorer_revision
        if default_adapter_learning_rate is not None:
            changes["default_adapter_learning_rate"] = default_adapter_learning_rate
        if best_step is not _Unchanged.UNCHANGED:
            changes["best_step"] = best_step
        with _RECORD_LOCK:
            record = self.read_record() or RunRecord(format=FORMAT, status="running", best_step=None)
            files.write_json(self._record, RunRecord.model_validate(record.to_dict() | changes).to_dict())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the status in `run.json` to `running`, and afterwards to how the block ended."""
        self.update(status="running", versions=_package_versions())
        try:
            yield
        except BaseException as error:
            with suppress(OSError):  # A full disk must not hide why the run ended.
                self.update(status="failed" if isinstance(error, Exception) else "interrupted")
            raise
        self.update(status="finished")

    def scores(self) -> list[StepScore]:
        """Every evaluation without its rows, by rising step. Only a file that is new or has changed is parsed."""
        with _SCORES_LOCK:
            current = {}
            for step, version in self.evaluation_versions().items():
                if step in self._scores and self._scores[step][0] == version:
                    current[step] = self._scores[step]
                else:
                    current[step] = (version, StepScore.of(_read(self._evaluation(step))))
            self._scores = current
            return [score for _, score in current.values()]

    def evaluation_versions(self) -> dict[int, FileVersion]:
        """The version of each evaluation's file, by rising step. No file is opened."""
        versions = {}
        for step in _steps(self._evaluations, r"eval_(\d+)\.json"):
            with suppress(FileNotFoundError):
                versions[step] = _file_version(self._evaluation(step))
        return versions

    def evaluations(self) -> list[Evaluation]:
        """This parses every row of every evaluation. During training, use `scores`."""
        return [_read(self._evaluation(step)) for step in self.evaluation_versions()]

    def evaluation(self, step: int) -> Evaluation | None:
        return _read(self._evaluation(step)) if self._evaluation(step).exists() else None

    def save(self, evaluation: Evaluation) -> None:
        path = self._evaluation(evaluation.step)
        with _SCORES_LOCK:
            files.write_json(path, evaluation.model_dump())
            self._scores[evaluation.step] = (_file_version(path), StepScore.of(evaluation))

    def test(self) -> Evaluation | None:
        """The test set's evaluation. A late score may since have made another step the best."""
        return _read(self._test) if self._test.exists() else None

    def save_test(self, evaluation: Evaluation) -> None:
        files.write_json(self._test, evaluation.model_dump())

    def why_untested(self) -> str | None:
        """Why the best step has no test score. None if it has one, or if the run has no test set."""
        record = self.read_record()
        test = self.test()
        if record is None or not record.settings.get("test_dataset") or record.best_step is None:
            return None
        if test is None or test.step != record.best_step:
            return "the best step has not answered it"
        return None if test.status == "scored" else test.error or "its answers were not scored"

    def is_untested_trial(self) -> bool:
        """Whether it is a trial of a sweep that has never given it the test set, which is the winner's."""
        return (self.path.parent / SWEEP_RECORD).exists() and not self._test.exists()

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    @property
    def starting_adapter(self) -> Path:
        """A copy of `--adapter`."""
        return self.path / "starting-adapter"

    def has_begun(self) -> bool:
        """Whether it holds weights. One that does not starts again, with any flags."""
        return bool(self.checkpoints()) or self.best.exists()

    def checkpoints(self) -> list[int]:
        return _steps(self.path, r"checkpoint-(\d+)")

    def has_best(self) -> bool:
        """Whether `best/` is there with none of its files missing or cut short."""
        record = self.read_record()
        step = record.best_step if record else None
        return is_whole_model(self.best, self.checkpoint(step) if step else None)

    def prune_checkpoints(self, policy: BestCheckpointPolicy, keep: int | None) -> None:
        """Record the best step, and delete the checkpoints that are no longer needed. `keep=None` deletes none."""
        scores = self.scores()
        best = policy.best_step(scores)
        record = self.read_record()
        if self.best.exists() and best is not None and (record is None or best != record.best_step):
            # A late score has changed the best step. best/ goes first, so that run.json never misdescribes it.
            files.remove_folder(self.best)
        self.update(best_step=best)
        if keep:
            for step in policy.prunable(self.checkpoints(), scores, keep):
                files.remove_folder(self.checkpoint(step))

    def quarantine(self, first_step: int, also: Collection[int] = ()) -> None:
        """Move the results of `first_step` and later to `set-aside-*/`, because those steps are trained again."""
        stale = []
        for score in self.scores():
            if score.step >= first_step and score.status == "pending":
                self._evaluation(score.step).unlink()
            elif score.step >= first_step or score.step in also:
                stale.append(self._evaluation(score.step))
        stale += [self.checkpoint(step) for step in self.checkpoints() if step >= first_step or step in also]
        if stale:
            destination = self.path / f"set-aside-{uuid4().hex[:8]}"
            destination.mkdir()
            # best/ is moved first. After a crash part-way, nothing else would show that it is stale.
            for path in [*filter(Path.exists, [self.best, self._test]), *stale]:
                path.rename(destination / path.name)

    def _evaluation(self, step: int) -> Path:
        return self._evaluations / f"eval_{step}.json"


def trial_runs(sweep: Path) -> list[RunFolder]:
    """Those of every grid that has run in a sweep's folder."""
    return [RunFolder(record.parent) for record in sorted(sweep.glob("*=*/run.json"))]


def _read(path: Path) -> Evaluation:
    try:
        return Evaluation.model_validate_json(path.read_bytes())
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it, or delete it and its score.") from None


def _steps(folder: Path, pattern: str) -> list[int]:
    return sorted(int(match[1]) for path in folder.glob("*") if (match := re.fullmatch(pattern, path.name)))


def _file_version(path: Path) -> FileVersion:
    stat = path.stat()
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _package_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
