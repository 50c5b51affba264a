from typing import Self

from pydantic import model_validator

from sft.settings.base import Group, Location
from sft.settings.engine import VllmSettings
from sft.settings.model import ModelSettings


class HostingSettings(ModelSettings, VllmSettings, Group):
    """What answers"""

    model: Location
    """A run, for its best step; a Hub id; or a folder with a model, an adapter or a checkpoint."""

    system: str | None = None
    """A system prompt for conversations that have none. Default: the run's, else the model's own."""

    @classmethod
    def _ours(cls) -> dict[str, str]:
        return super()._ours() | {"chat_template": "use --chat_template"}

    @model_validator(mode="after")
    def _starts_its_own_engine(self) -> Self:
        if self.engine_is_url:
            raise ValueError(
                "Only train and eval take a URL as --engine; this command starts vLLM with --model. Remove the flag, "
                "or talk to that server with `sft chat --url`."
            )
        return self
