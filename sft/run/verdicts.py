"""A verdict for each evaluation set: did the best step get better or worse on it than step 0?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sft.run.comparison import Comparison, MetricByRow, compare
from sft.run.evaluation import Evaluation, StepScore
from sft.run.selection import BestCheckpointPolicy

WORDS = {"better": "better", "worse": "worse", "unclear": "too close to call", "unknown": "not tested"}


@dataclass(frozen=True)
class SetScore:
    """How one evaluation did on one set, by that set's own score."""

    policy: BestCheckpointPolicy
    """That score's name among the evaluation's metrics, and its direction."""
    by_row: MetricByRow | None
    """None if the evaluation lacks that score."""
    guard: bool
    selects: bool
    """Whether the set has a part in the metric that picks the best step."""


def scores_by_set(evaluation: Evaluation, policy: BestCheckpointPolicy) -> dict[str, SetScore]:
    named, _ = evaluation.locate(policy.metric)
    scores = {}
    for name in evaluation.sets:
        key, lower = evaluation.own_score(name, policy.metric, policy.lower_is_better)
        metric = evaluation.metric_of(name, key)
        by_row = MetricByRow.of(evaluation, metric) if metric in evaluation.metrics else None
        selects = name == named if named else name in evaluation.pooled_sets(policy.metric)
        scores[name] = SetScore(BestCheckpointPolicy(metric, lower), by_row, name in evaluation.guards, selects)
    return scores


def compare_sets(
    best: Mapping[str, SetScore],
    baseline: Mapping[str, SetScore],
    num_steps: int,
    names: Mapping[str, str] | None = None,
) -> dict[str, Comparison]:
    """Each test allows for the number of sets, and a gain on a set that picked the step also for `num_steps`."""
    verdicts = {}
    for name, new in best.items():
        old, metric = baseline[name].by_row if name in baseline else None, new.policy.metric
        label = f"The {'guard' if new.guard else 'set'} {name}"
        if not (new.by_row and old):
            verdicts[name] = Comparison("unknown", f"{label} cannot be tested.", f"A step has no {metric}.")
            continue
        gained = (new.by_row.value < old.value) == new.policy.lower_is_better
        steps = num_steps if new.selects and gained else 1
        test = compare(new.by_row, old, new.policy, steps, (names or {}).get(metric), num_sets=len(best))
        claims = {
            "better": f"{label} got better, by more than noise.",
            "worse": f"{label} got WORSE, by more than noise.",
            "unclear": f"{label} is too close to call.",
            "unknown": f"{label} cannot be tested.",
        }
        direction = " Lower is better." if new.policy.lower_is_better and not metric.endswith("loss") else ""
        verdicts[name] = replace(test, claim=claims[test.kind], evidence=test.evidence + direction)
    return verdicts


def describe_guards(scores: Sequence[StepScore | Evaluation], policy: BestCheckpointPolicy) -> str | None:
    """What the guards did to the choice of the best step, if anything."""
    best, failures = policy.best_step(scores), policy.failed_guards(scores)
    if best is None or not any(score.guard_scores for score in scores):
        return None
    values = policy.signed_metrics(scores)
    if 0 not in values:
        return "Step 0 has no score, so no guard could be tested."
    if best in failures:
        return "Every step is worse than step 0 on a guard, so the best is picked among them all."
    if passed_over := [step for step in failures if (values[step], step) > (values[best], best)]:
        guards = ", ".join(dict.fromkeys(name for step in passed_over for name in failures[step]))
        steps = ", ".join(map(str, passed_over))
        return f"Passed over for being worse than step 0 on the guard {guards}: step {steps}."
    return None
