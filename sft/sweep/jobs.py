"""Planning every trial before the first one starts, and choosing which trials share an engine."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sft.distributed.context import Distributed
from sft.engine.flags import EngineSize
from sft.engine.launch.server import Launcher
from sft.errors import InputError
from sft.evaluation.eval_set import choose_eval_launcher
from sft.model.info import ModelInfo, load_model_info
from sft.model.weights import tied_copies
from sft.settings import ModelSettings
from sft.settings.blocks import DECODING_KEYS
from sft.sweep.inputs import naming, pinned_model, tokens_key
from sft.training.inputs import RunInputs, policy_for
from sft.training.prepare import RenderedSplits, TrainJob, plan_job, render_for_training


def plan_trials(all_inputs: Sequence[RunInputs], dist: Distributed) -> list[TrainJob]:
    """Call it before an engine starts, since each plan measures the GPU's free memory."""
    shared: dict[str, tuple[ModelInfo, RenderedSplits, Launcher | None]] = {}
    jobs: list[TrainJob] = []
    logged: set[str] = set()
    checked_steps: defaultdict[str, set[object]] = defaultdict(set)
    for inputs in all_inputs:
        with naming(inputs.run.path.name), _without_repeats(logged):
            if (key := tokens_key(inputs.settings)) not in shared:
                shared[key] = _load_and_render(inputs, dist)
            info, rendered, launcher = shared[key]
            inputs = replace(inputs, revisions=inputs.revisions.model_copy(update={"model": info.revision}))
            dist.broadcast(inputs.check_same_run)
            jobs.append(replace(plan_job(inputs, info, rendered, launcher, dist), checked_steps=checked_steps[key]))
        _check_scored_alike(jobs[0], jobs[-1])
    return jobs


def group_by_engine(jobs: Sequence[TrainJob]) -> list[list[TrainJob]]:
    """The jobs of a group have plans for the very same engine: the largest that all of them leave room for."""
    groups = defaultdict(list)
    for job in jobs:
        groups[_engine_key(job)].append(job)
    return [_with_all_answers(_with_smallest_engine(group)) for group in groups.values()]


@contextmanager
def _without_repeats(logged: set[str]) -> Iterator[None]:
    """Planning has much the same to say of every trial."""

    def is_new(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in logged
        logged.add(record.getMessage())
        return not is_repeat

    logger = logging.getLogger(plan_job.__module__)
    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _load_and_render(inputs: RunInputs, dist: Distributed) -> tuple[ModelInfo, RenderedSplits, Launcher | None]:
    settings = inputs.settings
    info = load_model_info(settings, dist.broadcast(lambda: pinned_model(settings))).with_tokens(settings.add_tokens)
    launcher = choose_eval_launcher(settings)
    return info, render_for_training(inputs, info, dist), launcher


def _check_scored_alike(first: TrainJob, job: TrainJob) -> None:
    both = f"The trials {first.inputs.run.path.name} and {job.inputs.run.path.name}"
    if _scored_rows(first) != _scored_rows(job):
        raise InputError(
            f"{both} would be scored on different rows. Name the rows with --eval_dataset, and leave out any that "
            "only some trials would drop."
        )
    if _scoring(first) != _scoring(job):
        raise InputError(f"{both} would be scored in different ways. Give a set's scorer and guard once, for all.")
    if _counted_tokens(first) != _counted_tokens(job):
        raise InputError(
            f"{both} split the references into other tokens, so their losses per token cannot be compared. Vary only "
            "what keeps the tokenizer, or rank the trials by a --score."
        )


def _counted_tokens(job: TrainJob) -> list[int]:
    """For each row, how many the loss is a mean over, if it is a loss that ranks the trials."""
    metric = policy_for(job.inputs.settings).metric
    sets = [one for one in job.eval_suite.sets if one.settings.with_loss and metric in ("loss", f"{one.name}_loss")]
    return [len(tokens.answer) for one in sets for tokens in one.tokens]


def _scoring(job: TrainJob) -> list[object]:
    return [one.settings.model_dump(exclude=set(DECODING_KEYS)) for one in job.eval_suite.sets]


def _scored_rows(job: TrainJob) -> list[object]:
    """Without the system prompt, which may be varied."""
    rows = [row for eval_suite in (job.eval_suite, job.test_suite) if eval_suite for row in eval_suite.rows]
    return [(row.set, row.id, row.turns[1:] if row.has_default_system else row.turns) for row in rows]


def _engine_key(job: TrainJob) -> tuple[object, ...]:
    """What the engine starts from and with, apart from the sizes that only make it faster."""
    settings, swap = job.inputs.settings, job.plan.swap
    model = settings.model_dump(mode="json", include={*ModelSettings.model_fields, "add_tokens"})
    files = json.dumps(model, sort_keys=True), bool(tied_copies(job.meta_model)), job.engine_skips_tokenizer
    if swap is None:
        return files, tuple(job.workloads)
    size = replace(swap.engine, kv_cache_bytes=0, max_num_seqs=0, gpu_memory_utilization=None)
    return files, size, swap.mode == "cold"


def _with_all_answers(jobs: list[TrainJob]) -> list[TrainJob]:
    """Whether compiling repays depends on all that the engine will answer."""
    total = sum(job.answer_tokens for job in jobs)
    return [replace(job, answer_tokens=total) for job in jobs]


def _with_smallest_engine(jobs: list[TrainJob]) -> list[TrainJob]:
    sizes = [job.plan.swap.engine for job in jobs if job.plan.swap]
    if not sizes:
        return jobs
    smallest = min(sizes, key=lambda size: size.kv_cache_bytes)
    smallest = replace(smallest, max_num_seqs=min(size.max_num_seqs for size in sizes))
    return [_with_engine_size(job, smallest) for job in jobs]


def _with_engine_size(job: TrainJob, size: EngineSize) -> TrainJob:
    assert job.plan.swap
    return replace(job, plan=replace(job.plan, swap=replace(job.plan.swap, engine=size)))
