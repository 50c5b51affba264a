"""The memory plan: how a run is carried out on given hardware. What it computes is the same under every plan.

Everything here is a pure function of sizes, so the plan is known before any weights load.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import numpy as np

from sft.engine.flags import GRAPH_SIZES
from sft.errors import InputError
from sft.model.footprint import GIB, Footprint, Gpu
from sft.sampling.plan import (
    SLEEPING_EAGER_ENGINE,
    SLEEPING_ENGINE,
    DoesNotFit,
    SwapPlan,
    Workload,
    expert_sync_bytes,
    plan_swap,
)
from sft.settings.engine import SwapMode
from sft.training.step.graphs import GRAPH_LENGTH_MULTIPLE, MAX_GRAPH_TOKENS

EngineKind = Literal["colocated", "remote", "transformers"]

_MAX_GPU_TOKENS = 8192
"""A longer micro-batch is no faster."""
_MIN_HALVED_TOKENS = 1024
_MAX_CPU_TOKENS = 512
_LAUNCH_BOUND_FLOPS = 4e12
"""A GPU does so many for one layer in about the time that Python takes to launch that layer's kernels."""
_WORTH_ACTIVATIONS = 3 * GIB // 2
"""Where optimizer state is in RAM, so much more of it goes there for the sake of larger micro-batches."""
_WEIGHT_SYNC_BYTES = 4 * GIB
PINNED_PADDING = 16 << 20
"""For the alignment of the tensors in pinned memory."""


@dataclass(frozen=True)
class Hardware:
    gpu: Gpu | None
    """The smallest of all ranks' GPUs."""
    bf16: bool = True
    world_size: int = 1
    ram_per_snapshot: int = 0
    """The largest checkpoint that the main rank can copy to RAM, beside what the ranks offload."""


@dataclass(frozen=True)
class PlanOptions:
    """What the flags and the model leave open to the plan."""

    batch_size: int
    engine: EngineKind = "colocated"
    swap: Literal["auto"] | SwapMode = "auto"
    sharding: tuple[bool, ...] = (False,)
    """Whether to shard the model, in the order to try."""
    tensor_parallel_sizes: tuple[int, ...] = (1,)
    """In rising order."""
    activation_checkpointing: bool | None = None
    why_not_packed: str | None = None
    allow_graphs: bool = True
    suits_long_graphs: bool = False
    """Whether the model's step is known not to wait for the GPU. That of others may turn out to, once it runs."""
    adapter: bool = False
    random_batches: bool = True
    """Whether a step's lengths are an even draw from those given. Rollouts are shorter, and rows may be weighted."""
    max_tokens: int = _MAX_GPU_TOKENS
    """In a micro-batch on a GPU, unless one row has more."""

    def for_graphs(self) -> "PlanOptions":
        return replace(self, max_tokens=MAX_GRAPH_TOKENS)


@dataclass(frozen=True)
class StepPlan:
    micro_batch_size: int
    """The rows that TRL takes at once, over all ranks."""
    peak: int
    activation_checkpointing: bool = False
    max_tokens: int | None = None
    """In one packed micro-batch. None for padded micro-batches."""
    why_not_packed: str | None = None
    least_usual_tokens: int = 0
    """Few micro-batches are shorter, so such lengths get fewer CUDA graphs. With 0, each gets one."""

    def __str__(self) -> str:
        recomputed = ", with activation checkpointing" if self.activation_checkpointing else ""
        if self.max_tokens:
            return f"padding-free, up to {self.max_tokens} tokens per micro-batch{recomputed}"
        return (
            f"padded, {self.micro_batch_size} rows per micro-batch{recomputed}; "
            f"not padding-free, because {self.why_not_packed}"
        )


@dataclass(frozen=True)
class TrainPlan:
    footprint: Footprint
    """On one GPU."""
    step: StepPlan
    swap: SwapPlan | None
    """None unless vLLM is colocated."""
    cuda_graphs: bool
    sharded: bool
    world_size: int
    saves_in_background: bool
    remote: bool
    loads_beside_engine: bool
    """Whether there is room to load the model and compile its step while vLLM starts."""
    trl_step: StepPlan
    """For when the padding-free step fails its trial."""
    optimizer_in_ram: int = 0
    """The bytes of its state that never come to the GPU, and are not in `footprint`."""

    def without_packing(self, reason: str) -> "TrainPlan":
        return replace(self.with_sleep(), step=replace(self.trl_step, why_not_packed=reason), cuda_graphs=False)

    def with_sleep(self) -> "TrainPlan":
        """The engine sleeps after each swap, even if it has room to stay awake."""
        return replace(self, swap=self.swap and replace(self.swap, stay_awake=None))

    @property
    def offloaded_bytes(self) -> int:
        if self.swap is None or self.swap.mode == "park_nothing":
            return 0
        if self.swap.mode == "park_optimizer":
            return self.footprint.optimizer
        return self.footprint.weights + self.footprint.optimizer

    @property
    def pinned_bytes(self) -> int:
        size = self.offloaded_bytes
        if self.saves_in_background:
            size += self.footprint.weights + self.footprint.optimizer
        return size + PINNED_PADDING if size else 0

    def describe_step(self, optimizer: str) -> str:
        text = f"{self.step}{', replayed as CUDA graphs' if self.cuda_graphs else ''}. Optimizer: {optimizer}."
        if self.optimizer_in_ram:
            text += f" {self.optimizer_in_ram / GIB:.1f} GiB of its state is offloaded to RAM, which slows each step."
        if self.world_size > 1:
            held = "a shard of the model (FSDP2)" if self.sharded else "a copy of the model"
            text += f" {self.world_size} ranks share each step's rows, and each holds {held}."
        return text

    def describe(self, optimizer: str) -> str:
        sizes = self.footprint
        engine = "vLLM is not on the trainer's GPU" if self.remote else "transformers answers in the trainer's process"
        return (
            f"Memory, estimated: weights {sizes.weights / GIB:.1f} GiB, gradients {sizes.gradients / GIB:.1f}, "
            f"optimizer {sizes.optimizer / GIB:.1f}; a step's peak {self.step.peak / GIB:.1f}.\n"
            f"Step: {self.describe_step(optimizer)}\n"
            f"{self.swap or f'Swap: none, because {engine}.'}"
        )


