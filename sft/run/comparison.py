"""Paired significance tests between evaluations, with the result in plain words."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from sft.run.evaluation import Evaluation, StepScore
from sft.run.selection import BestCheckpointPolicy
from sft.scoring.statistics import paired_difference

RowKey = tuple[str, str, str, str, int]


def row_keys(evaluation: Evaluation) -> list[RowKey]:
    """Keys that pair rows across evaluations, even those of a run with another system prompt.

    Ids are often only row numbers and references only labels, so the key includes the last user turn.
    """
    seen: Counter[tuple[str, str, str, str]] = Counter()
    keys = []
    for row, reference in zip(evaluation.rows, evaluation.reference, strict=False):
        key = row.set, row.id, reference, f"\n\n{row.prompt}".rpartition("\n\nuser: ")[2].strip()
        keys.append((*key, seen[key]))
        seen[key] += 1
    return keys


@dataclass(frozen=True)
class MetricByRow:
    """How one evaluation did on one metric."""

    name: str
    value: float
    rows: dict[RowKey, tuple[float, float]]
    """Each row's score and its pseudovalue, which is the score itself unless the metric is corpus-level."""
    answered: frozenset[RowKey] = frozenset()
    """Every row, also if the scorer gives no score for each."""

    @classmethod
    def of(cls, evaluation: Evaluation, metric: str, name: str | None = None) -> "MetricByRow":
        set_name, key = evaluation.locate(metric)
        keys, sets = row_keys(evaluation), {set_name} if set_name else set(evaluation.pooled_sets(key))
        rows = {
            row_key: (row.scores[key], row.pseudovalues.get(key, row.scores[key]))
            for row_key, row in zip(keys, evaluation.rows, strict=False)
            if key in row.scores and row.set in sets
        }
        if {row_key[0] for row_key in rows} != sets:  # One set's scorer gives no score for each row.
            rows = {}
        return cls(name or f"step {evaluation.step}", evaluation.metrics[metric], rows, frozenset(keys))

    def value_on(self, keys: Sequence[RowKey]) -> float:
        """The metric on some of the rows. For a corpus-level metric that is an estimate."""
        return self.value if len(keys) == len(self.rows) else fmean(self.rows[key][1] for key in keys)


@dataclass(frozen=True)
class Comparison:
    kind: Literal["better", "worse", "unclear", "unknown"]
    claim: str
    evidence: str


def lead(new: MetricByRow, old: MetricByRow, policy: BestCheckpointPolicy) -> float | None:
    """By how much `new` is better than `old` on the same rows. None if they have no score for the same rows."""
    sign = -1 if policy.lower_is_better else 1
    if shared := [key for key in new.rows if key in old.rows]:
        return sign * (new.value_on(shared) - old.value_on(shared))
    return sign * (new.value - old.value) if new.answered and new.answered == old.answered else None


def compare(
    new: MetricByRow,
    old: MetricByRow,
    policy: BestCheckpointPolicy,
    num_comparisons: int = 1,
    metric_name: str | None = None,
    num_sets: int = 1,
) -> Comparison:
    """`num_comparisons` is the number of evaluations that `new` was picked from, and `num_sets` of the sets tested."""
    metric_name = metric_name or policy.metric
    subject = new.name[:1].upper() + new.name[1:] if new.name.startswith("step ") else new.name
    figures = f"{metric_name} is {new.value:.4f} against {old.value:.4f}"
    shared = [key for key in new.rows if key in old.rows]
    if not shared:
        reason = "they share no rows" if new.rows and old.rows else "that takes a score for each row, as a list"
        return Comparison("unknown", f"{subject} cannot be tested against {old.name}.", f"{figures}; {reason}.")
    sign = -1 if policy.lower_is_better else 1
    is_proportion = not policy.metric.endswith("loss") and all(
        0 <= side.rows[key][0] <= 1 for side in (old, new) for key in shared
    )
    change = paired_difference(
        [old.rows[key][1] for key in shared], [new.rows[key][1] for key in shared], is_proportion
    )
    gains = [sign * (new.rows[key][0] - old.rows[key][0]) for key in shared]
    num_better = sum(gain > 0 for gain in gains)
    num_worse = sum(gain < 0 for gain in gains)
    if not len(shared) == len(new.rows) == len(old.rows):
        is_estimate = any(score != pseudovalue for score, pseudovalue in new.rows.values())
        figures = (
            f"On the {len(shared):,} rows that both scored, {metric_name} is {'about ' if is_estimate else ''}"
            f"{new.value_on(shared):.4f} against {old.value_on(shared):.4f}"
        )
    evidence = (
        f"{figures}: {change.mean:+.4f}, 95% interval {change.low:+.4f} to {change.high:+.4f}. "
        f"Of {len(shared):,} rows, {num_better:,} got better and {num_worse:,} worse."
    )
    if not change.is_significant(num_comparisons * num_sets):
        if change.is_significant(num_sets):
            evidence += f" The best of {num_comparisons} steps can lead by that much through luck."
        elif change.is_significant():
            evidence += f" One of {num_sets} sets can move by that much through luck."
        elif change.low > 0 or change.high < 0:
            evidence += f" So few rows can fall that way through luck (p = {change.p_value:.3f})."
        return Comparison("unclear", f"{subject} and {old.name} are too close to call.", evidence)
    kind: Literal["better", "worse"] = "better" if sign * change.mean > 0 else "worse"
    return Comparison(kind, f"{subject} is {kind} than {old.name}, by more than noise.", evidence)


def compare_best_step(
    scores: Sequence[StepScore | Evaluation],
    policy: BestCheckpointPolicy,
    rows_at: Callable[[int], MetricByRow],
    metric_name: str | None = None,
) -> list[Comparison]:
    """The best step against the baseline, and against the runner-up. `rows_at` is only called for those steps."""
    top = top_two_steps(scores, policy)
    if not top:
        return []
    best = rows_at(top[0])
    scored = policy.signed_metrics(scores)
    comparisons = []
    if 0 in scored:
        comparisons.append(compare(best, rows_at(0), policy, len(scored) - 1, metric_name))
    if len(top) == 2:
        # This needs no correction for multiple comparisons, because the runner-up was selected in the same way.
        comparisons.append(compare(best, rows_at(top[1]), policy, metric_name=metric_name))
    return comparisons


def top_two_steps(scores: Sequence[StepScore | Evaluation], policy: BestCheckpointPolicy) -> list[int]:
    """The best step and the runner-up, as far as there are any."""
    best = policy.best_step(scores)
    runner_up = policy.best_step(score for score in scores if score.step != best)
    return [step for step in (best, runner_up) if step is not None]


def selection_rule(evaluation: Evaluation, policy: BestCheckpointPolicy, metric_name: str | None = None) -> str:
    set_name, _ = evaluation.locate(policy.metric)
    sets = evaluation.sets
    rule = f"The best step has the {'lowest' if policy.lower_is_better else 'highest'} {metric_name or policy.metric}"
    if len(sets) < 2:
        return f"{rule}."
    counted = [set_name] if set_name else evaluation.pooled_sets(policy.metric) or sets
    if len(counted) == 1:
        rule += f", which counts only the set {counted[0]}."
    else:
        rule += f": the mean over the sets {', '.join(counted)}, each weighted by its rows."
    if evaluation.guards:
        rule += f" A step that is worse than step 0 on {' or '.join(evaluation.guards)} is picked only if all are."
    return rule
