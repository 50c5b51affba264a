from typing import Self

from pydantic import Field, PositiveInt, model_validator

from sft.settings.base import Group, Location
from sft.settings.decoding import DecodingSettings
from sft.settings.hosting import HostingSettings


class AnswerSettings(HostingSettings, DecodingSettings, Group):
    """Prompts and answers"""

    prompt_key: str | None = None
    """The column that holds the prompt or the conversation. Default: recognised by its name."""

    raw: bool = False
    """Continue each prompt's bare text, with no chat template."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in an answer. Default: 8,000, or what is left of the context."""

    samples: int = Field(1, ge=1, le=1024)
    """Answers to each prompt."""

    seed: int = Field(3123, ge=0, lt=2**32)
    """Seeds the sampling. A row's draws depend on it and on the row's place in the file."""

    @model_validator(mode="after")
    def _raw_text_has_no_turns(self) -> Self:
        if self.raw and (
            given := [name for name in ("system", "chat_template", "template_args") if getattr(self, name)]
        ):
            raise ValueError(f"--{given[0]} does nothing with --raw. Remove one or the other.")
        return self


class GenerateSettings(AnswerSettings, Group):
    """Files"""

    dataset: Location
    """The prompts: any file, folder or Hub id that train reads, or OpenAI batch requests. ::NAME picks a split."""

    output: Location
    """The JSON Lines file for the answers."""
