"""Where a run that was stopped goes on, and what it still owes."""

import logging

from sft.run.folder import RunFolder
from sft.run.integrity import has_weights, is_resumable
from sft.run.selection import Selection

logger = logging.getLogger(__name__)


def rewind(run: RunFolder, selection: Selection) -> int:
    """The newest step that can be resumed from, or 0. What cannot count any longer is set aside."""
    newest = 0
    for step in reversed(run.checkpoints()):
        if is_resumable(run.checkpoint(step)):
            newest = step
            break
        logger.warning("%s lacks a file or has one that is cut short, so it is not resumed.", run.checkpoint(step))
    first_new = newest + 1 if newest else 0
    # A score whose checkpoint is gone stays as history, unless it would be the best: best/ could not be made.
    standing, lost = [e for e in run.evaluations() if e.step < first_new], []
    while (best := selection.best_step(standing)) is not None and not has_weights(run.checkpoint(best)):
        logger.warning("The weights of step %d are gone, so its score no longer counts.", best)
        standing = [e for e in standing if e.step != best]
        lost.append(best)
    run.set_aside(first_new, also=lost)
    return newest


def steps_owed(run: RunFolder) -> list[int]:
    """The evaluations without a score whose weights can still be had. Step 0's are the model's own."""
    unscored = [e.step for e in run.evaluations() if e.status != "scored"]
    return [step for step in unscored if not step or has_weights(run.checkpoint(step))]


def nothing_left(run: RunFolder) -> bool:
    """Whether the run is finished, with no score to try again and no `best/` to write again."""
    if run.record().get("status") != "finished" or not run.best.exists():
        return False
    # Whoever has deleted the checkpoints to save room does not want to train again for a missing score.
    return not (
        (steps_owed(run) or run.why_untested()) and is_resumable(run.checkpoint(max(run.checkpoints(), default=0)))
    )
