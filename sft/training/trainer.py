"""TRL's trainer, evaluating by generation and leaving its checkpoints to the run folder."""

import copy
import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from sft.data.examples import Exam
from sft.data.rendering import Renderer
from sft.engine.interface import Bucket
from sft.engine.server import Place
from sft.errors import InputError, TrainingError
from sft.run import atomic
from sft.run.evaluation import Evaluation
from sft.run.folder import RunFolder
from sft.run.selection import Selection
from sft.scoring.scorer import Scorer
from sft.settings import EngineSettings
from sft.training.checkpoints import CheckpointWriter
from sft.training.evaluator import Evaluator
from sft.training.export import link_weights, write_description, write_model, write_weights
from sft.training.fast.trainer import FastTrainer
from sft.training.host_memory import spare_ram
from sft.training.memory import Footprint, Plan, measure_gpu, plan_swap
from sft.training.model import load_checkpoint
from sft.training.swap import Swap
from sft.training.weights import refuse_unmergeable, weight_stream

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examiner:
    """What is asked, who answers, and how it is graded."""

    exam: Exam
    renderer: Renderer
    scorer: Scorer
    selection: Selection
    place: Place | None
    engine: EngineSettings


class EvaluatingTrainer(FastTrainer):
    """Set `examiner` and claim the run folder before training."""

    examiner: Examiner
    swap_plan: Plan | None = None
    """Made when the engine is first needed, unless given."""
    may_save_in_background = False
    args: Any
    control: Any

    def __init__(self, model: Any, args: Any, *more: Any, **options: Any) -> None:
        super().__init__(model, args, *more, **options)
        if self.args.world_size > 1:
            raise InputError("sft trains in one process on one GPU. Start it without torchrun or accelerate.")
        refuse_unmergeable(self.model)
        self.run = RunFolder(Path(self.args.output_dir))
        self._evaluator: Evaluator | None = None
        self._staging: Path | None = None

    def train(self, resume_from_checkpoint: Path | None = None, **options: Any) -> Any:
        given = self.args
        # With a limit, Trainer would delete checkpoints by its own idea of the best.
        self._keep, self.args = given.save_total_limit, copy.copy(given)
        self.args.save_total_limit = None
        if resume_from_checkpoint:
            unscored = [self.run.checkpoint(e.step) for e in self.run.evaluations() if e.status != "scored"]
            self.args.eval_on_start = resume_from_checkpoint.resolve() in map(Path.resolve, unscored)
        self._resumed_steps = self.run.checkpoints()
        self._saved = set(self._resumed_steps)
        self._writer = CheckpointWriter(self.may_save_in_background and self._snapshot_fits())
        try:
            with closing(self._writer):
                self._evaluator = self._make_evaluator(self.examiner.exam)
                with closing(self._evaluator):
                    output = super().train(resume_from_checkpoint and str(resume_from_checkpoint), **options)
                self._write_best()
        finally:
            self.args, self._evaluator, self.is_in_train = given, None, False
        return output

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        assert self._evaluator
        step = self.state.global_step
        trained = [parameter.detach() for parameter in self.model.parameters() if parameter.requires_grad]
        if not torch.nn.utils.get_total_norm(trained, torch.inf).isfinite():
            raise TrainingError(
                f"Training diverged: the weights at step {step} are not finite. Start again with a lower learning "
                f"rate. The checkpoints in {self.run.path} are from before that."
            )
        # The note comes first, so that a run resumed from the checkpoint knows that a score is owed.
        self.run.save(Evaluation(step=step, status="pending", error="the run ended during this evaluation"))
        if step:
            self._save_checkpoint(self.model, None)
        evaluation = self._evaluator.evaluate(step, self.optimizer, self.run.save)
        self._writer.then(self._settle)
        return self._publish(evaluation, metric_key_prefix)

    def _publish(self, evaluation: Evaluation, prefix: str) -> dict[str, float]:
        metrics = {f"{prefix}_{key}": value for key, value in evaluation.metrics.items()}
        if metrics:
            # Past TRL's `log`, which would use up the running means of the training metrics.
            Trainer.log(self, dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _make_evaluator(self, exam: Exam) -> Evaluator:
        examiner, swap = self.examiner, None
        if examiner.place:
            dtype = torch.bfloat16 if self.args.bf16 and self.model.device.type == "cuda" else self.model.dtype
            plan = self.swap_plan or self._plan_swap(exam, dtype)
            swap = Swap(self.model, examiner.renderer, plan, dtype, examiner.place, self.run, examiner.engine)
        return Evaluator(self.model, exam, examiner.renderer, examiner.scorer, swap)

    def _plan_swap(self, exam: Exam, dtype: torch.dtype) -> Plan:
        footprint = Footprint.of(self.model, self.args.optim, dtype.itemsize)
        tokens = self.args.per_device_train_batch_size * self._longest_row()
        peak = footprint.training(tokens, self.args.gradient_checkpointing)
        return plan_swap(self.examiner.engine.swap, footprint, exam, measure_gpu(self.model.device), peak)

    def _snapshot_fits(self) -> bool:
        """Beside the memory that parking may take. An adapter is saved too quickly to need one."""
        footprint = Footprint.of(self.model, self.args.optim, self.model.dtype.itemsize)
        return not isinstance(self.model, PeftModel) and 3 * (footprint.weights + footprint.optimizer) < spare_ram()

    def _settle(self) -> None:
        self.run.settle(self.examiner.selection, self._keep)

    def _longest_row(self) -> int:
        rows = self.train_dataset
        if not hasattr(rows, "__len__") or "input_ids" not in rows.column_names:
            return self.args.max_length or 1024
        batches = rows.select_columns("input_ids").with_format("arrow").iter(100_000)
        return max(max(batch["input_ids"].combine_chunks().value_lengths().to_pylist()) for batch in batches)

    def _write_best(self) -> None:
        self._writer.wait()
        evaluations = self.run.evaluations()
        best = self.examiner.selection.best_step(evaluations)
        if best is None:
            return
        with atomic.staged(self.run.best) as folder:
            adapter = isinstance(self.model, PeftModel)
            written = self._write_merged(best, folder) if adapter else self._write_linked(best, folder)
            if written == next(e.checksum for e in evaluations if e.step == best):
                return
            if not adapter or best not in self._resumed_steps:
                raise InputError(f"{self.run.checkpoint(best)} has changed since it was scored. Restore it.")
            logger.warning("best/ is not bit for bit what was scored. A merge rounds differently on another device.")

    def _write_linked(self, step: int, folder: Path) -> str:
        write_description(self.model, self.examiner.renderer, folder)
        return link_weights(self.run.checkpoint(step), folder)

    def _write_merged(self, step: int, folder: Path) -> str:
        live = {p: p.detach().clone() for p in self.model.parameters() if p.requires_grad}
        try:
            load_checkpoint(self.model, self.run.checkpoint(step))
            return write_model(self.model, self.examiner.renderer, folder)
        finally:
            for parameter, value in live.items():
                parameter.data.copy_(value)

    # What follows replaces private methods of Trainer.

    def _run_epoch(self, *arguments: Any, **options: Any) -> None:
        # Resumed at its last step, Trainer would take one more.
        if self.state.global_step < self.state.max_steps and not self.control.should_training_stop:
            super()._run_epoch(*arguments, **options)

    def _determine_best_metric(self, metrics: Any, trial: Any) -> bool:
        evaluations = self.run.evaluations()
        if (best := self.examiner.selection.best_step(evaluations)) is not None:
            self.state.best_metric = next(e for e in evaluations if e.step == best).metrics[self.examiner.scorer.metric]
            self.state.best_global_step = best
            self.state.best_model_checkpoint = str(self.run.checkpoint(best))
        return best == self.state.global_step

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        if step not in self._saved:
            self._saved.add(step)
            token, self.args.hub_token = self.args.hub_token, None  # Trainer pickles its arguments.
            try:
                with self._writer.writing(self.run.checkpoint(step)) as partial:
                    self._staging = partial.with_name(f"{partial.name}-parent")
                    Trainer._save_checkpoint(self, model, trial)  # Past TRL's, which adds a model card to the run.
                    (self._staging / self.run.checkpoint(step).name).rename(partial)
                    self._staging.rmdir()
            finally:
                self.args.hub_token, self._staging = token, None
            self._writer.then(self._settle)
            if self.args.push_to_hub:
                self._writer.wait()
                super()._push_from_checkpoint(str(self.run.checkpoint(step)))
        if self.control.should_save:  # Callbacks are about to be told that it is there.
            self._writer.wait()

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._staging or not output_dir or isinstance(self.model, PeftModel):
            return super()._save(output_dir, state_dict)
        write_description(self.model, self.examiner.renderer, Path(output_dir))
        torch.save(self.args, Path(output_dir, TRAINING_ARGS_NAME))
        weights: Iterable[Bucket] = weight_stream(self.model)
        if self._writer.background:
            weights = [self._writer.snapshot(bucket) for bucket in weights]
        self._writer.later(lambda folder: write_weights(weights, folder))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        state = self._writer.snapshot(self.optimizer.state_dict())
        self._writer.later(lambda folder: torch.save(state, folder / OPTIMIZER_NAME))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Trainer calls this before the weights are written, so `_save_checkpoint` pushes afterwards."""

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or self.run.path)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load_checkpoint(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._writer.wait()
        if (best := self.examiner.selection.best_step(self.run.evaluations())) is not None:
            load_checkpoint(self.model, self.run.checkpoint(best))

    def _send_telemetry(self) -> None:
        """TRL would report the run to the Hub."""
