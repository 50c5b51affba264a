"""How the trainer and vLLM share a GPU's memory. Everything here is a pure function of sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sft.engine.flags import EngineSize
from sft.model.footprint import GIB, Footprint, Gpu
from sft.model.kv_cache import KvCache
from sft.model.weights import BUCKET_BYTES
from sft.settings.engine import SwapMode

SLEEPING_ENGINE = 3 * GIB
"""What a sleeping vLLM keeps: its CUDA context, kernels and graphs."""
SLEEPING_EAGER_ENGINE = 3 * GIB // 2
_SLACK = GIB
"""For what the allocators cannot give back."""
_MAX_SEQUENCES = 2048
_ENOUGH_SEQUENCES = 256
"""With KV cache for this many sequences at once, more is not worth offloading for."""
_CHEAP_KV_CACHE = 8 * GIB
"""Up to this size, the cache allows for every completion to run to its limit."""
_CPU_KV_CACHE = GIB
_MIN_KV_CACHE = GIB // 4
_BATCHED_TOKENS = 8192
_EAGER_BATCHED_TOKENS = 2048
_CONTEXT_MULTIPLE = 1024
"""vLLM's compile cache is keyed by `max_model_len`, so similar runs should ask for the same one."""
_WARM_MODES: tuple[SwapMode, ...] = ("park_nothing", "park_optimizer", "park_all")
_REASONS = {
    "park_nothing": "the trainer and vLLM both fit, and nothing has to be offloaded",
    "park_optimizer": "vLLM has room only if the optimizer's state is offloaded to RAM",
    "park_all": "vLLM has room only if the weights and the optimizer's state are offloaded to RAM",
    "cold": "training leaves no room for a sleeping vLLM, which is started for each evaluation",
}


@dataclass(frozen=True)
class Workload:
    """What will be asked of an engine at one time. Lengths are of a prompt with its completion, in tokens."""

    longest: int
    context: int
    """The model's."""
    sequences: int = 1
    usual_length: float = 0


@dataclass(frozen=True)
class DoesNotFit:
    message: str
    """With the remedy."""


@dataclass(frozen=True)
class StayAwake:
    """The GPU memory that an engine must leave, if it is not to sleep. Mapping its own again takes most of a swap."""

    training_bytes: int
    """For the trainer, at the peak of a step."""
    sync_bytes: int
    """For a weight sync, beside both sides' weights."""


@dataclass(frozen=True)
class SwapPlan:
    mode: SwapMode
    reason: str
    engine: EngineSize
    bucket_bytes: int = BUCKET_BYTES
    keeps_graphs: bool = False
    """Whether there is room for the trainer's CUDA graphs beside the engine."""
    offload_before_sync: bool = False
    """The two copies of the weights do not fit at once, so they are synced from RAM."""
    wake_bytes: int = 0
    """What the engine takes, once woken, before the trainer has freed anything that it offloads."""
    stay_awake: StayAwake | None = None
    """None if the engine sleeps after each swap."""

    def __str__(self) -> str:
        engine = self.engine
        text = f"Swap: {self.mode}, because {self.reason}. vLLM's KV cache gets {engine.kv_cache_bytes / GIB:.1f} GiB."
        if self.stay_awake:
            text += " It stays awake during training."
        if engine.tensor_parallel_size > 1:
            text += f" Its tensor parallel size is {engine.tensor_parallel_size}."
        if self.offload_before_sync:
            text += " The weights are offloaded before they are synced."
        if engine.enforce_eager:
            text += " vLLM runs without CUDA graphs, to save memory."
        if engine.fp8:
            text += " vLLM serves the weights in FP8, since they do not fit in 16 bits."
        return text


