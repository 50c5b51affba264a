"""Whether a command continues the run that a folder holds, and if not, what differs."""

from collections.abc import Callable, Mapping
from typing import Any

from sft.errors import InputError
from sft.run.folder import RunFolder

# These say where things are and how the work is carried out, not what it computes. `data` stands for the
# dataset's content, so its path is free to change.
_FREE = {
    "output_dir",
    "dataset",
    "eval_dataset",
    "test_dataset",
    "judge_url",
    "keep_checkpoints",
    "engine",
    "swap",
    "fast_step",
    "vllm",
    "vllm_image",
    "stall_timeout",
    "gpus",
    "shard",
    "tensor_parallel",
    "engine_gpus",
    "hand_over",
    "push_to_hub",
    "push_checkpoints",
}
_FREE_IN_TRAINER = {
    "activation_offloading",
    "dataloader_num_workers",
    "dataloader_pin_memory",
    "dataloader_prefetch_factor",
    "dataset_num_proc",
    "disable_tqdm",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
    "log_level",
    "logging_first_step",
    "logging_steps",
    "logging_strategy",
    "report_to",
    "run_name",
    "save_steps",
    "save_strategy",
    "torch_empty_cache_steps",
}


def refuse_changes(
    run: RunFolder,
    settings: Mapping[str, Any],
    revisions: Mapping[str, Any],
    data_difference: Callable[[], str | None] = lambda: None,
) -> None:
    """Refuse to continue a run's checkpoints with other settings, data or model."""
    record = run.record()
    if not run.checkpoints() and not run.best.exists():
        return
    changes = _changed_flags(record.get("settings", {}), settings)
    # A changed flag may be all that changed the rows.
    for name in () if changes else ("data", "model"):
        was, now = record.get("revisions", {}).get(name), revisions.get(name)
        if name in revisions and was != now:
            detail = data_difference() if name == "data" else None
            changes.append(f"the {name} changed ({detail or f'its revision was {was!s:.12} and is now {now!s:.12}'})")
    if changes:
        raise InputError(
            f"{run.path} holds a different run: {'; '.join(changes)}. "
            "Undo that to resume it, or choose another --output_dir."
        )


def _changed_flags(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # A flag that the record lacks is newer than the run.
    pairs = {f"--{name}": (was[name], now[name]) for name in now if name in was and name not in {*_FREE, "trainer"}}
    old, new = was.get("trainer", {}), now.get("trainer", {})
    for name in sorted({*old, *new} - _FREE_IN_TRAINER):
        pairs[f"--trainer's {name}"] = old.get(name), new.get(name)
    return [f"{flag} was {first!r} and is now {second!r}" for flag, (first, second) in pairs.items() if first != second]
