"""The GPUs, and the engine that generates on them."""

import json
import shlex
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from sft.settings.api_key import url_without_secret
from sft.settings.base import Flag, Group
from sft.settings.parsing import flag_name, parse_yaml


class GpuSettings(Group):
    """Engine"""

    gpus: Annotated[PositiveInt, Flag(affects_result=False)] = 1
    """How many of this machine's visible GPUs to use."""

    tensor_parallel: Annotated[PositiveInt | None, Flag(affects_result=False)] = None
    """vLLM's tensor parallel size. Default: the fewest GPUs that hold the model."""


SwapMode = Literal["park_nothing", "park_optimizer", "park_all", "cold"]

_ENGINE_KINDS = ("auto", "docker", "process", "transformers")
_RESERVED_VLLM_FLAGS = {
    **dict.fromkeys(["host", "port", "uds", "api_key"], "the engine listens on a private socket"),
    **dict.fromkeys(["config", "model", "served_model_name", "tokenizer"], "use --model"),
    **dict.fromkeys(
        ["dp", "pp", "tp", "data_parallel_size", "pipeline_parallel_size", "tensor_parallel_size"],
        "use --gpus and --tensor_parallel",
    ),
    "trust_remote_code": "use --trust_remote_code",
    "hf_token": "put tokens in HF_TOKEN, which is never written down",
}
_RESERVED_IN_TRAINING = {
    **dict.fromkeys(
        [
            "dtype",
            "generation_config",
            "hf_config_path",
            "hf_overrides",
            "load_format",
            "override_generation_config",
            "q",
            "quantization",
            "worker_extension_cls",
        ],
        "the engine must serve the model that is trained",
    ),
    "enable_sleep_mode": "use --swap",
    "gpu_memory_utilization": "size the cache with --kv-cache-memory-bytes",
    "max_model_len": "use --max_new_tokens",
}


class VllmSettings(GpuSettings, Group):
    """Engine"""

    engine: Annotated[str, Flag(affects_result=False)] = "auto"
    """What generates: vLLM in `docker` or as a child `process`, or `transformers`, which is slower. `auto` takes vLLM
    if there is a GPU."""

    vllm_image: Annotated[str | None, Flag(affects_result=False)] = Field(None, pattern=r"^\w[\w.:/@-]*$")
    """vLLM's Docker image. It implies --engine docker. Default: the official one for the driver."""

    vllm: Annotated[tuple[str, ...], Flag(affects_result=False, holds_flags=True)] = ()
    """Flags for `vllm serve`, such as '--enforce-eager --max-num-seqs 256'."""

    stall_timeout: Annotated[PositiveFloat, Flag(affects_result=False)] = 300
    """Seconds without progress after which the engine counts as hung."""

    @property
    def engine_is_url(self) -> bool:
        return self.engine not in _ENGINE_KINDS

    @classmethod
    def _reserved_vllm_flags(cls) -> dict[str, str]:
        """vLLM's flags that sft sets, each with what to do instead."""
        return _RESERVED_VLLM_FLAGS

    @field_validator("engine")
    @classmethod
    def _check_engine(cls, value: str) -> str:
        if value not in _ENGINE_KINDS and "://" not in value:
            raise ValueError(f"give {', '.join(_ENGINE_KINDS)} or a URL such as http://localhost:8000")
        return value if value in _ENGINE_KINDS else url_without_secret(value)

    @field_validator("vllm", mode="before")
    @classmethod
    def _parse_vllm(cls, value: Any) -> Any:
        words = vllm_words(value)
        for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
            if remedy := cls._reserved_vllm_flags().get(flag_name(flag.partition(".")[0]).removeprefix("no_")):
                raise ValueError(f"{flag} is set by sft; {remedy}")
        if words and not words[0].startswith("-"):
            raise ValueError("give flags as `vllm serve` takes them, such as '--max-num-seqs 256'")
        return words

    @model_validator(mode="after")
    def _check_vllm_image(self) -> Self:
        if self.vllm_image and self.engine not in ("auto", "docker"):
            raise ValueError(f"--vllm_image does nothing with --engine {self.engine}. Remove one or the other.")
        return self


class EngineSettings(VllmSettings, Group):
    """Engine"""

    engine: str = "auto"
    """What generates: vLLM in `docker` or as a child `process`; a running vLLM's URL, with its key in SFT_API_KEY; or
    `transformers`, which is slower. If there is a GPU, `auto` colocates vLLM on it."""

    stall_timeout: PositiveFloat = 300
    """Seconds without progress after which the engine counts as hung. A score function gets as long for every 10
    answers."""

    swap: Annotated[Literal["auto"] | SwapMode, Flag(affects_result=False)] = "auto"
    """What to offload to CPU memory while vLLM has the GPU: `park_nothing`, `park_optimizer`, `park_all`, or `cold`,
    which also restarts vLLM for each evaluation. `auto` offloads as little as possible, and may keep vLLM awake."""

    engine_gpus: Annotated[NonNegativeInt, Flag(affects_result=False)] = 0
    """Dedicated GPUs for vLLM, after those of --gpus. Nothing is then offloaded. Default: colocate."""

    hand_over: Annotated[Literal["auto", "nccl", "folder"], Flag(affects_result=False)] = "auto"
    """Weight sync to an --engine URL: by `nccl`, or through a shared `folder`. `auto` tries both."""

    @property
    def engine_is_remote(self) -> bool:
        """Whether vLLM is not colocated: it is an external server, or has dedicated GPUs."""
        return self.engine_is_url or (self.engine_gpus > 0 and self.engine != "transformers")

    @classmethod
    def _reserved_vllm_flags(cls) -> dict[str, str]:
        return super()._reserved_vllm_flags() | _RESERVED_IN_TRAINING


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
