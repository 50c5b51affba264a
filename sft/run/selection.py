"""Which step is best, which checkpoints stay and when to stop: pure functions of the saved scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from sft.run.evaluation import Evaluation, GuardScores, StepScore
from sft.scoring.statistics import paired_difference


@dataclass(frozen=True)
class BestCheckpointPolicy:
    metric: str = "final"
    lower_is_better: bool = False
    patience: int | None = None

    def signed_metrics(self, scores: Iterable[StepScore | Evaluation]) -> dict[int, float]:
        """The metric of each scored step, signed so that higher is better."""
        sign = -1 if self.lower_is_better else 1
        return {score.step: sign * score.metrics[self.metric] for score in scores if score.status == "scored"}

    def failed_guards(self, scores: Sequence[StepScore | Evaluation]) -> dict[int, list[str]]:
        """For each step that has any, the guard sets on which it is worse than step 0 by more than noise."""
        baseline = next((score.guard_scores for score in scores if score.step == 0), {})
        failed = {}
        for score in scores if baseline else ():
            own = score.guard_scores
            if names := [name for name in own if name in baseline and _is_worse(own[name], baseline[name])]:
                failed[score.step] = names
        return failed

    def best_step(self, scores: Iterable[StepScore | Evaluation]) -> int | None:
        """Step 0 is the baseline and never the best. A tie goes to the later step."""
        candidates = [(rank, step) for step, rank in self._ranks(scores).items()]
        return max(candidates)[1] if candidates else None

    def best_score(self, scores: Sequence[StepScore]) -> StepScore | None:
        step = self.best_step(scores)
        return next((score for score in scores if score.step == step), None)

    def out_of_patience(self, scores: Iterable[StepScore | Evaluation]) -> bool:
        """A tie is not an improvement. The baseline and steps without a score are not counted."""
        values = [rank for _, rank in sorted(self._ranks(scores).items())]
        if not self.patience or not values:
            return False
        scores_since_best = len(values) - 1 - values.index(max(values))
        return scores_since_best >= self.patience

    def prunable(self, checkpoints: Sequence[int], scores: Sequence[StepScore | Evaluation], keep: int) -> list[int]:
        """The checkpoints that are not the best, not among the `keep` newest, and not waiting for a score."""
        if any(score.guard_scores for score in scores) and 0 not in self.signed_metrics(scores):
            return []  # Until step 0 has its score, any step may turn out to be the best that passes the guards.
        kept = {self.best_step(scores), *sorted(checkpoints)[-keep:]}
        kept |= {score.step for score in scores if score.status != "scored"}
        return [step for step in checkpoints if step not in kept]

    def _ranks(self, scores: Iterable[StepScore | Evaluation]) -> dict[int, tuple[bool, float]]:
        """Of the trained steps. One that passes the guards is above any that does not."""
        scores = list(scores)
        failed = self.failed_guards(scores)
        return {step: (step not in failed, value) for step, value in self.signed_metrics(scores).items() if step > 0}


@lru_cache(maxsize=1024)  # Every evaluation asks again about all earlier steps.
def _is_worse(new: GuardScores, old: GuardScores) -> bool:
    if not (shared := [row for row in new.by_row if row in old.by_row]):
        return False
    before, after = ([scores.by_row[row] for row in shared] for scores in (old, new))
    change = paired_difference(before, after, old.is_proportion and new.is_proportion)
    return change.is_significant(new.num_sets) and (change.mean > 0) == new.lower_is_better
