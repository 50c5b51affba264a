from pydantic import Field, PositiveInt, field_validator

from sft.settings.api_key import url_without_secret
from sft.settings.base import Group
from sft.settings.serve import PORT


class ChatSettings(Group):
    """Chat"""

    url: str = f"http://127.0.0.1:{PORT}/v1"
    """An OpenAI-compatible server. Its key, if it has one, is in SFT_API_KEY."""

    model: str | None = None
    """The server's name for the model. Default: its only one."""

    system: str | None = None
    """A system prompt. Default: the server's."""

    temperature: float | None = Field(None, ge=0, le=2)
    """Default: the server's."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in an answer. Default: the server's."""

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, value: str) -> str:
        return url_without_secret(value)
