"""All that is decided before any weights load: `train` goes on from here, and `inspect` shows it."""

import copy
import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedConfig
from trl import SFTConfig

from sft.data.bad_rows import BadRows
from sft.data.chat.renderer import Renderer
from sft.data.dataset import TokenizedDataset, get_multi_modal_prompt, tokenize, tokenize_prompts
from sft.data.mix import Mix, MixSampler
from sft.data.rows import Row
from sft.data.splits import Splits
from sft.data.store import ConcatenatedRows
from sft.data.text import TRAINING_WINDOW
from sft.data.tokens import render_eval_rows
from sft.distributed.context import Distributed
from sft.engine.flags import MANY_TOKENS
from sft.engine.gpus import choose_tp_size, first_gpus, valid_tp_sizes
from sft.engine.launch.server import Launcher
from sft.engine.versions import check_vllm_version
from sft.errors import InputError
from sft.evaluation.eval_set import (
    EvalSuite,
    RenderedRows,
    check_no_set_is_empty,
    checked_context,
    choose_eval_launcher,
    make_eval_suite,
)
from sft.model.activations import ImageInputs
from sft.model.footprint import COMPENSATED, Footprint, measure_gpu
from sft.model.info import ModelInfo, context_length, load_model_info
from sft.model.load import meta_model, training_device, training_dtype
from sft.model.lora import Model, has_adapter, trains_output_row
from sft.model.new_adapter import check_qlora_has_no_experts
from sft.model.prompting import renderer_for
from sft.run.rescore import warn_of_changed_scorer
from sft.run.resume import is_complete
from sft.runtime import run_in_background
from sft.sampling.factory import check_replica_gpus
from sft.sampling.host_memory import spare_ram
from sft.sampling.plan import Workload
from sft.scoring.scorer import Scorer
from sft.settings import Settings
from sft.settings.sets import answered_sets, settings_by_set
from sft.training.inputs import RunInputs, pinned_revisions
from sft.training.optimizer import optimizer_name, saved_optimizer_files
from sft.training.plan import EngineKind, Hardware, PlanOptions, TrainPlan, plan
from sft.training.recipe import orders_rows_itself, step_arguments, trainer_fields, training_arguments
from sft.training.rollouts.generation import RolloutPlan
from sft.training.startup import (
    count_answer_tokens,
    plan_rollouts_beside_engine,
    plan_training_beside_engine,
    round_for_compile_cache,
    round_max_num_seqs,
)
from sft.training.step.check import suits_long_graphs, why_not_packed

logger = logging.getLogger(__name__)

_PACK_LENGTH = 2048
_ELEMENTWISE_OPTIMIZERS = (COMPENSATED, "adamw_", "paged_adamw_", "sgd", "lion_", "rmsprop")


@dataclass(frozen=True)
class RenderedSplits:
    """Every row as tokens, less the bad ones, about which nothing is decided yet."""

    renderer: Renderer
    training: TokenizedDataset
    evaluation: RenderedRows
    test: RenderedRows
    bad_rows: BadRows


