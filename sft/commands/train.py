"""`sft train`. Run as a module, it is one rank of `--gpus`."""

import gc
import os
from dataclasses import replace

from sft.distributed.context import Distributed, under_torchrun
from sft.distributed.launch import launch_ranks, run_rank
from sft.engine.launch.preload import preload_vllm
from sft.errors import InputError
from sft.export.hub.push import prepare_push, push
from sft.log import log_to_stderr
from sft.run.ending import log_ending
from sft.run.folder import RunFolder
from sft.run.summary import RunSummary, print_summary
from sft.runtime import frozen_heap
from sft.scoring.scorer import ScoreFunction
from sft.settings import Settings
from sft.training.inputs import load_inputs, own_run, policy_for


def run(settings: Settings) -> int:
    summary = train_and_push(settings)
    if not _is_main_process():
        return 0
    status = print_summary(summary)
    with log_to_stderr():
        log_ending(summary)
    return status


def train_and_push(
    settings: Settings, score_function: ScoreFunction | None = None, reward_function: ScoreFunction | None = None
) -> RunSummary:
    if under_torchrun():
        from sft.distributed.process_group import init_distributed

        with init_distributed() as dist:
            train_rank(settings, dist, score_function, reward_function)
    elif settings.gpus > 1:
        from sft.engine.gpus import first_gpus

        if score_function or reward_function:
            raise InputError(
                "A function cannot reach the processes that `gpus` starts. Name it as 'FILE.py:FUNCTION', or start "
                "your script with torchrun."
            )
        first_gpus(settings.gpus)
        launch_ranks("sft.commands.train", settings)
    else:
        train_rank(settings, Distributed(), score_function, reward_function)
    summary = RunSummary(RunFolder(settings.run_path), policy_for(settings))
    if _is_main_process():
        with log_to_stderr():
            push(settings, summary)
    return summary


def train_rank(
    settings: Settings,
    dist: Distributed,
    score_function: ScoreFunction | None = None,
    reward_function: ScoreFunction | None = None,
) -> None:
    """The cheap checks come first, before torch is imported."""
    gc.collect()  # An earlier run of this process may have left its model on the GPU.
    with log_to_stderr(), preload_vllm(settings, dist.world_size) as use_preloaded:
        inputs = load_inputs(settings, dist, score_function, reward_function=reward_function)
        if dist.is_main:
            prepare_push(settings)

        from sft.doctor.checks import check_before_training, disk_needed
        from sft.training.prepare import prepare_job
        from sft.training.train import open_job_engine, train

        if job := prepare_job(inputs, dist):
            job = replace(job, launcher=use_preloaded(job.launcher))
            with own_run(job.inputs, disk_needed(job), dist), frozen_heap():
                if dist.is_main:
                    check_before_training(job, dist.local_world_size)
                with open_job_engine(job, inputs.run.shared_dir, inputs.run.logs, dist) as engine:
                    train(job, engine, dist)


def _is_main_process() -> bool:
    return not under_torchrun() or os.environ["RANK"] == "0"


if __name__ == "__main__":
    run_rank(train_rank)
