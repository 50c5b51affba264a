"""Plans that shorten the wait for vLLM: training while it is awake, and sizes that its compile cache has seen."""

import math
from collections.abc import Sequence
from dataclasses import replace

from sft.engine.flags import MANY_TOKENS
from sft.model.footprint import Gpu
from sft.sampling.plan import Workload, plan_beside_step
from sft.settings import Settings
from sft.training.plan import TrainPlan

_LEAST_KV_CACHE_KEPT = 2 / 3
_LEAST_COMPILED_LENGTH = 2048


def count_steps(settings: Settings, rows_per_epoch: int) -> tuple[int, int]:
    """Those of the whole run, and those between two evaluations."""
    steps = settings.max_steps or math.ceil(settings.epochs * math.ceil(rows_per_epoch / settings.batch_size))
    return steps, int(settings.eval_steps) if settings.eval_steps >= 1 else math.ceil(settings.eval_steps * steps)


def count_answer_tokens(settings: Settings, rows_per_epoch: int, workloads: Sequence[Workload]) -> int:
    """Roughly, with their prompts, in the whole run. The first workload is that of every evaluation.

    With rollouts, the last is that of every generation.
    """
    steps, interval = count_steps(settings, rows_per_epoch)
    each, *once = (workload.sequences * workload.usual_length for workload in workloads)
    if settings.has_rollouts:
        once[-1] *= math.ceil(steps / settings.steps_per_generation)
    return round(each * (1 + math.ceil(steps / interval)) + sum(once))


def round_for_compile_cache(workload: Workload) -> Workload:
    """vLLM's compile cache is keyed by `max_model_len` and `max_num_seqs`, so runs should ask for the same few."""
    longest = min(_next_power_of_two(max(workload.longest, _LEAST_COMPILED_LENGTH)), workload.context)
    return replace(workload, longest=max(longest, workload.longest), sequences=_next_power_of_two(workload.sequences))


def round_max_num_seqs(plan: TrainPlan) -> TrainPlan:
    """Down to a power of two, where memory has lowered it. The plan had allowed twice what the KV cache holds."""
    if plan.swap is None:
        return plan
    size = replace(plan.swap.engine, max_num_seqs=1 << (plan.swap.engine.max_num_seqs.bit_length() - 1))
    return replace(plan, swap=replace(plan.swap, engine=size))


def plan_training_beside_engine(
    plan: TrainPlan, gpu: Gpu | None, workloads: Sequence[Workload], answer_tokens: int, adapter: bool
) -> TrainPlan | None:
    """`plan` with room for a step beside an engine that is awake, as it is until its start ends. None if it has none.

    The room of the gradients and activations comes out of the KV cache. That slows every evaluation a little, so a
    run with many answers ahead waits for vLLM instead.
    """
    if plan.swap is None or not (adapter or plan.saves_in_background) or not plan.loads_beside_engine:
        return None  # Step 0's weights wait in RAM, as a checkpoint's do.
    share = _LEAST_KV_CACHE_KEPT if answer_tokens < MANY_TOKENS else 1
    return _with_awake_engine(plan, gpu, workloads, share * plan.swap.engine.kv_cache_bytes)


def plan_rollouts_beside_engine(plan: TrainPlan, gpu: Gpu | None, workloads: Sequence[Workload]) -> TrainPlan | None:
    """The same for a run that swaps every few steps. Its KV cache need only hold the last workload, the rollouts'."""
    if plan.swap is None:
        return None
    needed = workloads[-1].sequences * plan.footprint.kv_cache.usual(workloads[-1].usual_length)
    return _with_awake_engine(plan, gpu, workloads, min(needed, _LEAST_KV_CACHE_KEPT * plan.swap.engine.kv_cache_bytes))


def _with_awake_engine(
    plan: TrainPlan, gpu: Gpu | None, workloads: Sequence[Workload], least_kv_cache: float
) -> TrainPlan | None:
    swap = plan.swap
    if swap is None or swap.mode != "park_nothing" or plan.world_size > 1:
        return None
    if gpu is None:
        return plan
    awake = plan_beside_step(plan.footprint, workloads, gpu, plan.step.peak)
    if awake is None or awake.engine.kv_cache_bytes < least_kv_cache or swap.engine.enforce_eager:
        return None
    return replace(plan, swap=replace(awake, reason=swap.reason, keeps_graphs=swap.keeps_graphs))


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
