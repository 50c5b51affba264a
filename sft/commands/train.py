"""`sft train`."""

import logging
from typing import Any

from sft.data.examples import fingerprint
from sft.data.rows import Row
from sft.data.splits import load_rows
from sft.run.folder import RunFolder
from sft.run.log import logged_to, progress_on_stderr
from sft.run.outcome import Outcome
from sft.run.resuming import nothing_left, refuse_changes
from sft.run.selection import Selection
from sft.scoring.loading import load_score_function
from sft.scoring.scorer import ScoreFunction, Scorer
from sft.settings import Settings

logger = logging.getLogger(__name__)

UNSCORED = 3


def run(settings: Settings) -> int:
    outcome = train(settings)
    print(outcome.summary())
    return UNSCORED if outcome.unscored else 0


def train(settings: Settings, score_function: ScoreFunction | None = None) -> Outcome:
    """The cheap checks come first, so that bad input is refused before torch is even imported."""
    folder = RunFolder(settings.run_path)
    selection = Selection(settings.metric, settings.lower_is_better)
    with progress_on_stderr():
        folder.refuse_if_foreign()
        scorer = Scorer(score_function or load_score_function(settings.score), settings.metric)
        training, evaluation = load_rows(settings)
        scorer.rehearse([row.answer for row in evaluation])
        revisions = {"data": fingerprint(training, evaluation)}
        refuse_changes(folder, settings.model_dump(mode="json"), revisions)
        _train(settings, folder, training, evaluation, scorer, selection, revisions)
    return Outcome(folder, selection)


def _train(
    settings: Settings,
    folder: RunFolder,
    training: list[Row],
    evaluation: list[Row],
    scorer: Scorer,
    selection: Selection,
    revisions: dict[str, Any],
) -> None:
    from datasets import Dataset
    from transformers import set_seed

    from sft.commands.preparation import prepare
    from sft.doctor.checks import before_training
    from sft.engine.docker.ownership import handed_back
    from sft.engine.places import choose_place
    from sft.training.description import describe
    from sft.training.model import load_model, lora_config
    from sft.training.recipe import forget_earlier_optimizers
    from sft.training.trainer import EvaluatingTrainer, Examiner

    recorded = folder.record().get("revisions", {}).get("model") if folder.checkpoints() else None
    description = describe(settings, recorded)
    revisions = revisions | {"model": description.revision}
    refuse_changes(folder, settings.model_dump(mode="json"), revisions)
    if nothing_left(folder):
        logger.info("%s is a finished run, so there is nothing to do.", folder.path)
        return
    place = choose_place(settings)
    plan = prepare(settings, description, training, evaluation, uses_vllm=place is not None)

    with handed_back(folder.path), folder.claimed():
        refuse_changes(folder, settings.model_dump(mode="json"), revisions)
        with folder.running(), logged_to(folder.logs / "train.log"):
            folder.update(settings=settings.model_dump(mode="json"), revisions=revisions)
            before_training(settings, description, place, folder.exchange)
            newest = max(folder.checkpoints(), default=None)
            folder.set_aside(0 if newest is None else newest + 1)
            if newest:
                logger.info("Resuming from step %d.", newest)
            logger.info("%s", plan.describe_step())
            forget_earlier_optimizers()
            set_seed(settings.seed)
            dataset = Dataset.from_dict(plan.columns)
            trainer = EvaluatingTrainer(
                load_model(description, plan.dtype, settings.trust_remote_code, quantized=bool(settings.qlora)),
                plan.arguments,
                train_dataset=dataset,
                eval_dataset=dataset.take(1),  # Trainer insists on one. The exam is what gets evaluated.
                processing_class=description.tokenizer,
                peft_config=lora_config(settings),
            )
            trainer.examiner = Examiner(plan.exam, plan.renderer, scorer, selection, place, settings)
            trainer.swap_plan = plan.swap
            trainer.may_save_in_background = True
            if plan.step.flat_budget:
                trainer.take_flat_steps(plan.step.flat_budget, plan.graphs)
            trainer.train(folder.checkpoint(newest) if newest else None)