@dataclass(frozen=True)
class TrainJob:
    inputs: RunInputs
    info: ModelInfo
    training: TokenizedDataset
    mix: Mix
    eval_suite: EvalSuite
    test_suite: EvalSuite | None
    rollouts: RolloutPlan | None
    """With them, `training` holds only prompts."""
    workloads: list[Workload]
    launcher: Launcher | None
    """None if transformers generates."""
    meta_model: Model
    dtype: torch.dtype
    optimizer: str
    footprint: Footprint
    """Of the whole model, as if it were not sharded."""
    plan: TrainPlan
    args: SFTConfig
    answer_tokens: int
    """An estimate for all the prompts and answers of the run."""
    trains_while_engine_starts: bool
    checked_steps: set[object] = field(default_factory=set)
    """The kinds of padding-free step that agree with the stock model. A sweep's trials of one model share it."""

    @property
    def row_sampler(self) -> MixSampler | None:
        """None where Trainer's own sampler gives each file its share."""
        return MixSampler(self.mix) if self.mix.is_weighted and not self.mix.repeats_first_epoch else None

    @property
    def engine_skips_tokenizer(self) -> bool:
        """With a tokenizer, vLLM decodes each token that has a log-probability, which takes longer than sampling it."""
        config = self.info.config
        if not self.rollouts or config.get_text_config() is not config:  # A vision model's processor needs one.
            return False
        if any("reasoning" in word or "tokenizer" in word for word in self.inputs.settings.vllm):
            return False
        sets = [*self.eval_suite.sets, *(self.test_suite.sets if self.test_suite else ())]
        params = [self.rollouts.params, *(one.params for one in sets if one.params)]
        return not any(one.stop or one.structured_outputs for one in params)

    def describe_mix(self) -> list[str]:
        """Nothing for a single file."""
        settings, epochs = self.inputs.settings, self.inputs.settings.epochs
        if len(self.mix.files) == 1:
            return []
        if settings.max_steps and self.args.packing:  # It is an estimate, as if every pack were full.
            epochs = settings.max_steps * settings.batch_size * self.args.max_length / self.training.lengths.sum()
        elif settings.max_steps:
            epochs = settings.max_steps / math.ceil(len(self.mix) / settings.batch_size)
        return list(self.mix.describe(epochs))

    def location(self, index: int) -> str:
        """The file and row that the training sequence at `index` came from."""
        return self.inputs.splits.training[int(self.training.row_indices[index])].location

    def without_packing(self, reason: str) -> "TrainJob":
        plan, args = self.plan.without_packing(reason), copy.copy(self.args)
        vars(args).update(step_arguments(self.inputs.settings, plan.step))
        # TRL's step takes more memory than the engine has left room for.
        return replace(self, plan=plan, args=args, trains_while_engine_starts=False)


def prepare_job(inputs: RunInputs, dist: Distributed) -> TrainJob | None:
    """None if the run is already complete."""
    settings = inputs.settings
    info = load_model_info(settings, dist.broadcast(lambda: pinned_revisions(inputs.run).model))
    info = info.with_tokens(settings.add_tokens)
    revision = run_in_background("model-hash", lambda: info.revision)

    @cache
    def choose_launcher_and_render() -> tuple[Launcher | None, RenderedSplits]:
        return choose_eval_launcher(settings), render_for_training(inputs, info, dist)

    if dist.world_size == 1 and not inputs.run.read_record():
        # A new run has no revision to differ from and cannot be finished, so this need not wait for the hash.
        choose_launcher_and_render()
    inputs = replace(inputs, revisions=inputs.revisions.model_copy(update={"model": revision.result()}))
    _check_ranks_agree(inputs, dist)
    dist.broadcast(inputs.check_same_run)
    if dist.broadcast(lambda: is_complete(inputs.run)):
        logger.info("%s is a finished run, so there is nothing to train.", inputs.run.path)
        if dist.is_main:
            warn_of_changed_scorer(inputs.run, inputs.scorer)
        return None
    launcher, rendered = choose_launcher_and_render()
    return plan_job(inputs, info, rendered, launcher, dist)


def render_for_training(inputs: RunInputs, info: ModelInfo, dist: Distributed) -> RenderedSplits:
    """With `--bad_rows` applied. The main rank goes first, to fill the cache of tokens."""
    with dist.main_process_first():
        rendered = render_splits(inputs.settings, info, inputs.splits)
        rendered.bad_rows.apply_policy(inputs.settings.bad_rows)
    return rendered


def render_splits(settings: Settings, info: ModelInfo, splits: Splits) -> RenderedSplits:
    context, cut = checked_context(settings, info), settings.bad_rows == "cut"
    renderer = renderer_for(settings, info, splits)
    max_length = settings.max_length or context
    if settings.has_rollouts:
        training = tokenize_prompts(splits, renderer, max_length)
    else:
        training = tokenize(splits, renderer, max_length, cut, settings.max_length or TRAINING_WINDOW)
    bad_rows = BadRows(training.bad_rows)
    evaluation = render_eval_rows(splits.evaluation, renderer, context, cut, "evaluation rows", bad_rows)
    test = render_eval_rows(splits.test, renderer, context, cut, "test rows", bad_rows)
    return RenderedSplits(renderer, training, evaluation, test, bad_rows)


