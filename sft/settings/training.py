"""The training recipe, early stopping, and the upload to the Hub."""

from typing import Annotated, Any, Self

import yaml
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from sft.settings.adapter import AdapterSettings
from sft.settings.base import Flag, Group, Location
from sft.settings.parsing import parse_yaml

# Fields of SFTConfig that sft sets, each with what to do instead.
_RESERVED_TRAINER_FIELDS = {
    "output_dir": "use --output_dir",
    "learning_rate": "use --learning_rate",
    "per_device_train_batch_size": "use --batch_size",
    "gradient_accumulation_steps": "use --batch_size",
    "auto_find_batch_size": "use --batch_size",
    "num_train_epochs": "use --epochs",
    "max_steps": "use --max_steps",
    "max_length": "use --max_length",
    "seed": "use --seed",
    "use_cpu": "hide the GPU with CUDA_VISIBLE_DEVICES=",
    **dict.fromkeys(["bf16", "fp16"], "it trains in bf16 where the GPU has it, else in float32"),
    "trust_remote_code": "use --trust_remote_code",
    "metric_for_best_model": "use --metric",
    "greater_is_better": "use --lower_is_better",
    "save_total_limit": "use --keep_checkpoints",
    "resume_from_checkpoint": "the same command again resumes",
    "load_best_model_at_end": "the best model is written to best/",
    "save_only_model": "checkpoints must stay resumable",
    "enable_jit_checkpoint": "a run that it stops would pass for finished",
    **dict.fromkeys(
        ["push_to_hub", "hub_model_id", "hub_private_repo", "hub_strategy", "hub_always_push", "hub_revision"],
        "use --push_to_hub",
    ),
    **dict.fromkeys(["fsdp", "fsdp_config", "deepspeed", "parallelism_config"], "use --gpus and --shard"),
    "model_init_kwargs": "sft loads the model",
    "hub_token": "put tokens in HF_TOKEN, which is never written down",
    **dict.fromkeys(["eval_strategy", "eval_steps", "eval_on_start", "eval_delay"], "use --eval_steps"),
    **dict.fromkeys(
        [
            "assistant_only_loss",
            "chat_template_path",
            "completion_only_loss",
            "dataset_kwargs",
            "dataset_text_field",
            "eos_token",
            "truncation_mode",
        ],
        "sft renders the rows and puts the loss on the answers",
    ),
}


class RecipeSettings(AdapterSettings, Group):
    """Training"""

    output_dir: Annotated[Location | None, Flag(affects_result=False)] = None
    """The run folder. Default: <dataset stem>_<model name>."""

    learning_rate: Annotated[PositiveFloat, Flag(shared="value")] = 5e-5
    """The peak of a cosine schedule with 10% warm-up."""

    batch_size: Annotated[PositiveInt, Flag(shared="value")] = 4
    """Rows in one optimizer step, over all GPUs."""

    epochs: Annotated[PositiveFloat, Flag(shared="value")] = 1
    """Passes over the training rows."""

    max_steps: Annotated[PositiveInt | None, Flag(shared="value")] = None
    """Train for this many steps instead of --epochs."""

    train_seed: Annotated[int | None, Flag(shared="value")] = Field(None, ge=0, lt=2**32)
    """Seeds only training: the order of the rows, dropout and new weights. The split stays. Default: --seed."""

    fast_step: Annotated[bool, Flag(affects_result=False)] = True
    """Train padding-free if the model supports it. `false` always uses TRL's own training step."""

    shard: Annotated[bool | None, Flag(affects_result=False)] = None
    """On several GPUs, shard the model (FSDP2) instead of replicating it. Default: only if a replica does not fit."""

    eval_steps: Annotated[PositiveFloat, Flag(shared="value")] = 0.1
    """Evaluate every this many steps or, below 1, this share of the run. Also at the first and last step."""

    keep_checkpoints: Annotated[PositiveInt, Flag(affects_result=False)] = 1
    """How many of the newest checkpoints stay, beside the best and those not yet scored."""

    trainer: dict[str, Any] = Field(default_factory=dict)
    """Fields of trl.SFTConfig, such as '{"weight_decay": 0.1, "report_to": "wandb"}'."""

    @field_validator("trainer", mode="before")
    @classmethod
    def _parse_trainer(cls, value: Any) -> Any:
        try:
            fields = parse_yaml(value) if isinstance(value, str) else value
        except yaml.YAMLError:
            fields = None
        if not isinstance(fields, dict):
            raise ValueError("""give a mapping, such as '{"weight_decay": 0.1}'""")
        for name in fields:
            if name in _RESERVED_TRAINER_FIELDS:
                raise ValueError(f"{name} is set by sft; {_RESERVED_TRAINER_FIELDS[name]}")
        return fields

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        if self.eval_steps > 1 and self.eval_steps % 1:
            raise ValueError("--eval_steps must be a whole number of steps, or a share below 1.")
        return self


class StoppingSettings(Group):
    """Early stopping"""

    patience: Annotated[PositiveInt | None, Flag(shared="value")] = None
    """End the run after this many scores in a row that do not beat the best before them. Default: never."""


def check_repo_id(value: str | None) -> str | None:
    if value is None:
        return None
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    hint = "give OWNER/NAME, each of letters, digits and single _, - or . inside, as in ada/ticket-router"
    try:
        validate_repo_id(value)
    except HFValidationError:
        raise ValueError(hint) from None
    if "/" not in value or not value.isascii():
        raise ValueError(hint)
    return value


class HubSettings(Group):
    """The Hub"""

    push_to_hub: Annotated[str | None, Flag(affects_result=False)] = None
    """OWNER/NAME of a private repository for best/ and its model card. The token comes from HF_TOKEN."""

    push_checkpoints: Annotated[bool, Flag(affects_result=False)] = False
    """Also upload the checkpoints that the run has kept."""

    @field_validator("push_to_hub")
    @classmethod
    def _check_repo_id(cls, value: str | None) -> str | None:
        return check_repo_id(value)

    @model_validator(mode="after")
    def _check_push_checkpoints(self) -> Self:
        if self.push_checkpoints and not self.push_to_hub:
            raise ValueError("--push_checkpoints does nothing alone. Add --push_to_hub OWNER/NAME.")
        return self