@dataclass(frozen=True)
class _KvCacheNeed:
    """The largest of the workloads, in bytes of KV cache."""

    max_model_len: int
    sequences: int
    per_sequence: int
    least: int
    most: int

    @classmethod
    def of(cls, workloads: Sequence[Workload], cache: KvCache, on_gpu: bool) -> "_KvCacheNeed":
        longest = max(workload.longest for workload in workloads)
        max_model_len = min(longest + -longest % _CONTEXT_MULTIPLE, max(workload.context for workload in workloads))
        sequences = min(max(workload.sequences for workload in workloads), _MAX_SEQUENCES)
        per_sequence = cache.usual(max(workload.usual_length for workload in workloads))
        least = max(cache.least(max_model_len, _BATCHED_TOKENS if on_gpu else max_model_len), _MIN_KV_CACHE)
        most = max(least, per_sequence * sequences, min(_CHEAP_KV_CACHE, cache.most(longest) * sequences))
        return cls(max_model_len, sequences, per_sequence, least, most)


@dataclass(frozen=True)
class _Candidate:
    mode: SwapMode
    min_kv_cache: int
    """The least that makes this candidate worth taking."""
    graph_bytes: int = 0
    enforce_eager: bool = False
    offload_before_sync: bool = False
    fp8: bool = False

    def engine_weights(self, model: Footprint) -> int:
        return model.engine_weights_fp8 if self.fp8 else model.engine_weights


def plan_swap(
    wanted: Literal["auto"] | SwapMode,
    model: Footprint,
    workloads: Sequence[Workload],
    gpu: Gpu | None,
    training_peak: int,
    graph_bytes: int = 0,
    can_sync_offloaded: bool = True,
    tensor_parallel_size: int = 1,
) -> SwapPlan | DoesNotFit:
    """The first candidate that fits. `graph_bytes` is what the trainer's CUDA graphs would keep on the GPU."""
    model = model.per_tp_rank(tensor_parallel_size)
    need = _KvCacheNeed.of(workloads, model.kv_cache, gpu is not None)
    if gpu is None:
        size = replace(_size_on_cpu(need, model.kv_cache), tensor_parallel_size=tensor_parallel_size)
        return SwapPlan("park_nothing" if wanted == "auto" else wanted, "there is no GPU to share", size)
    shortfall = gpu.total
    for candidate in _candidates(wanted, need, graph_bytes, can_sync_offloaded):
        spare = _spare_bytes(candidate, model, gpu, training_peak)
        size = replace(_size_on_gpu(candidate, model, need, gpu, spare), tensor_parallel_size=tensor_parallel_size)
        if spare >= 0 and size.kv_cache_bytes >= candidate.min_kv_cache:
            reason = _REASONS[candidate.mode] if wanted == "auto" else "--swap says so"
            return _make_plan(candidate, reason, model, size, spare)
        shortfall = min(shortfall, max(-spare, candidate.min_kv_cache - size.kv_cache_bytes))
    if wanted not in ("auto", "cold"):
        remedy = "Leave out --swap"
    elif shortfall < need.least - _MIN_KV_CACHE:
        remedy = "Lower --max_new_tokens"
    else:
        remedy = "Take a smaller model"
    return DoesNotFit(
        f"vLLM needs {max(shortfall / GIB, 0.1):.1f} GiB more than the {gpu.available / GIB:.1f} GiB that this GPU has "
        f"free. {remedy}, free the GPU, or use --engine transformers."
    )


def plan_beside_step(model: Footprint, workloads: Sequence[Workload], gpu: Gpu, training_peak: int) -> SwapPlan | None:
    """For an engine that is awake while the trainer takes a step. None if there is no room for one."""
    sync_bytes = _sync_bytes(_Candidate("park_nothing", 0), model) + BUCKET_BYTES
    # All of a step's memory stays on the GPU, as that of its CUDA graphs does.
    staying = training_peak - model.weights - model.optimizer + sync_bytes - _SLACK
    fit = plan_swap("park_nothing", model, workloads, gpu, training_peak, graph_bytes=staying)
    if isinstance(fit, DoesNotFit) or not fit.keeps_graphs:
        return None
    bucket_bytes = BUCKET_BYTES * (1 if model.adapters else 2)  # Merged weights take memory of their own.
    return replace(fit, bucket_bytes=bucket_bytes, stay_awake=StayAwake(training_peak, sync_bytes))