def plan_job(
    inputs: RunInputs, info: ModelInfo, rendered: RenderedSplits, launcher: Launcher | None, dist: Distributed
) -> TrainJob:
    settings, training = inputs.settings, rendered.training
    if not len(training.dataset):
        remedy = "Correct them, or allow longer ones." if rendered.bad_rows.has_long_rows else "Correct them."
        raise InputError(f"No training rows are left. {rendered.bad_rows} {remedy}")
    eval_suite, test_suite = _make_eval_suites(inputs, info, rendered)
    if launcher:
        check_vllm_version(launcher.vllm_version, info.config.model_type)
    workloads = [eval_suite.workload]
    if test_suite:  # It is answered only once, so beside answered sets it merely has to fit.
        workloads.append(
            Workload(test_suite.workload.longest, test_suite.context) if eval_suite.requests else test_suite.workload
        )

    fields, dtype = trainer_fields(settings), training_dtype()
    mix = _mix_files(inputs, training)
    if mix.is_weighted and orders_rows_itself(fields):
        training, mix = training.select(mix.epoch(0)), replace(mix, repeats_first_epoch=True)
    rollouts = None
    if settings.has_rollouts:
        rollouts = RolloutPlan.of(settings, training, rendered.renderer, eval_suite.context)
        workloads.append(rollouts.workload)
    lengths = (rollouts or training).lengths.tolist()
    pack_length = None
    if fields.get("packing"):
        if fields.get("packing_strategy") == "wrapped" and any(s.is_text for s in settings.training_sources.values()):
            raise InputError("--trainer's packing_strategy `wrapped` lets documents attend to each other. Remove it.")
        pack_length = settings.max_length or max(*lengths, min(_PACK_LENGTH, eval_suite.context))
        lengths = [pack_length]
    model = meta_model(info, settings, dtype)
    if settings.qlora:
        check_qlora_has_no_experts(model, dist.broadcast(inputs.run.has_begun))
    if answers := bool(answered_sets(settings) or rollouts):
        _warn_of_unlearned_end_token(model, info, rendered.renderer)
    optimizer = dist.broadcast(lambda: optimizer_name(settings))
    images = _largest_image_inputs(inputs.splits, rendered)
    footprint = Footprint.of(model, optimizer, dtype.itemsize, bool(settings.qlora), max(lengths), images)
    hardware = _measure_hardware(settings, dtype, dist)
    engine: EngineKind = "transformers"
    if launcher:
        engine = "remote" if settings.engine_is_remote else "colocated"
    if engine == "remote" and not settings.engine_is_url and dist.is_main:
        check_replica_gpus(settings, info.config, dist.local_world_size)
    obstacle = _why_not_sharded(settings, optimizer, answers and launcher is None, training.has_images)
    saved_shards = dist.broadcast(lambda: len(saved_optimizer_files(settings)))
    not_packed = _why_not_packed(settings, model, training.has_images, max(lengths))
    options = PlanOptions(
        batch_size=settings.sequences_per_step,
        engine=engine,
        swap=settings.swap,
        sharding=_sharding_choices(settings, hardware.world_size, saved_shards, obstacle),
        tensor_parallel_sizes=tensor_parallel_sizes(settings, info.config, dist) if engine == "colocated" else (1,),
        activation_checkpointing=fields.get("gradient_checkpointing"),
        why_not_packed=not_packed,
        allow_graphs=not pack_length,
        suits_long_graphs=not_packed is None and suits_long_graphs(model),
        adapter=has_adapter(model),
        random_batches=not (rollouts or mix.is_weighted or orders_rows_itself(fields)),
    )
    answer_tokens = count_answer_tokens(settings, len(mix), workloads)
    if compiles := answer_tokens >= MANY_TOKENS and not settings.engine_is_url:
        workloads = list(map(round_for_compile_cache, workloads))
    chosen = plan(footprint, hardware, lengths, workloads, options)
    beside = None
    if not rollouts:  # They need the engine before the first step.
        beside = plan_training_beside_engine(chosen, hardware.gpu, workloads, answer_tokens, options.adapter)
    chosen = beside or chosen
    if not _may_stay_awake(settings, chosen):
        chosen = chosen.with_sleep()
    elif rollouts:
        awake = plan_rollouts_beside_engine(chosen, hardware.gpu, workloads)
        if awake is None:  # An engine that stays awake is worth smaller micro-batches.
            smaller = plan(footprint, hardware, lengths, workloads, options.for_graphs())
            awake = plan_rollouts_beside_engine(smaller, hardware.gpu, workloads)
        chosen = awake or chosen
    return TrainJob(
        inputs=inputs,
        info=info,
        training=training,
        mix=mix,
        eval_suite=eval_suite,
        test_suite=test_suite,
        rollouts=rollouts,
        workloads=workloads,
        launcher=launcher,
        meta_model=model,
        dtype=dtype,
        optimizer=optimizer,
        footprint=footprint,
        plan=round_max_num_seqs(chosen) if compiles else chosen,
        args=training_arguments(settings, chosen, dtype, pack_length, training.has_images, dist.is_main),
        answer_tokens=answer_tokens,
        trains_while_engine_starts=beside is not None,
    )


