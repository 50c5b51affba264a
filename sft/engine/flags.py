"""The flags that `vllm serve` is started with."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig

from sft.data.vision import PROCESSOR_FILES

MODEL_NAME = "sft"
WORKER_EXTENSION = "sft_inside.worker.Extension"
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
"""vLLM's own list has 51 batch sizes, and it captures two CUDA graphs for each as it starts."""
_LARGE_GRAPH_SIZES = (640, 768, 896, 1024, 1280, 1536)
"""Without torch.compile, even batches as large as these wait for their kernel launches."""
MANY_TOKENS = 20_000_000
"""From this many in all of an engine's prompts and answers, the speed of its answers counts more than its start."""
BATCHED_TOKENS = 16_384
OFFLINE_FLAGS = (
    *("--generation-config", "vllm"),  # Otherwise the model's sampling defaults apply even to greedy requests.
    *("--stream-interval", "64"),
    *("--max-num-batched-tokens", str(BATCHED_TOKENS)),
    "--disable-uvicorn-access-log",
)
"""For offline generation by a vLLM that loads the model itself."""


@dataclass(frozen=True)
class EngineSize:
    max_model_len: int
    """Tokens in the longest prompt and answer."""
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_bytes: int
    gpu_memory_utilization: float | None
    """The share of the GPU that must be free for the engine to start. None without a GPU."""
    enforce_eager: bool = False
    """Without compiled code and CUDA graphs, which stay on the GPU while it sleeps."""
    fp8: bool = False
    """It rounds the weights of its linear layers to FP8 as it takes them."""
    tensor_parallel_size: int = 1
    """`kv_cache_bytes` and `gpu_memory_utilization` are for each of its GPUs."""
    compiles: bool = True
    """Without torch.compile it starts sooner, and answers a little more slowly. It still decodes by CUDA graphs."""


def serve_flags(size: EngineSize, dtype: str, remote_code: bool, user: Sequence[str]) -> list[str]:
    """For a vLLM whose weights come from the trainer.

    The last mention of a flag wins, so the user's flags override our tuning and nothing that comes after it.
    """
    flags = []
    user_sets_graphs = any("cudagraph" in word or word == "--enforce-eager" for word in user)
    user_sets_compilation = any(re.match(r"-cc|-O|--compilation.config|--optimization.level", word) for word in user)
    if size.gpu_memory_utilization and not size.enforce_eager and not user_sets_graphs:
        if size.compiles or user_sets_compilation:
            flags += ["--cudagraph-capture-sizes", *map(str, GRAPH_SIZES)]
        else:
            flags += ["--cudagraph-capture-sizes", *map(str, _decode_graph_sizes(size.max_num_seqs))]
            flags += ["-cc.mode=none", "-cc.cudagraph_mode=FULL_DECODE_ONLY"]
    flags += [
        *("--max-num-seqs", str(size.max_num_seqs)),
        *("--max-num-batched-tokens", str(size.max_num_batched_tokens)),
        # Given a size, vLLM skips the profiling that fails when another process takes or frees GPU memory.
        *("--kv-cache-memory-bytes", str(size.kv_cache_bytes)),
        *("--stream-interval", "64"),
        *user,
        *("--served-model-name", MODEL_NAME),
        *("--worker-extension-cls", WORKER_EXTENSION),
        *("--load-format", "dummy"),  # Every weight comes from the trainer, those of step 0 too.
        *("--generation-config", "vllm"),  # Otherwise the model's sampling defaults apply even to greedy requests.
        *("--logprobs-mode", "processed_logprobs"),  # Those that were sampled from: after the temperature.
        *("--dtype", dtype),
        *("--max-model-len", str(size.max_model_len)),
    ]
    if size.gpu_memory_utilization:
        flags += ["--gpu-memory-utilization", f"{size.gpu_memory_utilization:.3f}"]
    if size.fp8:
        flags += ["--quantization", "fp8"]
    if size.tensor_parallel_size > 1:
        flags += ["--tensor-parallel-size", str(size.tensor_parallel_size)]
    if size.enforce_eager and "--enforce-eager" not in user:
        flags.append("--enforce-eager")
    if remote_code:
        flags.append("--trust-remote-code")
    # Periodic statistics in the log would be taken for progress.
    return [*flags, "--disable-uvicorn-access-log", "--disable-log-stats"]


def _decode_graph_sizes(max_num_seqs: int) -> list[int]:
    """vLLM drops any size above `max_num_seqs`, so that is a size too, unless it is larger than them all."""
    return sorted({*GRAPH_SIZES, *(min(size, max_num_seqs) for size in _LARGE_GRAPH_SIZES)})


def rope_flags(config: PreTrainedConfig, size: EngineSize) -> tuple[str, ...]:
    """vLLM keeps RoPE's angles for the model's whole context, and copies them to RAM and back at every sleep.

    Where they do not depend on the context's length, it is told of a shorter one.
    """
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    length = max(size.max_model_len, size.max_num_batched_tokens)  # It warms up on a whole batch of tokens.
    is_shorter = length < getattr(config, "max_position_embeddings", 0)
    if rope_type not in ("default", "llama3") or not is_shorter:
        return ()
    return "--hf-overrides", json.dumps({"max_position_embeddings": length})


def image_flags(model: Path) -> list[str]:
    """The further flags for a vision-language model, and none for any other."""
    if not any((model / name).exists() for name in PROCESSOR_FILES):
        return []
    return [
        *("--limit-mm-per-prompt", '{"video": 0}'),  # Otherwise it profiles the longest possible video as it starts.
        *("--mm-processor-cache-gb", "0"),  # It would hold gigabytes of pixels, and lose them at each sleep.
        "--trust-request-chat-template",
    ]
