"""How the trainer and the engine share the GPU."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sft.data.examples import Exam
from sft.engine.flags import EngineSize
from sft.errors import InputError
from sft.settings.engine import SwapMode
from sft.training.weights import BUCKET_BYTES

GIB = 1 << 30
ENGINE_ASLEEP = 3 * GIB
"""What a sleeping vLLM keeps: its CUDA context, kernels and graphs."""
HAND_OVER = 2 * GIB
"""The buckets in flight, and slack for what the allocators cannot give back."""
_MOST_SEQUENCES = 2048
_ENOUGH_SEQUENCES = 256
"""With cache for this many answers at once, more is not worth parking for."""
_BATCHED_TOKENS = 8192
_CHEAP_CACHE = 8 * GIB
"""Up to this size the cache allows for every answer to run to its limit."""
_CPU_CACHE = GIB
_SMALLEST_CACHE = GIB // 4
_REASONS = {
    "park_nothing": "the trainer and the engine both fit",
    "park_optimizer": "the engine's cache needs the optimizer's room",
    "park_all": "the engine's cache needs all the room there is",
    "cold": "training leaves no room for a sleeping engine",
}


@dataclass(frozen=True)
class Footprint:
    """What a model takes, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    engine_weights: int
    cache_per_token: int
    layer_per_token: int
    """The activations that one layer keeps for its backward pass."""
    hidden_per_token: int
    layers: int
    vocabulary: int

    @classmethod
    def of(cls, model: Any, optim: str | None, engine_itemsize: int, quantized: bool = False) -> "Footprint":
        """`optim` is None for a model that is not trained. `quantized` is for one yet to be loaded in 4 bits."""
        config, itemsize = copy.copy(model.config.get_text_config()), model.dtype.itemsize
        config.allow_global_per_layer_attribute_access = True  # Where layers differ, the usual one will do.
        hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or hidden // heads
        key_width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
        mlp = getattr(config, "intermediate_size", None)
        mlp = max(mlp) if isinstance(mlp, list) else mlp or 4 * hidden
        trained = [p for p in model.parameters() if p.requires_grad and optim]
        gradients = sum(p.nbytes for p in trained)
        if optim and "8bit" in optim:  # Trainer keeps the embeddings' state in 32 bits.
            embeddings = sum(p.numel() for p in model.get_input_embeddings().parameters() if p.requires_grad)
            optimizer = int(2.04 * sum(p.numel() for p in trained)) + 6 * embeddings
        else:
            optimizer = 2 * gradients
        layers = [p for name, p in model.named_parameters() if quantized and name.endswith("base_layer.weight")]
        count = sum(getattr(getattr(p, "quant_state", None), "shape", p.shape).numel() for p in model.parameters())
        return cls(
            weights=sum(p.nbytes for p in model.parameters()) - sum(p.nbytes - int(0.52 * p.numel()) for p in layers),
            gradients=gradients,
            optimizer=optimizer,
            engine_weights=count * engine_itemsize,
            cache_per_token=2 * config.num_hidden_layers * key_width * engine_itemsize,
            layer_per_token=(10 * hidden + 6 * heads * head_size + 6 * key_width + 4 * mlp) * itemsize,
            hidden_per_token=hidden * itemsize,
            layers=config.num_hidden_layers,
            vocabulary=config.vocab_size,
        )

    def training(self, tokens: int, checkpointing: bool) -> int:
        """The peak of a step whose forward pass holds `tokens`."""
        kept = self.hidden_per_token if checkpointing else self.layer_per_token
        activations = tokens * (self.layers * kept + self.layer_per_token)
        return self.weights + self.gradients + self.optimizer + activations + 2 * GIB


@dataclass(frozen=True)
class Gpu:
    total: int
    ours: int
    """What is free, and what this process's tensors already take."""


@dataclass(frozen=True)
class Plan:
    mode: SwapMode
    reason: str
    engine: EngineSize
    bucket_bytes: int = BUCKET_BYTES
    keeps_graphs: bool = False
    """Whether the weights stay where they are, with room for the trainer's CUDA graphs beside the engine."""

    def __str__(self) -> str:
        return f"Swap: {self.mode}, because {self.reason}. vLLM's cache gets {self.engine.cache_bytes / GIB:.1f} GiB."


