"""Whether a command continues the run that a folder holds."""

from collections.abc import Mapping
from typing import Any

from sft.errors import InputError
from sft.run.folder import RunFolder

# These say where things are and how the work is carried out, not what it computes. `data` stands for the
# dataset's content, so its path is free to change.
_FREE = {
    "output_dir",
    "dataset",
    "eval_dataset",
    "keep_checkpoints",
    "engine",
    "swap",
    "fast_step",
    "vllm",
    "vllm_image",
    "stall_timeout",
}


def refuse_changes(run: RunFolder, settings: Mapping[str, Any], revisions: Mapping[str, Any]) -> None:
    """Refuse to continue a run's checkpoints with other settings, data or model."""
    record = run.record()
    if not run.checkpoints() and not run.best.exists():
        return
    was = record.get("settings", {})
    changes = [
        f"--{name} was {was.get(name)!r} and is now {value!r}"
        for name, value in settings.items()
        if name not in _FREE and was.get(name, value) != value
    ]
    changes = changes or [
        f"the {name} changed" for name, now in revisions.items() if record.get("revisions", {}).get(name) != now
    ]
    if changes:
        raise InputError(
            f"{run.path} holds a different run: {'; '.join(changes)}. "
            "Undo that to resume it, or choose another --output_dir."
        )


def nothing_left(run: RunFolder) -> bool:
    """Whether the run is finished, with no last score to try again and no `best/` to write again."""
    if run.record().get("status") != "finished":
        return False
    newest = max(run.checkpoints(), default=None)
    unscored = any(e.step == newest and e.status != "scored" for e in run.evaluations())
    return run.best.exists() and not unscored
