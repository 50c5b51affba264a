"""`sft train`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sft.commands.grading import examiner_for, grading, rehearsed
from sft.commands.results import summarize
from sft.data.hub_commits import pinned
from sft.data.splits import Splits, load_rows
from sft.errors import Terminated
from sft.run.folder import RunFolder
from sft.run.log import logged_to, progress_on_stderr
from sft.run.outcome import Outcome
from sft.run.resuming import refuse_changes
from sft.run.rewinding import nothing_left, rewind
from sft.run.row_marks import difference, remember_rows
from sft.run.selection import Selection
from sft.scoring.scorer import ScoreFunction, Scorer
from sft.settings import Settings

logger = logging.getLogger(__name__)


def run(settings: Settings) -> int:
    return summarize(train(settings))


def train(settings: Settings, score_function: ScoreFunction | None = None) -> Outcome:
    """The cheap checks come first, so that bad input is refused before torch is even imported."""
    folder = RunFolder(settings.run_path)
    with progress_on_stderr():
        folder.refuse_if_foreign()
        with pinned(_recorded(folder).get("datasets", {})) as commits:
            splits = load_rows(settings)
        scorer, selection = grading(settings, splits.evaluation, score_function)
        if splits.test:
            rehearsed(settings, splits.test, "", score_function)
        selection = replace(selection, patience=settings.patience)
        revisions = {"data": splits.fingerprint, "datasets": commits}
        _refuse_changes(settings, folder, splits, revisions)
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
    from sft.doctor.needs import Sizes
    from sft.engine.docker.ownership import handed_back
    from sft.engine.places import choose_place
    from sft.training.description import describe
    from sft.training.row_order import Origins
    from sft.training.shortages import shortages_explained

    description = describe(settings, _recorded(folder).get("model"))
    revisions = revisions | {"model": description.revision}
    _refuse_changes(settings, folder, splits, revisions)
    if nothing_left(folder):
        logger.info("%s is a finished run, so there is nothing to do.", folder.path)
        return
    place = choose_place(settings)
    plan = prepare(settings, description, splits, uses_vllm=place is not None)
    room = Sizes.given(plan.execution.footprint, description).disk(settings.keep_checkpoints).least

    with handed_back(folder.path), folder.claimed(), shortages_explained(folder.path, room):
        # Again, because another process may have had the folder until now.
        _refuse_changes(settings, folder, splits, revisions)
        with folder.running(), logged_to(folder.logs / "train.log"), _saying_how_to_go_on(folder):
            folder.update(settings=settings.model_dump(mode="json"), revisions=revisions)
            remember_rows(folder, splits)
            before_training(settings, description, plan.execution, place, folder.exchange)
            if newest := rewind(folder, selection):
                logger.info("Resuming from step %d.", newest)
            examiner = examiner_for(settings, plan.exam, plan.renderer, scorer, selection, place)
            with assembled(settings, description, plan, examiner) as trainer:
                trainer.origins, trainer.retries_unscored = Origins(plan.dataset, plan.origin), True
                trainer.train(folder.checkpoint(newest) if newest else None)


def _recorded(folder: RunFolder) -> dict[str, Any]:
    """The revisions that a run must go on with. One that has no checkpoint starts again from the newest."""
    return folder.record().get("revisions", {}) if folder.checkpoints() else {}


def _refuse_changes(settings: Settings, folder: RunFolder, splits: Splits, revisions: dict[str, Any]) -> None:
    refuse_changes(folder, settings.model_dump(mode="json"), revisions, lambda: difference(folder, splits))


@contextmanager
def _saying_how_to_go_on(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, Terminated, SystemExit):
        steps = folder.checkpoints()
        logger.info("Interrupted. The same command %s.", f"resumes from step {steps[-1]}" if steps else "starts again")
        raise