def _may_stay_awake(settings: Settings, chosen: TrainPlan) -> bool:
    """TRL's step ends the run if its estimate is too low, and the plan leaves out the logits of a set's loss."""
    sets = [*settings_by_set(settings).values(), *settings_by_set(settings, test=True).values()]
    return settings.swap == "auto" and bool(chosen.step.max_tokens) and not any(one.with_loss for one in sets)


def _mix_files(inputs: RunInputs, training: TokenizedDataset) -> Mix:
    settings, rows = inputs.settings, inputs.splits.training
    sources = list(settings.training_sources.values())
    sizes = list(map(len, rows.parts)) if isinstance(rows, ConcatenatedRows) else [len(rows)]
    mix = Mix.of(sources, sizes, training, settings.training_seed)
    for source, file in zip(sources, mix.files, strict=True):
        if source.is_text and len(file.sequences) > file.rows:
            logger.info("%s: long documents are split, into %d sequences in all.", file.path, len(file.sequences))
        elif more := len(file.sequences) - file.rows:
            logger.info("The chat template rewrites earlier turns, so the rows make %d more sequences.", more)
    return mix


def _make_eval_suites(
    inputs: RunInputs, info: ModelInfo, rendered: RenderedSplits
) -> tuple[EvalSuite, EvalSuite | None]:
    settings, splits, context = inputs.settings, inputs.splits, context_length(info.config)

    def make(rows: Sequence[Row], kept: RenderedRows, scorer: Scorer, test: bool) -> EvalSuite:
        check_no_set_is_empty(rows, kept)
        by_set = settings_by_set(settings, test)
        return make_eval_suite(kept, rendered.renderer, context, scorer, by_set, settings.seed, splits.legacy)

    eval_suite = make(splits.evaluation, rendered.evaluation, inputs.scorer, test=False)
    if not splits.test:
        return eval_suite, None
    return eval_suite, make(splits.test, rendered.test, inputs.scorer.for_test_sets(), test=True)


def _largest_image_inputs(splits: Splits, rendered: RenderedSplits) -> ImageInputs | None:
    processor = rendered.renderer.image_processor
    if not (processor and rendered.training.has_images):
        return None
    sequence = rendered.training.with_most(rendered.renderer.tokenizer.convert_tokens_to_ids(processor.image_token))
    prompt = get_multi_modal_prompt(splits.training, processor, sequence)
    return (lambda rows: processor.process([prompt] * rows)) if prompt else None