def size_dedicated(
    model: Footprint, workloads: Sequence[Workload], gpu: Gpu | None, tensor_parallel_size: int
) -> EngineSize | DoesNotFit:
    """For an engine that has all the free memory of its GPUs, each like `gpu`, less what a sync takes."""
    engine_only = replace(model, weights=0, optimizer=0, adapters=0, layer_experts=0)
    plan = plan_swap("park_nothing", engine_only, workloads, gpu, 0, tensor_parallel_size=tensor_parallel_size)
    if isinstance(plan, SwapPlan):
        return plan.engine
    assert gpu
    return DoesNotFit(
        f"vLLM's {model.engine_weights / GIB:.1f} GiB of weights and its cache do not fit in {tensor_parallel_size} x "
        f"{gpu.available / GIB:.1f} GiB. Use more GPUs, free them, or lower --max_new_tokens."
    )


def expert_sync_bytes(model: Footprint) -> int:
    """What a sync holds of a layer's experts, beside both sides' weights.

    The trainer has the layer that it unfuses and the one before, and two more copies while it merges an adapter.
    vLLM's layer-wise reload has the tensors that came, the layer that it builds of them, and that layer repacked.
    """
    return (7 if model.adapters else 5) * model.layer_experts


def _candidates(wanted: str, need: _KvCacheNeed, graph_bytes: int, can_sync_offloaded: bool) -> Iterator[_Candidate]:
    """From the fastest to the smallest. FP8 can change the score, so it comes last of all."""
    enough = max(need.least, need.per_sequence * min(need.sequences, _ENOUGH_SEQUENCES))
    useful = max(need.least, min(enough, _CHEAP_KV_CACHE))
    modes = [mode for mode in _WARM_MODES if wanted in ("auto", mode)]
    for kept in dict.fromkeys([graph_bytes, 0]):
        for mode in modes:
            yield _Candidate(mode, useful if mode == modes[-1] else enough, kept)
    fp8_choices = (False, True) if wanted in ("auto", "park_all", "cold") else (False,)
    for fp8 in fp8_choices:
        if modes:
            yield _Candidate(modes[-1], need.least, enforce_eager=True, fp8=fp8)
        if "park_all" in modes and can_sync_offloaded:
            yield _Candidate("park_all", need.least, enforce_eager=True, offload_before_sync=True, fp8=fp8)
        if wanted in ("auto", "cold"):
            yield _Candidate("cold", need.least, enforce_eager=True, fp8=fp8)


def _spare_bytes(candidate: _Candidate, model: Footprint, gpu: Gpu, training_peak: int) -> int:
    """What stays free at the tighter of two moments: the weight sync, and a step beside the sleeping engine."""
    asleep = SLEEPING_EAGER_ENGINE if candidate.enforce_eager else SLEEPING_ENGINE
    offloaded = candidate.offload_before_sync or candidate.mode == "cold"
    trainer = candidate.graph_bytes + (model.adapters if offloaded else model.weights + model.optimizer)
    in_sync = gpu.available - trainer - asleep - candidate.engine_weights(model) - _sync_bytes(candidate, model)
    if candidate.mode == "cold":
        return in_sync
    return min(in_sync, gpu.available - asleep - training_peak)


