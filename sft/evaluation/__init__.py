"""Evaluation sets, and scoring a model on them during training and after it."""

from collections.abc import Sequence

from sft.data.rows import Row
from sft.scoring.loading import load_scorer
from sft.scoring.scorer import EvalSample, ScoreFunction, Scorer
from sft.settings import EvaluationSettings
from sft.settings.sets import SetSettings, settings_by_set


def load_tested_scorer(
    settings: EvaluationSettings,
    rows: Sequence[Row],
    metric: str = "",
    function: ScoreFunction | None = None,
    test_rows: Sequence[Row] = (),
) -> Scorer:
    """The scorer, after a dry run on the rows' references. Its result must hold `metric`. Imports no torch."""
    scorer, sets = load_scorer(settings, metric, function), settings_by_set(settings)
    guards = {name: own.metric for name, own in sets.items() if own.guard and metric}
    scorer.dry_run(_perfect(rows, sets), guards=guards)
    if test_rows:
        scorer.for_test_sets().dry_run(_perfect(test_rows, settings_by_set(settings, test=True)))
    return scorer


def _perfect(rows: Sequence[Row], sets: dict[str, SetSettings]) -> list[EvalSample]:
    return [EvalSample.perfect(row, (own := sets[row.set]).samples, own.eval_loss, own.guard) for row in rows]
