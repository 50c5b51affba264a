"""From the settings to what grades the answers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sft.data.rows import Row
from sft.run.selection import Selection
from sft.scoring.loading import load_score_function
from sft.scoring.scorer import ScoreFunction, Scorer
from sft.settings import Settings

if TYPE_CHECKING:
    from sft.data.examples import Exam
    from sft.data.rendering import Renderer
    from sft.engine.server import Place
    from sft.training.evaluator import Examiner


def grading(settings: Settings, rows: Sequence[Row], function: ScoreFunction | None = None) -> tuple[Scorer, Selection]:
    """The scorer, already tried on the rows' references, and the rule that picks the best step."""
    scorer = Scorer(function or load_score_function(settings.score), settings.metric)
    scorer.rehearse([row.answer for row in rows])
    return scorer, Selection(settings.metric, settings.lower_is_better)


def examiner_for(
    settings: Settings, exam: "Exam", renderer: "Renderer", scorer: Scorer, selection: Selection, place: "Place | None"
) -> "Examiner":
    from sft.training.evaluator import Examiner

    return Examiner(exam, renderer, scorer, selection, place, settings)