def _sync_bytes(candidate: _Candidate, model: Footprint) -> int:
    """What a weight sync holds beside both sides' weights, with its slack."""
    if candidate.fp8 and candidate.offload_before_sync:
        # The embeddings come from RAM, and the engine builds them once. An MLP's matrix, which is about 0.27 of a
        # layer, is held four times to merge it, once and a half to stage it, and five times to quantize it.
        matrix = int(0.27 * 2 * (model.engine_weights - model.engine_weights_fp8) / model.layers)
        staged = 3 * matrix // 2
        return staged + max(model.largest_tensor, 9 * matrix) + expert_sync_bytes(model) + _SLACK // 2
    copies = 3 if candidate.fp8 else 1  # To quantize a tensor, the engine holds it twice more.
    return copies * max(model.largest_tensor, BUCKET_BYTES) + expert_sync_bytes(model) + _SLACK


def _size_on_gpu(candidate: _Candidate, model: Footprint, need: _KvCacheNeed, gpu: Gpu, spare: int) -> EngineSize:
    """The largest engine that there is room for while it generates."""
    asleep = SLEEPING_EAGER_ENGINE if candidate.enforce_eager else SLEEPING_ENGINE
    batched_tokens = _EAGER_BATCHED_TOKENS if candidate.enforce_eager else _BATCHED_TOKENS
    batched_tokens = max(batched_tokens, model.kv_cache.min_batched_tokens)
    engine = asleep + candidate.engine_weights(model) + model.activations.in_engine(batched_tokens)
    staying = {"park_nothing": model.weights + model.optimizer, "park_optimizer": model.weights}
    trainer = candidate.graph_bytes + staying.get(candidate.mode, model.adapters)
    # Offloaded before the sync, the trainer leaves nothing in torch's blocks.
    room = gpu.available - trainer - engine - (1 if candidate.offload_before_sync else 2) * _SLACK
    sequences = max(1, min(need.sequences, 2 * room // max(1, need.per_sequence), room // (128 * model.vocab_size)))
    kv_cache = min(need.most, room - _sampling_bytes(sequences, model))
    if candidate.mode == "cold":  # Without sleep mode, the cache is already there during the weight sync.
        kv_cache = min(kv_cache, spare)
    return EngineSize(
        max_model_len=need.max_model_len,
        max_num_seqs=min(sequences, model.kv_cache.max_sequences(kv_cache) or sequences),
        max_num_batched_tokens=batched_tokens,
        kv_cache_bytes=kv_cache,
        gpu_memory_utilization=(engine + kv_cache) / gpu.total,
        enforce_eager=candidate.enforce_eager,
        fp8=candidate.fp8,
    )


def _size_on_cpu(need: _KvCacheNeed, cache: KvCache) -> EngineSize:
    kv_cache = max(need.least, min(need.most, _CPU_KV_CACHE))
    return EngineSize(
        max_model_len=need.max_model_len,
        max_num_seqs=min(need.sequences, 64, cache.max_sequences(kv_cache) or 64),
        max_num_batched_tokens=max(need.max_model_len, _EAGER_BATCHED_TOKENS, cache.min_batched_tokens),
        kv_cache_bytes=kv_cache,
        gpu_memory_utilization=None,
    )


def _make_plan(candidate: _Candidate, reason: str, model: Footprint, size: EngineSize, spare: int) -> SwapPlan:
    # Each bucket costs a round trip, so they grow where there is room for one, its staging copy and a merge.
    bucket = min(BUCKET_BYTES + spare // 4, 2 * GIB)
    if candidate.offload_before_sync:
        bucket = BUCKET_BYTES // (8 if candidate.fp8 else 2)
    beside_weights = model.largest_tensor + expert_sync_bytes(model) + bucket + _SLACK
    if candidate.mode == "park_nothing":
        beside_weights = max(beside_weights, size.kv_cache_bytes + _sampling_bytes(size.max_num_seqs, model))
    return SwapPlan(
        candidate.mode,
        reason,
        size,
        bucket_bytes=bucket,
        keeps_graphs=candidate.graph_bytes > 0,
        offload_before_sync=candidate.offload_before_sync,
        wake_bytes=candidate.engine_weights(model) + beside_weights,
    )


def _sampling_bytes(sequences: int, model: Footprint) -> int:
    return 32 * sequences * model.vocab_size
