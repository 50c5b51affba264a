from typing import Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from sft.settings.base import Group, Location, resolve
from sft.settings.config_file import flag_name
from sft.settings.engine import EngineSettings, vllm_words
from sft.settings.gpus import GpuSettings
from sft.settings.model import ModelSettings

_OURS = {
    **dict.fromkeys(["host", "port", "uds", "api_key"], "vLLM listens on a private socket"),
    **dict.fromkeys(["config", "model", "served_model_name", "tokenizer"], "use --model"),
    **dict.fromkeys(
        ["dp", "pp", "tp", "data_parallel_size", "pipeline_parallel_size", "tensor_parallel_size"],
        "vLLM runs on one GPU",
    ),
    "chat_template": "use --chat_template",
    "trust_remote_code": "use --trust_remote_code",
    "hf_token": "put tokens in HF_TOKEN, which is never written down",
}


class _Engine(GpuSettings, Group):
    """Engine"""

    engine: Literal["auto", "docker", "process", "transformers"] = "auto"
    """What answers: vLLM in a sibling container (`docker`) or as a child `process`, or for generate `transformers`.
    `auto` is docker where its socket is there and otherwise process; for generate with no GPU it is transformers."""

    vllm_image: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$")
    """The sibling's image, which implies --engine docker. Default: the stock one that suits the driver."""

    vllm: tuple[str, ...] = ()
    """Flags for `vllm serve`, such as '--gpu-memory-utilization 0.5 --max-model-len 8192'."""

    stall_timeout: PositiveFloat = 300
    """Seconds without any sign of progress after which the engine counts as hung."""

    @property
    def placement(self) -> EngineSettings:
        """What `choose_place` reads. Training's rules for --vllm do not hold for an engine that is on its own."""
        chosen = resolve(EngineSettings, {"engine": self.engine, "vllm_image": self.vllm_image})
        return chosen.model_copy(update={"vllm": self.vllm})

    @field_validator("vllm", mode="before")
    @classmethod
    def _flags_are_not_ours(cls, value: Any) -> Any:
        words = vllm_words(value)
        for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
            if remedy := _OURS.get(flag_name(flag).removeprefix("no_")):
                raise ValueError(f"{flag} is set by sft; {remedy}")
        if words and not words[0].startswith("-"):
            raise ValueError("give flags as `vllm serve` takes them, such as '--max-num-seqs 256'")
        return words


class HostingSettings(ModelSettings, _Engine, Group):
    """What answers"""

    model: Location
    """A run, for its best step; a Hub id; or a folder with a model, an adapter or a checkpoint."""

    system: str | None = None
    """A system prompt for conversations that have none. Default: the run's, else the model's own."""
