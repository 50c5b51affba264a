"""A whole sweep: plan every trial, train those that are new, and finish the winner."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from sft.distributed.context import Distributed
from sft.engine.launch.docker.host import chown_to_user
from sft.engine.launch.preload import UsePreloaded
from sft.errors import OutOfMemory
from sft.log import file_logger, log_to_file
from sft.run.inherit import policy_of
from sft.run.rescore import rescore_run
from sft.runtime import frozen_heap
from sft.sweep.disk import check_sweep_disk, trim
from sft.sweep.folder import (
    FAILURES,
    SweepFolder,
    clear_failure,
    is_trained,
    needs_training,
    read_results,
    record_failure,
)
from sft.sweep.grid import Trial
from sft.sweep.jobs import group_by_engine, plan_trials
from sft.sweep.runner import RanksRunner, SharedEngineRunner, check_machine
from sft.sweep.summary import SweepSummary, find_winner
from sft.training.inputs import RunInputs
from sft.training.prepare import TrainJob

logger = logging.getLogger(__name__)

Runner = SharedEngineRunner | RanksRunner


def run_sweep(
    folder: SweepFolder, trials: Sequence[Trial], inputs: Sequence[RunInputs], use_preloaded: UsePreloaded
) -> SweepSummary:
    dist = Distributed()
    groups = group_by_engine([replace(job, launcher=use_preloaded(job.launcher)) for job in plan_trials(inputs, dist)])
    jobs = {job.inputs.run.path.name: job for group in groups for job in group}
    runner = RanksRunner() if trials[0].settings.gpus > 1 else SharedEngineRunner(groups, folder.workspace, dist)
    with chown_to_user(folder.path), folder.workspace.lock(), closing(runner), frozen_heap():
        due = {trial.name for trial in trials if needs_training(trial)}
        queue = [job for name, job in jobs.items() if name in due]
        logger.info("%d of %d trials are still to be trained.", len(queue), len(trials))
        if queue:
            check_sweep_disk(folder.path, queue)
            check_machine(groups, folder.workspace)
            folder.link_best(None)
        for job in jobs.values():
            if is_trained(job.inputs.run):
                _update_earlier_trial(job)
        folder.write_record(read_results(trials))
        for number, job in enumerate(queue, 1):
            logger.info("Trial %d of %d: %s.", number, len(queue), job.inputs.run.path.name)
            try:
                _train_trial(job, runner)
            finally:
                with suppress(OSError):  # A full disk must not hide why the trial ended.
                    folder.write_record(read_results(trials))
        winner = find_winner(trials, read_results(trials))
        if winner and (winner.run.why_untested() or not winner.run.has_best()):
            logger.info("%s has the best score.", winner.name)
            runner.finish(jobs[winner.name])
        folder.link_best(winner)
        summary = SweepSummary(folder, trials)
        summary.write_comparison()
        with log_to_file(folder.workspace.logs / "sweep.log"):
            file_logger.info("Result:\n%s", summary.text())
    return summary


def _update_earlier_trial(job: TrainJob) -> None:
    """The scorer's code may have changed since, and the last process may have died before it trimmed."""
    run = job.inputs.run
    with run.lock():
        rescore_run(run, job.inputs.scorer, policy_of(run))
    trim(job)


def _train_trial(job: TrainJob, runner: Runner) -> None:
    run = job.inputs.run
    clear_failure(run)
    try:
        runner.train(job)
    except tuple(FAILURES) as error:
        record_failure(run, error)
        # As text, because a handler that keeps the error would keep the trial's model on the GPU.
        logger.warning("The sweep goes on without %s. %s", run.path.name, str(error))
        if not isinstance(error, OutOfMemory):  # One that ran out of memory can be resumed with other flags.
            trim(job)
    if is_trained(run):
        trim(job)
