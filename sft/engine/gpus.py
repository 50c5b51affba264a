"""vLLM's tensor-parallel size, the GPUs of each replica, and the sequences that they have room for."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import torch

from sft.errors import InputError
from sft.model.footprint import GIB
from sft.model.kv_cache import KvCache, is_recurrent, layer_types
from sft.settings.engine import GpuSettings

logger = logging.getLogger(__name__)

_MAX_WEIGHTS_FRACTION = 0.75
"""The rest of a GPU is for the KV cache, activations and CUDA graphs."""
_OUTSIDE_KV_CACHE = 8 * GIB
"""What a vLLM that sizes its own cache keeps back, at most, for activations, logits and CUDA graphs."""


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def first_gpus(count: int) -> Sequence[int]:
    """The indices of the GPUs that `--gpus` asks for. Empty on a machine that has none."""
    visible = visible_gpus()
    if 0 < visible < count:
        raise InputError(
            f"--gpus {count} is more than the {visible} visible here. Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    return range(min(count, visible))


def warn_of_idle_gpus(settings: GpuSettings) -> None:
    if settings.gpus > 1 or (settings.tensor_parallel or 1) > 1:
        logger.warning("--gpus and --tensor_parallel do nothing here, because transformers answers and vLLM does not.")


def gpu_bytes(gpus: Sequence[int]) -> int | None:
    """The memory of the smallest of these."""
    return min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=None)


def choose_tp_size(wanted: int | None, gpus: int, config: Any, weight_bytes: int, memory: int | None) -> int:
    """`wanted`, if that can work. Otherwise the fewest GPUs that hold the weights, or failing that the most.

    `memory` is one GPU's, and None without one.
    """
    heads, kv_heads = attention_heads(config)
    valid = valid_tp_sizes(gpus, config)
    if wanted is None:
        fitting = (size for size in valid if memory is None or weight_bytes / size <= _MAX_WEIGHTS_FRACTION * memory)
        return next(fitting, valid[-1])
    choices = " or ".join(map(str, valid))
    if gpus % wanted:
        raise InputError(f"--tensor_parallel {wanted} does not divide --gpus {gpus}. Change --gpus, or use {choices}.")
    if wanted not in valid:
        raise InputError(
            f"--tensor_parallel {wanted} cannot split this model's {heads} attention heads and {kv_heads} key heads "
            f"evenly. Use {choices}."
        )
    return wanted


def valid_tp_sizes(gpus: int, config: Any) -> list[int]:
    heads, kv_heads = attention_heads(config)
    sizes = [size for size in range(1, gpus + 1) if not gpus % size]
    return [size for size in sizes if not heads % size and not max(kv_heads, size) % min(kv_heads, size)]


def attention_heads(config: Any) -> tuple[int, int]:
    """The query heads and the KV heads. vLLM divides the KV heads among GPUs, or replicates them."""
    text = copy.copy(config.get_text_config())
    text.allow_global_per_layer_attribute_access = True
    heads = getattr(text, "num_attention_heads", None) or 0
    return heads, getattr(text, "num_key_value_heads", None) or heads or 1


def replica_gpus(gpus: Sequence[int], count: int, tp_size: int) -> list[Sequence[int]]:
    """Each replica's GPUs, out of `count`. Neighbouring GPUs are the likeliest to share NVLink."""
    return [gpus[start : start + tp_size] for start in range(0, count, tp_size)]


def max_num_seqs_flags(config: Any, weight_bytes: int, tp_size: int, memory: int | None) -> list[str]:
    """For a vLLM that sizes its own cache. It does not start if its default is more sequences than have a state."""
    if memory is None or not any(map(is_recurrent, layer_types(config.get_text_config()))):
        return []
    room = int(0.9 * memory) - weight_bytes // tp_size
    cache_bytes = max(room - _OUTSIDE_KV_CACHE, room // 4)
    sequences = KvCache.of(config, torch.bfloat16.itemsize).per_tp_rank(tp_size).max_sequences(cache_bytes)
    default = 1024 if memory >= 70 * GIB else 256
    return ["--max-num-seqs", str(min(sequences or default, default))]