def _measure_hardware(settings: Settings, dtype: torch.dtype, dist: Distributed) -> Hardware:
    """`inspect` plans alone for the ranks of `--gpus`, which are not there."""
    first_gpus(settings.gpus)
    world_size, local_world_size = max(dist.world_size, settings.gpus), max(dist.local_world_size, settings.gpus)
    if world_size > settings.sequences_per_step:
        logger.warning(
            "--batch_size %d is over all GPUs, so some of the %d get no row.", settings.batch_size, world_size
        )
    gpus = dist.all_gather(measure_gpu(training_device()))  # All ranks must come to the same plan.
    return Hardware(
        gpu=min(filter(None, gpus), key=lambda gpu: gpu.available, default=None),
        bf16=dtype == torch.bfloat16,
        world_size=world_size,
        ram_per_snapshot=spare_ram() // (2 + local_world_size) if dist.is_main else 0,
    )


def tensor_parallel_sizes(settings: Settings, config: PreTrainedConfig, dist: Distributed) -> tuple[int, ...]:
    gpus = math.gcd(*dist.all_gather(max(dist.local_world_size, settings.gpus)))  # No engine may span two machines.
    if settings.tensor_parallel:
        return (choose_tp_size(settings.tensor_parallel, gpus, config, 0, None),)
    return tuple(valid_tp_sizes(gpus, config))


def _sharding_choices(settings: Settings, world_size: int, saved_shards: int, obstacle: str | None) -> tuple[bool, ...]:
    """`saved_shards` counts the optimizer's files in the checkpoint to resume, if there is one."""
    if saved_shards > 1 and (saved_shards != world_size or settings.shard is False):
        raise InputError(f"{settings.run_path} was sharded over {saved_shards} GPUs. Resume it sharded over as many.")
    if world_size == 1:
        obstacle = "there is one GPU; add --gpus"
    elif saved_shards == 1 and not (settings.lora or settings.qlora):
        obstacle = "the run's checkpoints are of a model that was not sharded"
    if saved_shards > 1 or settings.shard:
        if obstacle:
            raise InputError(f"The model cannot be sharded, because {obstacle}.")
        return (True,)
    return (False,) if obstacle or settings.shard is False else (False, True)


def _why_not_packed(settings: Settings, model: Model, has_images: bool, longest_row: int) -> str | None:
    if not settings.fast_step:
        return "--fast_step is off"
    return "the rows have images" if has_images else why_not_packed(model, trainer_fields(settings), longest_row)


def _why_not_sharded(settings: Settings, optimizer: str, uses_transformers: bool, has_images: bool) -> str | None:
    if settings.qlora:
        return "--qlora holds it in 4 bits; use --lora"
    if uses_transformers:
        return "transformers would have to answer; use vLLM"
    if has_images:
        return "the rows have images"
    if not (settings.lora or optimizer.startswith(_ELEMENTWISE_OPTIMIZERS)):
        return f"{optimizer} needs whole matrices; use an AdamW"
    return None


def _check_ranks_agree(inputs: RunInputs, dist: Distributed) -> None:
    """On several machines, one path can name different files."""
    own: dict[str, Any] = inputs.settings.model_dump(mode="json") | inputs.revisions.to_dict()
    first, *others = dist.all_gather(own | {"output_dir": inputs.run.path})
    for rank, theirs in enumerate(others, 1):
        if different := [name for name in first if theirs[name] != first[name]]:
            raise InputError(
                f"Ranks 0 and {rank} differ in {different[0]}. Give all the same flags and the same files."
            )


def _warn_of_unlearned_end_token(model: Model, info: ModelInfo, renderer: Renderer) -> None:
    """A base model often has its chat model's template and tokens, but has never seen them."""
    end = renderer.stop_token_ids[0]
    if end not in (*info.stop_ids, info.tokenizer.eos_token_id) and not trains_output_row(model, end):
        token = renderer.detokenize([end])
        logger.warning(
            "Turns end with %r, which this model does not stop on, so it may never have learned that token. LoRA "
            "leaves the embeddings as they are, and answers may run on. Add --add_tokens %s to train its embedding, "
            "or use the chat model.",
            token,
            shlex.quote(token),
        )
