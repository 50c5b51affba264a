"""What every engine takes, returns and does."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import torch

from sft.data.chat.renderer import Renderer
from sft.data.vision import MultiModalPrompt
from sft.engine.flags import EngineSize
from sft.errors import EngineError
from sft.model.weights import Bucket
from sft.scoring.scorer import find_open_reasoning_tag
from sft.settings.evaluation import DecodingSettings

_PROMPT_TAIL_TOKENS = 16
"""Enough to see whether a prompt ends by opening a reasoning block."""


@dataclass(frozen=True)
class SamplingParams:
    """The part of vLLM's `SamplingParams` that every engine supports. The defaults are greedy."""

    max_tokens: int
    stop_token_ids: tuple[int, ...]
    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    """A prompt's further samples take the numbers after it."""
    n: int = 1
    stop: tuple[str, ...] = ()
    structured_outputs: Mapping[str, Any] | None = None
    logprobs: bool = False
    """Whether a sampled completion comes with its log-probabilities. Only for vLLM and transformers."""

    @classmethod
    def from_settings(
        cls, settings: DecodingSettings, seed: int, max_tokens: int, stop_token_ids: Iterable[int]
    ) -> "SamplingParams":
        return cls(
            max_tokens=max_tokens,
            stop_token_ids=tuple(stop_token_ids),
            temperature=settings.temperature,
            top_p=settings.top_p or 1,
            seed=seed,
            n=settings.samples,
            stop=settings.stop,
            structured_outputs=settings.constraint,
        )

    def for_prompt(self, index: int, room: int) -> "SamplingParams":
        """These parameters for the prompt at `index`, which leaves `room` tokens of the context.

        It gets a seed of its own. Under one seed all prompts would draw the same numbers, and their scores would
        not be independent.
        """
        seed = int.from_bytes(hashlib.sha256(f"{self.seed} {index}".encode()).digest()[:7])
        return replace(self, seed=seed, max_tokens=min(self.max_tokens, room))

    def before_stop(self, text: str) -> str:
        """A stop string may end inside a token, so it is cut from the text."""
        return text[: min((text.index(stop) for stop in self.stop if stop in text), default=None)]


@dataclass(frozen=True)
class Request:
    prompt_token_ids: list[int]
    params: SamplingParams
    multi_modal: MultiModalPrompt | None = None
    number: int = 1
    """What error messages call this prompt."""
    on_each_replica: bool = False
    """Every replica answers it, and its result holds the completions of all of them."""


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """With the stop token or stop string, if there was one."""
    finish_reason: str
    """`stop` or `length`. A completion that ended in any other way is an `EngineError`."""
    replica: int = field(default=0, compare=False)
    logprobs: list[float] | None = field(default=None, compare=False)
    """If asked for, that of each token under the distribution that it was drawn from, so after the temperature."""


def completion_text(
    token_ids: list[int], prompt_token_ids: list[int], renderer: Renderer, params: SamplingParams
) -> str:
    """The text that is saved and scored."""
    text = params.before_stop(renderer.decode(token_ids))
    if params.structured_outputs:  # A constrained answer holds no reasoning.
        return text
    # The prompt's opening tag is repeated, so that reasoning that was cut off cannot pass for an answer.
    return find_open_reasoning_tag(renderer.detokenize(prompt_token_ids[-_PROMPT_TAIL_TOKENS:])) + text


OnCompletion = Callable[[], object]
OnRefusal = Callable[[Request, Exception], None]
WriteConfig = Callable[[Path], None]


@dataclass(frozen=True)
class EngineSpec:
    """What `open_engine` needs to know of the model and of the memory plan."""

    model_name: str
    dtype: torch.dtype
    trust_remote_code: bool
    device: torch.device
    """Where the weights come from."""
    max_model_len: int
    size: EngineSize | None = None
    """None for an external server, which its owner has sized."""
    replica_gpus: tuple[tuple[int, ...], ...] = ()
    """For vLLM on dedicated GPUs, those of each replica. Empty if it is colocated with the trainer."""
    cold: bool = False
    model_flags: tuple[str, ...] = ()
    """For a vLLM of our own."""

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Engine(Protocol):
    """vLLM, several of them, transformers or llama.cpp. The defaults suit one that runs from the moment it is made."""

    name: str
    """As an evaluation records it: `vllm`, `transformers` or `llama.cpp`."""
    replicas: int = 1
    fp8: bool = False
    """Whether it rounds the weights that it is given."""
    cold: bool = False
    """Without sleep mode: `sleep` stops the process, and `wake("kv_cache")` starts one. Change it while stopped."""
    is_running: bool = True
    """From `start` until `stop`."""
    has_started: bool = True
    """Whether it has ever become ready."""
    is_starting: bool = False
    """Whether a colocated one has been launched and not yet waited for. Until it sleeps, it takes GPU memory."""
    is_awake: bool = False
    """Whether a colocated one is ready, and holds its GPU memory."""
    launch_help: str | None = None
    """For an external server, how to start one that suits."""

    def generate(
        self,
        requests: Iterable[Request],
        on_completion: OnCompletion | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> Iterator[list[Completion]]:
        """The completions of each request, in order. They can be trusted once the iterator has ended.

        A sequence of `requests` is batched as a whole, and any other iterable is read only as there is room.
        `on_completion` is called as each completion ends. A request that a healthy engine will not take raises, or
        with `on_refusal` is reported and gets an empty list.
        """

    def update_weights(self, buckets: Iterable[Bucket]) -> str:
        """Take these weights and return their checksum. No answer comes from any others."""

    def sleep(self) -> None:
        """Give the GPU back, first waiting for a start to end. The weights are dropped."""
        return

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        """Wake the weights, update them, and then wake the KV cache."""
        return

    def start(self, write_config: WriteConfig) -> None:
        """Start or connect without waiting, unless running. `write_config` fills a folder with all but the weights."""
        return

    def poll_ready(self) -> bool:
        """Whether `wait_until_ready` would return or raise at once."""
        return True

    def wait_until_ready(self) -> None:
        """Return when a start has ended."""
        return

    def stop(self) -> None:
        """Return when it is gone. It can be started again."""
        return

    def drop_replica(self, replica: int, error: EngineError) -> None:
        """Go on without a replica whose answers are wrong. Raises `error` if that is not possible."""
        raise error