def plan(
    model: Footprint, hardware: Hardware, lengths: Sequence[int], workloads: Sequence[Workload], options: PlanOptions
) -> TrainPlan:
    """The fastest plan that fits. `lengths` are those of the training rows, or of the packs, in tokens."""
    for sharded in options.sharding:
        result = _plan_layout(sharded, model, hardware, lengths, workloads, options)
        if isinstance(result, DoesNotFit):
            continue
        if options.suits_long_graphs and _is_launch_bound(result, options):
            smaller = _plan_layout(sharded, model, hardware, lengths, workloads, options.for_graphs())
            if isinstance(smaller, TrainPlan) and smaller.cuda_graphs and _swaps_as_well(smaller, result, workloads):
                return smaller
        return result
    assert isinstance(result, DoesNotFit)
    if False in options.sharding and (chosen := _plan_optimizer_in_ram(model, hardware, lengths, workloads, options)):
        return chosen
    raise InputError(result.message)


def _is_launch_bound(chosen: TrainPlan, options: PlanOptions) -> bool:
    """Whether its micro-batches are too long for CUDA graphs, and yet too short to keep the GPU busy."""
    tokens, model = chosen.step.max_tokens or 0, chosen.footprint
    flops_per_token = (4 if options.adapter else 6) * model.engine_weights / 2 / model.layers
    return tokens > MAX_GRAPH_TOKENS and tokens * flops_per_token < _LAUNCH_BOUND_FLOPS


def _swaps_as_well(graphed: TrainPlan, usual: TrainPlan, workloads: Sequence[Workload]) -> bool:
    """Graphs keep their memory during a swap. That must not offload more, nor keep vLLM from its largest batch."""
    if graphed.swap is None or usual.swap is None:
        return True
    per_sequence = usual.footprint.kv_cache.usual(max(workload.usual_length for workload in workloads))
    enough = min(usual.swap.engine.kv_cache_bytes, max(GRAPH_SIZES) * per_sequence)
    return graphed.offloaded_bytes <= usual.offloaded_bytes and graphed.swap.engine.kv_cache_bytes >= enough


def _plan_optimizer_in_ram(
    model: Footprint, hardware: Hardware, lengths: Sequence[int], workloads: Sequence[Workload], options: PlanOptions
) -> TrainPlan | None:
    """The last resort. All that is in RAM crosses the bus twice in each step, so it is as little as can be."""
    if options.activation_checkpointing is None:
        options = replace(options, activation_checkpointing=True)
    peaks = [step.peak for step in _step_candidates(model, hardware, lengths, options, options.why_not_packed)]
    if hardware.gpu is None or min(peaks) <= hardware.gpu.available:
        return None
    roomy = max(peak for peak in peaks if peak <= min(peaks) + _WORTH_ACTIVATIONS)
    engine = SLEEPING_EAGER_ENGINE if options.engine == "colocated" else 0
    in_ram = min(roomy + engine - hardware.gpu.available, model.optimizer_for_ram)
    # A snapshot would take the RAM a second time, so there is none.
    on_gpu, hardware = replace(model, optimizer=model.optimizer - in_ram), replace(hardware, ram_per_snapshot=0)
    result = _plan_layout(False, on_gpu, hardware, lengths, workloads, options)
    return replace(result, optimizer_in_ram=in_ram) if isinstance(result, TrainPlan) else None


