from typing import Self

from pydantic import field_validator, model_validator

from sft.settings.base import Group


class HubSettings(Group):
    """The Hub"""

    push_to_hub: str | None = None
    """OWNER/NAME of a private repository for best/ and its model card. The token comes from HF_TOKEN."""

    push_checkpoints: bool = False
    """Also upload the checkpoints that the run has kept."""

    @field_validator("push_to_hub")
    @classmethod
    def _names_a_repository(cls, value: str | None) -> str | None:
        if value is None:
            return None
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        wanted = "give OWNER/NAME, each of letters, digits and single _, - or . inside, as in ada/ticket-router"
        try:
            validate_repo_id(value)
        except HFValidationError:
            raise ValueError(wanted) from None
        if "/" not in value or not value.isascii():
            raise ValueError(wanted)
        return value

    @model_validator(mode="after")
    def _checkpoints_have_somewhere_to_go(self) -> Self:
        if self.push_checkpoints and not self.push_to_hub:
            raise ValueError("--push_checkpoints does nothing alone. Add --push_to_hub OWNER/NAME.")
        return self
