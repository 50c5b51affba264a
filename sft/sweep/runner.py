"""Running trials one after another, on an engine that stays. Run as a module, it is a rank that trains one."""

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import torch

from sft.distributed.context import Distributed
from sft.distributed.launch import launch_ranks, run_rank
from sft.doctor.checks import check_before_training, disk_needed
from sft.engine.types import Engine
from sft.errors import Diverged, EngineError, OutOfMemory
from sft.log import filter_stderr, log_to_stderr
from sft.run.folder import RunFolder
from sft.sampling.baseline import BaselineCache
from sft.settings import Settings
from sft.sweep.disk import writes_best
from sft.sweep.grid import Trial
from sft.sweep.inputs import load_trial_inputs
from sft.sweep.jobs import plan_trials
from sft.training.inputs import own_run
from sft.training.optimizer import reset_bitsandbytes_overrides
from sft.training.prepare import TrainJob
from sft.training.train import finish_best_step, open_job_engine, train


class SharedEngineRunner:
    """One engine runs at a time. It is replaced when a job of another group comes."""

    def __init__(self, groups: Sequence[Sequence[TrainJob]], workspace: RunFolder, dist: Distributed) -> None:
        self._group_of = {job.inputs.run.path: number for number, group in enumerate(groups) for job in group}
        self._workspace, self._dist = workspace, dist
        self._stack = ExitStack()
        self._group: int | None = None
        self._engine: Engine | None = None
        self._baselines: BaselineCache | None = None

    def train(self, job: TrainJob) -> None:
        """Without the test set, which is the winner's."""
        _release_last_trial()
        engine = self._engine_for(job)
        try:
            with own_run(job.inputs, disk_needed(job), self._dist):
                train(replace(job, test_suite=None), engine, self._dist, self._baselines, writes_best(job))
        except (Diverged, OutOfMemory):
            if engine and job.plan.remote:  # It may still be answering for this trial.
                engine.stop()
            raise
        finally:
            if (wandb := sys.modules.get("wandb")) and wandb.run:  # Trainer would log the next trial to the same run.
                wandb.finish()

    def finish(self, job: TrainJob) -> None:
        """Give the winner its test score and its best/."""
        _release_last_trial()
        needs_answers = job.test_suite and self._dist.broadcast(job.inputs.run.why_untested)
        if not needs_answers:
            self.close()  # The engine may be awake, in room that the winner's plan counts on.
        finish_best_step(job, self._engine_for(job) if needs_answers else None, self._dist)

    def close(self) -> None:
        self._stack.close()
        self._group = None

    def _engine_for(self, job: TrainJob) -> Engine | None:
        if (group := self._group_of[job.inputs.run.path]) != self._group:
            self.close()
            opened = open_job_engine(job, self._workspace.shared_dir, self._workspace.logs, self._dist)
            self._engine, self._group = self._stack.enter_context(opened), group
            self._baselines = BaselineCache() if self._dist.world_size == 1 else None
        elif self._engine and job.plan.swap and self._engine.is_awake:
            try:
                self._engine.sleep()  # The last trial may have left it awake, in room that this one counts on.
            except EngineError:
                self._engine.stop()
        return self._engine


class RanksRunner:
    """For `--gpus`. One rank's failure ends all ranks, so each trial gets new ranks and an engine of its own."""

    def train(self, job: TrainJob) -> None:
        launch_ranks("sft.sweep.runner", job.inputs.settings)

    def finish(self, job: TrainJob) -> None:
        launch_ranks("sft.sweep.finish", job.inputs.settings)

    def close(self) -> None:
        pass


def check_machine(groups: Sequence[Sequence[TrainJob]], workspace: RunFolder) -> None:
    """Some checks start a process, so of similar jobs only the largest is checked."""
    for group in groups:
        by_size = sorted(group, key=lambda job: job.footprint.training_state)
        for job in {(job.optimizer, bool(job.inputs.settings.qlora)): job for job in by_size}.values():
            check_before_training(replace(job, inputs=replace(job.inputs, run=workspace)), job.inputs.settings.gpus)


def _release_last_trial() -> None:
    """Its plan is no longer in force, and the next one counts on the memory that it held."""
    reset_bitsandbytes_overrides()  # They refer to the model's embeddings.
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def run_on_rank(work: Callable[[SharedEngineRunner, TrainJob], None], settings: Settings, dist: Distributed) -> None:
    with log_to_stderr():
        with filter_stderr(lambda record: False):  # The sweep has said it all, when it planned its trials.
            (job,) = plan_trials(load_trial_inputs([Trial({}, settings)], dist), dist)
        with closing(SharedEngineRunner([[job]], job.inputs.run, dist)) as runner:
            work(runner, job)


if __name__ == "__main__":
    run_rank(partial(run_on_rank, SharedEngineRunner.train))
