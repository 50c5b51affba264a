import json
import shlex
from typing import Any, Literal, Self

import yaml
from pydantic import Field, PositiveFloat, field_validator, model_validator

from sft.settings.base import Group
from sft.settings.config_file import flag_name, parse_yaml
from sft.settings.gpus import GpuSettings

SwapMode = Literal["park_nothing", "park_optimizer", "park_all", "cold"]

_OURS = {
    **dict.fromkeys(["host", "port", "uds", "api_key"], "the engine listens on a private socket"),
    **dict.fromkeys(
        [
            "config",
            "dtype",
            "generation_config",
            "hf_config_path",
            "hf_overrides",
            "load_format",
            "model",
            "override_generation_config",
            "q",
            "quantization",
            "served_model_name",
            "tokenizer",
            "worker_extension_cls",
        ],
        "the engine must serve the model that is trained",
    ),
    **dict.fromkeys(
        ["dp", "pp", "tp", "data_parallel_size", "pipeline_parallel_size", "tensor_parallel_size"],
        "the engine runs on the trainer's GPU",
    ),
    "enable_sleep_mode": "use --swap",
    "gpu_memory_utilization": "size the cache with --kv-cache-memory-bytes",
    "max_model_len": "use --max_new_tokens",
    "trust_remote_code": "use --trust_remote_code",
    "hf_token": "put tokens in HF_TOKEN, which is never written down",
}


class EngineSettings(GpuSettings, Group):
    """Engine"""

    engine: Literal["auto", "docker", "process", "transformers"] = "auto"
    """What answers: vLLM in a sibling container (`docker`) or as a child `process`, or `transformers`. On a GPU,
    `auto` is docker where its socket is there and otherwise process; without one it is transformers."""

    vllm_image: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$")
    """The sibling's image, which implies --engine docker. Default: the stock one that suits the driver."""

    swap: Literal["auto"] | SwapMode = "auto"
    """What leaves the GPU for vLLM: park_nothing, park_optimizer or park_all; or `cold`, which also starts
    and stops vLLM at every evaluation. `auto` parks the least that fits."""

    vllm: tuple[str, ...] = ()
    """Flags for `vllm serve`, such as '--enforce-eager --max-num-seqs 256'."""

    stall_timeout: PositiveFloat = 300
    """Seconds without any sign of progress after which the engine counts as hung."""

    @field_validator("vllm", mode="before")
    @classmethod
    def _flags_are_not_ours(cls, value: Any) -> Any:
        words = vllm_words(value)
        for word in words:
            name = flag_name(word.partition("=")[0].partition(".")[0]).removeprefix("no_")
            if word.startswith("-") and name in _OURS:
                raise ValueError(f"{word.partition('=')[0]} is set by sft; {_OURS[name]}")
        if words and not words[0].startswith("-"):
            raise ValueError("give flags as `vllm serve` takes them, such as '--max-num-seqs 256'")
        return words

    @model_validator(mode="after")
    def _an_image_needs_docker(self) -> Self:
        if self.vllm_image and self.engine not in ("auto", "docker"):
            raise ValueError(f"--vllm_image does nothing with --engine {self.engine}. Remove one or the other.")
        return self


def vllm_words(value: Any) -> list[str]:
    """Command-line words from a command line, a list of words, or a mapping of flags to values."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        return shlex.split(value)
    try:
        value = parse_yaml(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        raise ValueError("the mapping is neither JSON nor YAML") from None
    if isinstance(value, list | tuple):
        return [str(word) for word in value]
    if not isinstance(value, dict):
        raise ValueError("give flags or a mapping")
    words = []
    for key, item in value.items():
        flag = flag_name(str(key)).replace("_", "-")
        if isinstance(item, bool):
            words.append(f"--{flag}" if item else f"--no-{flag}")
        else:
            words += [f"--{flag}", item if isinstance(item, str) else json.dumps(item)]
    return words
