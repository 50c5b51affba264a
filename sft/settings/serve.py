from typing import Self

from pydantic import Field, model_validator

from sft.settings.base import Group, Location
from sft.settings.export import is_gguf
from sft.settings.hosting import HostingSettings

PORT = 8000
_FOR_A_GGUF = {"model", "host", "port", "llama_cpp", "stall_timeout"}


class _Gguf(Group):
    """A GGUF as --model, which llama.cpp serves"""

    llama_cpp: Location | None = None
    """The folder of llama-server, or llama.cpp's built checkout. Default: look on PATH."""


class ServeSettings(HostingSettings, _Gguf, Group):
    """Address"""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs a key in SFT_API_KEY, which clients must then send."""

    port: int = Field(PORT, ge=0, le=65535)
    """0 picks a free one."""

    @model_validator(mode="after")
    def _flags_suit_the_server(self) -> Self:
        if is_gguf(self.model):
            if idle := sorted(self.model_fields_set - _FOR_A_GGUF):
                raise ValueError(f"--{idle[0]} does nothing for a GGUF, which llama.cpp serves as it is. Remove it.")
        elif self.llama_cpp:
            raise ValueError("--llama_cpp is for a --model that ends in .gguf. Remove it.")
        if self.engine == "transformers":
            raise ValueError("Only vLLM serves. Use --engine process or --engine docker.")
        return self
