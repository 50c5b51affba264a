"""`sft train`."""

import logging
from dataclasses import replace
from typing import Any

from sft.commands.grading import examiner_for, grading
from sft.data.splits import Splits, load_rows
from sft.run.folder import RunFolder
from sft.run.log import logged_to, progress_on_stderr
from sft.run.outcome import Outcome
from sft.run.resuming import nothing_left, refuse_changes
from sft.run.selection import Selection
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
    with progress_on_stderr():
        folder.refuse_if_foreign()
        splits = load_rows(settings)
        scorer, selection = grading(settings, splits.evaluation, score_function)
        selection = replace(selection, patience=settings.patience)
        revisions = {"data": splits.fingerprint}
        refuse_changes(folder, settings.model_dump(mode="json"), revisions)
        _train(settings, folder, splits, scorer, selection, revisions)
    return Outcome(folder, selection)


def _train(
    settings: Settings,
    folder: RunFolder,
    splits: Splits,
    scorer: Scorer,
    selection: Selection,
    revisions: dict[str, Any],
) -> None:

    from sft.commands.assembly import assembled
    from sft.commands.preparation import prepare
    from sft.doctor.checks import before_training
    from sft.engine.docker.ownership import handed_back
    from sft.engine.places import choose_place
    from sft.training.description import describe
    from sft.training.row_order import Origins

    recorded = folder.record().get("revisions", {}).get("model") if folder.checkpoints() else None
    description = describe(settings, recorded)
    revisions = revisions | {"model": description.revision}
    refuse_changes(folder, settings.model_dump(mode="json"), revisions)
    if nothing_left(folder):
        logger.info("%s is a finished run, so there is nothing to do.", folder.path)
        return
    place = choose_place(settings)
    plan = prepare(settings, description, splits, uses_vllm=place is not None)

    with handed_back(folder.path), folder.claimed():
        refuse_changes(folder, settings.model_dump(mode="json"), revisions)
        with folder.running(), logged_to(folder.logs / "train.log"):
            folder.update(settings=settings.model_dump(mode="json"), revisions=revisions)
            before_training(settings, description, plan.execution, place, folder.exchange)
            newest = max(folder.checkpoints(), default=None)
            folder.set_aside(0 if newest is None else newest + 1)
            if newest:
                logger.info("Resuming from step %d.", newest)
            examiner = examiner_for(settings, plan.exam, plan.renderer, scorer, selection, place)
            with assembled(settings, description, plan, examiner) as trainer:
                trainer.origins = Origins(plan.dataset, plan.origin)
                trainer.train(folder.checkpoint(newest) if newest else None)
