"""From the flags and the plan to an engine's spec, and from an engine to its sampler."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from sft.data.chat.renderer import Renderer
from sft.distributed.context import Distributed
from sft.engine.factory import open_engine
from sft.engine.flags import MANY_TOKENS, rope_flags
from sft.engine.gpus import choose_tp_size, first_gpus, replica_gpus, visible_gpus
from sft.engine.launch.server import Launcher
from sft.engine.transformers import TransformersEngine
from sft.engine.types import Engine, EngineSpec
from sft.errors import InputError
from sft.model.footprint import Footprint, Gpu, measure_gpu
from sft.model.load import largest_layer_bytes, training_device
from sft.model.lora import Model, has_adapter, unwrap_peft
from sft.model.save import save_config_and_tokenizer
from sft.model.weights import BUCKET_BYTES
from sft.sampling.colocated import ColocatedSampler
from sft.sampling.offload import Offloader
from sft.sampling.plan import DoesNotFit, SwapPlan, Workload, expert_sync_bytes, plan_swap, size_dedicated
from sft.sampling.remote import RemoteSampler
from sft.sampling.sampler import DirectSampler, Sampler
from sft.settings import EngineSettings

logger = logging.getLogger(__name__)

_BUCKETS_IN_FLIGHT = 4
"""One is being filled, one waits, one is being sent, and that one has a copy that the engine reads."""


@dataclass(frozen=True)
class TrainerMemory:
    """What a sampler must know of a trainer that it shares a GPU with."""

    footprint: Footprint
    peak: int
    get_optimizer: Callable[[], torch.optim.Optimizer | None]


def make_sampler(
    engine: Engine | None,
    model: Model,
    renderer: Renderer,
    swap: SwapPlan | None,
    offloader: Offloader,
    get_optimizer: Callable[[], torch.optim.Optimizer | None],
    dist: Distributed,
) -> Sampler:
    """Without an `engine`, transformers generates on the model itself. With one, `swap` says if it is colocated."""
    if engine is None:
        own = TransformersEngine(unwrap_peft(model), renderer.tokenizer)
        return DirectSampler(own if dist.is_main else None, model)
    write_config = partial(save_config_and_tokenizer, model, renderer)
    if swap:
        return ColocatedSampler(engine, model, write_config, swap, offloader, get_optimizer, dist)
    if dist.is_main:
        engine.start(write_config)  # An external server that does not suit is refused now.
    return RemoteSampler(engine, model, write_config, dist)


@contextmanager
def open_sampler(
    model: Model,
    renderer: Renderer,
    workload: Workload,
    settings: EngineSettings,
    launcher: Launcher | None,
    shared_dir: Path,
    log_dir: Path,
    dtype: torch.dtype,
    trainer: TrainerMemory | None = None,
) -> Iterator[Sampler]:
    """With an engine of its own, for a model that one process has already loaded. It plans from what is free now."""
    dist, offloader = Distributed(), Offloader(model.device)
    if trainer is None:
        footprint = Footprint.of(model, None, dtype.itemsize)
        trainer = TrainerMemory(footprint, footprint.weights, lambda: None)
    if launcher is None:
        yield make_sampler(None, model, renderer, None, offloader, trainer.get_optimizer, dist)
        return
    swap = None
    if not is_remote(settings):
        # Not every kind of adapter can be merged from RAM.
        gpu, can_sync_offloaded = measure_gpu(model.device), not has_adapter(model)
        fit = plan_swap(settings.swap, trainer.footprint, [workload], gpu, trainer.peak, 0, can_sync_offloaded)
        if isinstance(fit, DoesNotFit):
            raise InputError(fit.message)
        swap = fit
        logger.info("%s", swap)
    spec = engine_spec(model, dtype, settings, [workload], swap)
    with open_engine(spec, settings, launcher, shared_dir, log_dir, dist) as engine:
        yield make_sampler(engine, model, renderer, swap, offloader, trainer.get_optimizer, dist)


def is_remote(settings: EngineSettings) -> bool:
    """For a model in one process. With `--gpus`, replicas of vLLM then have those GPUs almost to themselves."""
    return settings.engine_is_remote or settings.gpus > 1


def engine_spec(
    model: Model,
    dtype: torch.dtype,
    settings: EngineSettings,
    workloads: Sequence[Workload],
    swap: SwapPlan | None,
    local_world_size: int = 1,
    answer_tokens: int | None = None,
) -> EngineSpec:
    """`model` may be on the meta device. Without a `swap`, the engine is an external server or on dedicated GPUs.

    `answer_tokens` are those of all the prompts and answers ahead, if there are more than each workload once.
    """
    compiles = (answer_tokens or sum(one.sequences * one.usual_length for one in workloads)) >= MANY_TOKENS
    base = unwrap_peft(model)
    spec = EngineSpec(
        model_name=base.name_or_path,
        dtype=dtype,
        trust_remote_code=base._auto_class is not None,
        device=training_device() if model.device.type == "meta" else model.device,
        max_model_len=max(workload.longest for workload in workloads),
    )
    if swap:
        flags = rope_flags(base.config, swap.engine)
        return replace(spec, size=replace(swap.engine, compiles=compiles), cold=swap.mode == "cold", model_flags=flags)
    if settings.engine_is_url:
        return spec
    gpus, count = check_replica_gpus(settings, model.config, local_world_size)
    footprint, gpu = Footprint.of(model, None, dtype.itemsize), None
    if gpus:
        free, total = min(torch.cuda.mem_get_info(number) for number in gpus)
        in_flight = largest_layer_bytes(base) + footprint.largest_tensor + _BUCKETS_IN_FLIGHT * BUCKET_BYTES
        gpu = Gpu(total, free - in_flight - expert_sync_bytes(footprint))
    memory = gpu.available if gpu else None
    tp_size = choose_tp_size(settings.tensor_parallel, count, model.config, footprint.engine_weights, memory)
    size = size_dedicated(footprint, workloads, gpu, tp_size)
    if isinstance(size, DoesNotFit):
        raise InputError(size.message)
    size = replace(size, compiles=compiles)
    return replace(spec, size=size, replica_gpus=tuple(map(tuple, replica_gpus(gpus, count, tp_size))))


def engine_gpus(settings: EngineSettings, local_world_size: int = 1) -> Sequence[int]:
    """The numbers of the GPUs that replicas would run on. Refuses to use more than there are."""
    if not settings.engine_is_remote or settings.engine_is_url:
        return first_gpus(settings.gpus)
    training, dedicated, visible = max(settings.gpus, local_world_size), settings.engine_gpus, visible_gpus()
    if 0 < visible < training + dedicated:
        raise InputError(
            f"--gpus {training} and --engine_gpus {dedicated} are more than the {visible} visible here. "
            "Lower one, or check CUDA_VISIBLE_DEVICES."
        )
    return range(visible)[training:][:dedicated]


def check_replica_gpus(
    settings: EngineSettings, config: PreTrainedConfig, local_world_size: int = 1
) -> tuple[Sequence[int], int]:
    """Their numbers, which a machine without GPUs lacks, and their count. Refuses a split that cannot work."""
    gpus, dedicated = engine_gpus(settings, local_world_size), settings.engine_gpus
    if (size := settings.tensor_parallel) and dedicated % size:
        raise InputError(
            f"--tensor_parallel {size} does not divide --engine_gpus {dedicated}. Change one or the other."
        )
    count = dedicated or settings.gpus
    choose_tp_size(size, count, config, 0, None)
    return gpus, count
