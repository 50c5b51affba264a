"""The default recipe, as TRL's configuration."""

import dataclasses
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from transformers import get_scheduler
from transformers.integrations import get_reporting_integration_callbacks
from trl import SFTConfig

from sft.errors import InputError, one_line
from sft.settings import Settings
from sft.settings.unknown import describe_wrong_fields
from sft.training.optimizer import ADAMW_8BIT
from sft.training.plan import StepPlan, TrainPlan

SCORE_DRIVEN_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")
_NOT_WITH_IMAGES = ("packing", "padding_free", "use_liger_kernel")


def trainer_fields(settings: Settings) -> dict[str, Any]:
    """`--trainer`, with each value in its field's type. SFTConfig checks no types, and YAML reads `1e-2` as text."""
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(SFTConfig) if field.init}
    fields = dict(settings.trainer)
    if unknown := [name for name in fields if name not in types]:
        raise InputError(f"--trainer: {describe_wrong_fields(unknown)}.")
    for name, value in settings.trainer.items():
        if types[name] in (int, float, bool, int | None, float | None, bool | None):
            try:
                fields[name] = TypeAdapter(types[name]).validate_python(value)
            except ValidationError as error:
                raise InputError(f"--trainer: {name}: {error.errors()[0]['msg']}, not {value!r}.") from None
    return fields


def orders_rows_itself(fields: dict[str, Any]) -> bool:
    """Whether these fields of `--trainer` have TRL rebuild the dataset or choose the sampler."""
    rebuilds = fields.get("packing") or fields.get("shuffle_dataset")
    return bool(rebuilds) or fields.get("train_sampling_strategy", "random") != "random"


def training_arguments(
    settings: Settings, plan: TrainPlan, dtype: torch.dtype, pack_length: int | None, has_images: bool, is_main: bool
) -> SFTConfig:
    """`pack_length` is None without packing. The rows are already within the limit, so TRL needs none for them."""
    on_gpu = torch.cuda.is_available()
    defaults = {
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.1,
        "optim": ADAMW_8BIT,
        "bf16": dtype == torch.bfloat16,
        "dataloader_pin_memory": on_gpu,
        "save_strategy": "steps" if "save_steps" in settings.trainer else "no",
    }
    ours = {
        "output_dir": str(settings.run_path),
        "learning_rate": settings.learning_rate,
        **step_arguments(settings, plan.step),
        "num_train_epochs": settings.epochs,
        "max_steps": settings.max_steps or -1,
        "max_length": pack_length,
        "seed": settings.training_seed,
        "use_cpu": not on_gpu,
        "eval_strategy": "steps",
        "eval_steps": settings.eval_steps,
        "eval_on_start": True,
        "save_total_limit": settings.keep_checkpoints,
    }
    if not is_main:
        ours |= {"report_to": "none", "disable_tqdm": True}
    given = trainer_fields(settings)
    if has_images:
        if clash := next(filter(given.get, _NOT_WITH_IMAGES), None):
            raise InputError(f"--trainer sets {clash}, which would part the rows from their images. Remove it.")
        ours["remove_unused_columns"] = False
    if settings.has_rollouts:  # A prompt names its row, for the reward.
        ours["remove_unused_columns"] = False
    try:
        args = SFTConfig(**defaults | given | ours)
        _check_scheduler(args)
        for tracker in get_reporting_integration_callbacks(args.report_to):
            tracker()  # Each raises if its package is missing.
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise InputError(f"--trainer cannot be used ({one_line(error)}). Correct it.") from error
    if plan.world_size > 1:
        _check_ranks_read_alike(args)
    if args.n_gpu > 1:
        args._n_gpu = 1  # Train on the first visible GPU, where Trainer would try DataParallel.
    return args


def step_arguments(settings: Settings, step: StepPlan) -> dict[str, Any]:
    """With rollouts, Trainer reads a step's prompts at once, and the step splits their answers."""
    rows = settings.batch_size if settings.has_rollouts else step.micro_batch_size
    return {
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": settings.batch_size // rows,
        "gradient_checkpointing": step.activation_checkpointing,
    }


def _check_scheduler(args: SFTConfig) -> None:
    if args.lr_scheduler_type in SCORE_DRIVEN_SCHEDULERS:
        raise ValueError("a schedule that follows the score would let evaluations change the training")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    get_scheduler(args.lr_scheduler_type, optimizer, 1, 1_000_000, args.lr_scheduler_kwargs)


def _check_ranks_read_alike(args: SFTConfig) -> None:
    """With these two on, the order of the rows follows from the seed and the epoch alone."""
    needed = {
        "use_seedable_sampler": args.accelerator_config.use_seedable_sampler,
        "dataloader_in_order": args.dataloader_in_order,
    }
    if off := [name for name, is_on in needed.items() if not is_on]:
        raise InputError(f"--trainer turns {off[0]} off, so the ranks would read different rows. Remove it.")
