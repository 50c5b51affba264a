"""The training recipe, early stopping, and the upload to the Hub."""

from typing import Annotated, Any, Self

import yaml
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from sft.settings.adapter import AdapterSettings
from sft.settings.base import Flag, Group, Location
from sft.settings.parsing import parse_yaml
from sft.settings.trainer_fields import OPEN_TRAINER_FIELDS
from sft.settings.unknown import describe_wrong_fields, is_surely_wrong_field


class RecipeSettings(AdapterSettings, Group):
    """Training"""

    output_dir: Annotated[Location | None, Flag(affects_result=False)] = None
    """The run folder. The same command resumes a run in it. Default: DATASET_MODEL, after their names."""

    learning_rate: Annotated[PositiveFloat, Flag(shared="value")] = 5e-5
    """The peak of a cosine schedule with 10% warm-up. Default: 5e-5, or 2e-4 with an adapter; for rejection and grpo
    1e-6, or 1e-5 with an adapter."""

    batch_size: Annotated[PositiveInt, Flag(shared="value")] = 4
    """Rows in one optimizer step, over all GPUs. sft picks the micro-batch size and gradient accumulation to fit
    memory."""

    epochs: Annotated[PositiveFloat, Flag(shared="value")] = 1
    """Passes over the training rows."""

    max_steps: Annotated[PositiveInt | None, Flag(shared="value")] = None
    """Train for this many steps instead of --epochs."""

    train_seed: Annotated[int | None, Flag(shared="value")] = Field(None, ge=0, lt=2**32)
    """Seeds training alone, so that the split stays the same. Default: --seed."""

    fast_step: Annotated[bool, Flag(affects_result=False)] = True
    """Train padding-free if the model supports it. `false` uses TRL's own step."""

    shard: Annotated[bool | None, Flag(affects_result=False)] = None
    """On several GPUs, shard the model (FSDP2) instead of replicating it. Default: only if a replica does not fit."""

    eval_steps: Annotated[PositiveFloat, Flag(shared="value")] = 0.1
    """Evaluate and save every this many steps or, below 1, this share of the run."""

    keep_checkpoints: Annotated[PositiveInt, Flag(affects_result=False)] = 1
    """How many of the newest checkpoints stay, beside the best and those not yet scored."""

    trainer: dict[str, Any] = Field(default_factory=dict)
    """Fields of trl.SFTConfig, such as '{"weight_decay": 0.1, "packing": true, "report_to": "wandb"}'."""

    @field_validator("trainer", mode="before")
    @classmethod
    def _parse_trainer(cls, value: Any) -> Any:
        try:
            fields = parse_yaml(value) if isinstance(value, str) else value
        except yaml.YAMLError:
            fields = None
        if not isinstance(fields, dict):
            raise ValueError("""give a mapping, such as '{"weight_decay": 0.1}'""")
        others = [str(name) for name in fields if name not in OPEN_TRAINER_FIELDS]
        if any(map(is_surely_wrong_field, others)):
            raise ValueError(describe_wrong_fields(others))
        return fields

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        if self.eval_steps > 1 and self.eval_steps % 1:
            raise ValueError("--eval_steps must be a whole number of steps, or a share below 1.")
        return self


class StoppingSettings(Group):
    """Training"""

    patience: Annotated[PositiveInt | None, Flag(shared="value")] = None
    """Early stopping: end after this many evaluations without a new best."""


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
    """Training"""

    push_to_hub: Annotated[str | None, Flag(affects_result=False)] = None
    """OWNER/NAME of a private Hub repository for best/ and its model card. Needs HF_TOKEN."""

    push_checkpoints: Annotated[bool, Flag(affects_result=False)] = False
    """Also upload the kept checkpoints."""

    @field_validator("push_to_hub")
    @classmethod
    def _check_repo_id(cls, value: str | None) -> str | None:
        return check_repo_id(value)

    @model_validator(mode="after")
    def _check_push_checkpoints(self) -> Self:
        if self.push_checkpoints and not self.push_to_hub:
            raise ValueError("--push_checkpoints does nothing alone. Add --push_to_hub OWNER/NAME.")
        return self