def _plan_layout(
    sharded: bool,
    unsharded: Footprint,
    hardware: Hardware,
    lengths: Sequence[int],
    workloads: Sequence[Workload],
    options: PlanOptions,
) -> TrainPlan | DoesNotFit:
    model = unsharded.per_shard(hardware.world_size) if sharded else unsharded
    why_not_packed = "the model is sharded" if sharded else options.why_not_packed
    step = _plan_step(model, hardware, lengths, options, why_not_packed)
    if isinstance(step, DoesNotFit):
        return step
    gpu, swap = hardware.gpu, None
    graphs = (
        gpu is not None
        and hardware.bf16
        and options.allow_graphs
        and 0 < (step.max_tokens or 0) <= MAX_GRAPH_TOKENS
        and not step.activation_checkpointing
    )
    if options.engine == "colocated":
        graph_bytes = step.peak - model.training_state if graphs else 0
        for size in options.tensor_parallel_sizes:  # The fewest GPUs on which vLLM runs at full speed, else the most.
            fit = plan_swap(options.swap, model, workloads, gpu, step.peak, graph_bytes, not sharded, size)
            if isinstance(fit, SwapPlan) and not fit.engine.enforce_eager:
                break
        if isinstance(fit, DoesNotFit):
            return fit
        swap, graphs = fit, fit.keeps_graphs
    elif gpu and options.engine == "remote":  # Graphs keep a step's peak on the GPU, and the sync needs room too.
        graphs &= step.peak + model.largest_tensor + expert_sync_bytes(model) + _WEIGHT_SYNC_BYTES < gpu.available
    else:
        graphs = False
    trl_step = _plan_step(model, hardware, lengths, options, why_not_packed or "")
    if isinstance(trl_step, DoesNotFit):  # The estimate may be too high.
        *_, trl_step = _step_candidates(model, hardware, lengths, options, "")
    snapshot_fits = model.weights + model.optimizer < hardware.ram_per_snapshot
    return TrainPlan(
        model,
        step,
        swap,
        cuda_graphs=graphs,
        sharded=sharded,
        world_size=hardware.world_size,
        # An adapter is saved too quickly to need a snapshot.
        saves_in_background=snapshot_fits and not sharded and not options.adapter,
        remote=options.engine == "remote",
        loads_beside_engine=_loads_beside_engine(model, step, swap, graphs, gpu),
        trl_step=trl_step,
    )


def _loads_beside_engine(
    model: Footprint, step: StepPlan, swap: SwapPlan | None, graphs: bool, gpu: Gpu | None
) -> bool:
    """The optimizer's state comes only later. For graphs, the weights are copied once."""
    if swap is None or gpu is None:
        return swap is not None and swap.mode == "park_nothing"
    needed = max(step.peak - model.optimizer if step.max_tokens else 0, model.weights * (2 if graphs else 1))
    return needed + GIB <= gpu.available - (swap.engine.gpu_memory_utilization or 0) * gpu.total


def _plan_step(
    model: Footprint, hardware: Hardware, lengths: Sequence[int], options: PlanOptions, why_not_packed: str | None
) -> StepPlan | DoesNotFit:
    """The fastest step that fits, beside a sleeping engine if any does."""
    candidates = list(_step_candidates(model, hardware, lengths, options, why_not_packed))
    if hardware.gpu is None:
        return candidates[0]
    for engine, step in product((SLEEPING_ENGINE, SLEEPING_EAGER_ENGINE, 0), candidates):
        if step.peak + engine <= hardware.gpu.available:
            return step
    return DoesNotFit(
        f"Training needs about {candidates[-1].peak / GIB:.1f} GiB, and this GPU has "
        f"{hardware.gpu.available / GIB:.1f} GiB free. Train less with --lora or --qlora, shorten the longest row "
        f"({max(lengths)} tokens), free the GPU, or add more with --gpus."
    )


def _step_candidates(
    model: Footprint, hardware: Hardware, lengths: Sequence[int], options: PlanOptions, why_not_packed: str | None
) -> Iterator[StepPlan]:
    """From the fastest to the smallest."""
    sizes, batch_size = np.asarray(lengths), options.batch_size
    longest = int(sizes.max())
    checkpointing = (False, True) if options.activation_checkpointing is None else (options.activation_checkpointing,)
    if why_not_packed is None:
        rows = math.ceil(batch_size / hardware.world_size)
        mean, spread = rows * sizes.mean(), 2.5 * math.sqrt(rows) * sizes.std()
        usual = mean + spread
        most = max(longest, min(usual, options.max_tokens if hardware.gpu else _MAX_CPU_TOKENS))
        halved = [most / 2, *(most / parts for parts in (4, 8) if most / parts >= _MIN_HALVED_TOKENS)]
        for recompute, tokens in product(checkpointing, [max(longest, each) for each in (most, *halved, longest)]):
            max_tokens = math.ceil(tokens / GRAPH_LENGTH_MULTIPLE) * GRAPH_LENGTH_MULTIPLE
            peak = model.packed_step_peak(max_tokens, recompute)
            least = max(0, int(mean - spread)) if options.random_batches and usual <= max_tokens else 0
            yield StepPlan(batch_size, peak, recompute, max_tokens, least_usual_tokens=least)
        return
    divisors = [rows for rows in range(batch_size, 0, -1) if batch_size % rows == 0]
    for recompute, rows in product(checkpointing, divisors):
        if rows == batch_size or recompute == checkpointing[-1]:  # Gradient accumulation is the last resort.
            peak = model.trl_step_peak(math.ceil(rows / hardware.world_size) * longest, recompute)
            yield StepPlan(rows, peak, recompute, why_not_packed=why_not_packed)
