from typing import Self

from pydantic import Field, model_validator

from sft.settings.base import Group
from sft.settings.hosting import HostingSettings

PORT = 8000


class ServeSettings(HostingSettings, Group):
    """Address"""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs a key in SFT_API_KEY, which clients must then send."""

    port: int = Field(PORT, ge=0, le=65535)
    """0 picks a free one."""

    @model_validator(mode="after")
    def _only_vllm_serves(self) -> Self:
        if self.engine == "transformers":
            raise ValueError("Only vLLM serves. Use --engine process or --engine docker.")
        return self