def plan_swap(
    wanted: Literal["auto"] | SwapMode,
    model: Footprint,
    exam: Exam,
    gpu: Gpu | None,
    training_peak: int,
    graphs: int = 0,
) -> Plan:
    """Park the least that leaves the engine a useful cache. `graphs` is what CUDA graphs would keep on the GPU."""
    prompts = [len(prompt) for prompt in exam.prompts]
    longest = max(p + limit for p, limit in zip(prompts, exam.limits, strict=True))
    # An untrained model talks for longer than its references.
    usual = [
        p + min(2 * r, limit) + 16 for p, r, limit in zip(prompts, exam.reference_lengths, exam.limits, strict=True)
    ]
    row = model.cache_per_token * sum(usual) // len(usual)
    least = max(model.cache_per_token * (longest + 256), _SMALLEST_CACHE)
    at_once = min(len(usual), _MOST_SEQUENCES)
    most = max(least, row * at_once, min(_CHEAP_CACHE, model.cache_per_token * (longest + 16) * at_once))
    enough = max(least, row * min(len(usual), _ENOUGH_SEQUENCES))

    if gpu is None:
        size = EngineSize(longest, min(len(usual), 64), max(longest, 2048), max(least, min(most, _CPU_CACHE)), None)
        return Plan("park_nothing" if wanted == "auto" else wanted, "there is no GPU to share", size)

    def fit(mode: SwapMode, kept: int = 0) -> EngineSize:
        staying = {"park_nothing": model.weights + model.optimizer, "park_optimizer": model.weights}.get(mode, 0)
        fixed = model.engine_weights + ENGINE_ASLEEP + _BATCHED_TOKENS * model.layer_per_token // 2
        room = gpu.ours - kept - staying - fixed - HAND_OVER
        sequences = max(1, min(len(usual), _MOST_SEQUENCES, 2 * room // row, room // (128 * model.vocabulary)))
        sampling = 32 * sequences * model.vocabulary
        cache = min(most, room - sampling)
        return EngineSize(longest, sequences, _BATCHED_TOKENS, cache, (fixed + cache) / gpu.total)

    # The warm swap has both copies of the weights on the GPU for a moment.
    both_copies = model.weights + model.optimizer + model.engine_weights + ENGINE_ASLEEP + HAND_OVER
    # Each bucket costs a round trip, so they grow where there is room for one, its staging copy and a merge.
    bucket = min(max(BUCKET_BYTES, (gpu.ours - both_copies - graphs) // 4), 2 * GIB)
    mode: SwapMode
    for mode in ("park_nothing", "park_optimizer") if graphs and both_copies + graphs <= gpu.ours else ():
        if wanted in ("auto", mode) and (size := fit(mode, graphs)).cache_bytes >= enough:
            return Plan(mode, _REASONS[mode] if wanted == "auto" else "--swap says so", size, bucket, keeps_graphs=True)
    if wanted != "auto":
        mode = wanted
    elif max(training_peak + ENGINE_ASLEEP, both_copies) > gpu.ours:
        mode = "cold"
    elif fit("park_nothing").cache_bytes >= enough:
        mode = "park_nothing"
    else:
        mode = "park_optimizer" if fit("park_optimizer").cache_bytes >= enough else "park_all"
    size = fit(mode)
    if size.cache_bytes < least:
        remedy = "Lower --max_new_tokens" if mode in ("park_all", "cold") else "Use --swap park_all"
        raise InputError(
            f"vLLM needs {(least - size.cache_bytes) / GIB:.1f} GiB more than the {gpu.ours / GIB:.1f} GiB that "
            f"this GPU has free. {remedy}, free the GPU, or use --engine transformers."
        )
    return Plan(mode, _REASONS[mode] if wanted == "auto" else "--swap says so", size, bucket)


def measure_gpu(device: Any) -> Gpu | None:
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return Gpu(total, free + torch.cuda.memory_reserved(device))
