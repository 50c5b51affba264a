"""From a planned job to a finished run. vLLM takes longest to start, so the trainer goes ahead meanwhile."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from sft.data.dataset import get_multi_modal_prompt
from sft.data.vision import build_image_inputs
from sft.distributed.context import Distributed
from sft.engine.factory import open_engine
from sft.engine.types import Engine
from sft.evaluation.best import write_best
from sft.evaluation.deferred import DeferredSteps
from sft.evaluation.schedule import EvalSchedule
from sft.library_output import hide_library_bars
from sft.log import file_logger, log_to_file
from sft.model.load import load_model, make_trainable
from sft.model.lora import has_adapter, set_adapter_base
from sft.model.save import save_config_and_tokenizer
from sft.run.report.page import refresh_status
from sft.run.rescore import rescore_run
from sft.run.resume import find_resume_step
from sft.run.summary import RunSummary
from sft.sampling.baseline import BaselineCache, CachedBaselineSampler
from sft.sampling.factory import engine_spec, make_sampler
from sft.sampling.fixed_memory import move_to_fixed_memory
from sft.sampling.host_memory import PinnedPool
from sft.sampling.offload import Offloader
from sft.training.base_model import keep_base_model
from sft.training.checkpoint import Checkpointer
from sft.training.divergence import RowLocator
from sft.training.inputs import policy_for
from sft.training.kernels import start_compiling
from sft.training.objectives import DatasetRow, Objective, SftObjective
from sft.training.optimizer import optimizer_for_trainer, reset_bitsandbytes_overrides
from sft.training.overview import describe_run
from sft.training.plan import PINNED_PADDING
from sft.training.prepare import TrainJob
from sft.training.progress import TrainingProgress
from sft.training.rollouts.generation import RolloutGenerator
from sft.training.rollouts.objectives import make_objective
from sft.training.rollouts.schedule import RolloutSchedule
from sft.training.step import TrainStep, TrlStep
from sft.training.step.factory import CannotPack, make_packed_step
from sft.training.step.padded import PaddedStep
from sft.training.trainer import Components, Trainer

logger = logging.getLogger(__name__)

_TRIAL_ROWS = 8


@contextmanager
def open_job_engine(job: TrainJob, shared_dir: Path, log_dir: Path, dist: Distributed) -> Iterator[Engine | None]:
    """An engine that suits the job, and any other of the same model and plan. None if transformers generates."""
    if job.launcher is None:
        yield None
        return
    settings, swap = job.inputs.settings, job.plan.swap
    spec = dist.broadcast(
        lambda: engine_spec(
            job.meta_model, job.dtype, settings, job.workloads, swap, dist.local_world_size, job.answer_tokens
        )
    )
    if job.engine_skips_tokenizer:
        spec = replace(spec, model_flags=(*spec.model_flags, "--skip-tokenizer-init"))
    with open_engine(spec, settings, job.launcher, shared_dir, log_dir, dist) as engine:
        yield engine


@hide_library_bars()
def train(
    job: TrainJob,
    engine: Engine | None,
    dist: Distributed,
    baselines: BaselineCache | None = None,
    writes_best: bool = True,
) -> None:
    """Call inside `own_run`. The engine is left running, so that another job can use it."""
    run, policy = job.inputs.run, policy_for(job.inputs.settings)
    for line in describe_run(job):
        logger.info("%s", line)
    if step := dist.broadcast(lambda: find_resume_step(run, policy)):
        logger.info("Resuming from step %d.", step)
    dist.broadcast(lambda: rescore_run(run, job.inputs.scorer, policy))
    trainer = build_trainer(job, engine, dist, None if step else baselines)
    trainer.train(run.checkpoint(step) if step else None, writes_best=writes_best)
    if dist.is_main:
        file_logger.info("Result:\n%s", "\n".join(RunSummary(run, policy).public_lines()))


@hide_library_bars()
def finish_best_step(job: TrainJob, engine: Engine | None, dist: Distributed) -> None:
    """Score the test set and write `best/`, for a run that was trained without one or both.

    The run stays `finished` if this is interrupted, because it may no longer have a checkpoint to resume from.
    """
    run = job.inputs.run
    with ExitStack() as stack:
        if dist.is_main:
            stack.enter_context(run.lock())
            stack.enter_context(log_to_file(run.logs / "train.log"))
        trainer = build_trainer(job.without_packing("no step is taken"), engine, dist)  # So none is compiled.
        schedule = trainer.components.schedule
        with schedule.running():
            schedule.score_test_set(loaded_step=None)
        if not dist.broadcast(run.has_best):
            steps = dist.broadcast(run.checkpoints)
            write_best(trainer.model, job.eval_suite.renderer, run, schedule.policy, steps, dist)
        if dist.is_main:
            refresh_status(run)


def build_trainer(
    job: TrainJob, engine: Engine | None, dist: Distributed, baselines: BaselineCache | None = None
) -> Trainer:
    try:
        return _build_trainer(job, engine, dist, baselines)
    except CannotPack as error:
        job = job.without_packing(str(error))
    logger.warning("Training will be slower than planned: %s.", job.plan.step)
    gc.collect()  # TRL has changed the model, so it is loaded again.
    return _build_trainer(job, engine, dist, baselines)


def _build_trainer(job: TrainJob, engine: Engine | None, dist: Distributed, baselines: BaselineCache | None) -> Trainer:
    """The order matters on a GPU: until a colocated vLLM sleeps, it takes room, and it asserts on what is free."""
    settings, plan = job.inputs.settings, job.plan
    # Merging an adapter can untie the embeddings, which the engine must know when it starts.
    if engine and not engine.cold and not job.info.adapter and (plan.swap or dist.is_main):
        engine.start(partial(save_config_and_tokenizer, job.meta_model, job.eval_suite.renderer))
    kernels = start_compiling(job)
    pinned = PinnedPool(plan.pinned_bytes if torch.cuda.is_available() else 0)
    goes_ahead = job.trains_while_engine_starts and engine is not None and engine.is_starting
    copy_bytes = plan.footprint.gradients + PINNED_PADDING if goes_ahead and torch.cuda.is_available() else 0
    copy_pool = PinnedPool(copy_bytes) if goes_ahead else None

    def put_engine_to_sleep() -> None:
        if engine and plan.swap:
            futures.wait(kernels)
            pinned.wait()  # Pinning takes a little GPU memory, which vLLM would count as it falls asleep.
            if not goes_ahead:
                engine.sleep()

    def build(trainer: Trainer) -> Components:
        futures.wait(kernels)
        return _build_components(job, engine, baselines, pinned, copy_pool, dist, trainer)

    if settings.qlora and not plan.loads_beside_engine:  # Its weights go straight to the GPU.
        put_engine_to_sleep()
    logger.info("Loading the model.")
    set_seed(job.args.seed)
    model = load_model(job.info, job.dtype, settings.trust_remote_code, quantized=bool(settings.qlora))
    base = dist.broadcast(lambda: keep_base_model(job, model))
    if not plan.loads_beside_engine:
        put_engine_to_sleep()
    reset_bitsandbytes_overrides()
    set_seed(job.args.seed)
    trainer = Trainer(
        make_trainable(model, job.info, settings),
        job.args,
        train_dataset=job.training.dataset,
        eval_dataset=job.training.dataset.take(1),  # Trainer insists on one. It is never used.
        processing_class=job.info.tokenizer,
        optimizer_cls_and_kwargs=optimizer_for_trainer(job.optimizer, job.args, plan.optimizer_in_ram),
        build=build,
        dist=dist,
        sharded=plan.sharded,
    )
    set_adapter_base(trainer.model, base.name, base.commit)
    put_engine_to_sleep()
    return trainer


def _build_components(
    job: TrainJob,
    engine: Engine | None,
    baselines: BaselineCache | None,
    pinned: PinnedPool,
    copy_pool: PinnedPool | None,
    dist: Distributed,
    trainer: Trainer,
) -> Components:
    """With a `copy_pool`, training begins while the engine starts, and the weights of step 0 are kept there."""
    model, plan, renderer = trainer.model, job.plan, job.eval_suite.renderer
    settings, run, policy = job.inputs.settings, job.inputs.run, policy_for(job.inputs.settings)
    on_rollouts = make_objective(settings, model, dist) if job.rollouts else None
    objective = on_rollouts or SftObjective()
    if plan.swap and model.device.type == "cuda" and has_adapter(model):  # Before graphs capture their addresses.
        move_to_fixed_memory(model, adapters=plan.swap.offload_before_sync)
    step = _build_step(job, trainer, objective, dist)
    offloader = Offloader(model.device, step.fixed_memory, pinned)
    sampler = make_sampler(engine, model, renderer, plan.swap, offloader, lambda: trainer.optimizer, dist)
    if baselines:
        sampler = CachedBaselineSampler(sampler, baselines)
    deferred = DeferredSteps(model, copy_pool) if copy_pool else None
    rollouts = None
    if job.rollouts and on_rollouts:
        rows, reward = job.inputs.splits.training, job.inputs.reward
        generator = RolloutGenerator(job.rollouts, rows, renderer, reward, sampler, dist)
        rollouts = RolloutSchedule(on_rollouts, generator, model, step, settings.steps_per_generation, dist)
    schedule = EvalSchedule(
        run, job.eval_suite, policy, lambda: nullcontext(sampler), trainer.signals, dist, job.test_suite, deferred
    )
    return Components(
        step=step,
        checkpointer=Checkpointer(run, model, renderer, policy, dist, plan.saves_in_background, pinned),
        schedule=schedule,
        objective=objective,
        rollouts=rollouts,
        locator=RowLocator(job.training.dataset, job.location),
        image_inputs=partial(read_images, job, trainer.data_collator) if job.training.has_images else None,
        row_sampler=job.row_sampler,
        progress=TrainingProgress(schedule),
    )


def _build_step(job: TrainJob, trainer: Trainer, objective: Objective, dist: Distributed) -> TrainStep:
    coefficient = trainer.router_aux_loss_coef if trainer.aux_loss_enabled else 0.0
    if not job.plan.step.max_tokens:
        if not job.rollouts:
            return TrlStep(trainer)
        rows = math.ceil(job.plan.step.micro_batch_size / dist.world_size)
        return PaddedStep(trainer.model, objective.loss, rows, dist, coefficient)
    tokens = [token for row in job.training.dataset[:_TRIAL_ROWS]["input_ids"] for token in row]
    longest_row, failure = int((job.rollouts or job.training).lengths.max()), None
    trained = tuple(name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad)
    kind = trained, bool(job.inputs.settings.qlora), job.plan.step.activation_checkpointing, coefficient
    try:
        is_checked = kind in job.checked_steps
        step = make_packed_step(trainer.model, objective.loss, job.plan, coefficient, tokens, longest_row, is_checked)
    except CannotPack as error:
        failure = str(error)
    if failure := next(filter(None, dist.all_gather(failure)), None):
        raise CannotPack(failure)
    job.checked_steps.add(kind)
    return step


def read_images(
    job: TrainJob, pad: Callable[[Sequence[DatasetRow]], dict[str, Any]], rows: Sequence[DatasetRow]
) -> dict[str, Any]:
    """What the model takes beside the rows' tokens. Some of it has the shape that TRL's collator pads those to."""
    processor = job.eval_suite.renderer.image_processor
    assert processor
    prompts = [get_multi_modal_prompt(job.inputs.splits.training, processor, row) for row in rows]
    return build_image_inputs(prompts, pad(rows)["input_ids"], job.dtype)
