"""Turning a score function's result into metrics, and aggregating them over samples, rows and evaluation sets."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from sft.errors import ScorerError
from sft.scoring.statistics import interval, pass_at_k

Scores = Sequence[float | None]
"""One score per answer or per row. None means unscored, and is left out of the mean."""

_PASS_AT_K = (1, 5, 10, 100)


class _Unreadable(float):
    """A zero that can be told from other zeros."""


UNREADABLE = _Unreadable(0)
"""A built-in scorer's score for an answer in which it finds no result. The answer is wrong, and is counted."""


class BadReference(ValueError):
    """Raised by a built-in scorer that cannot use the reference at `index`."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


@dataclass(frozen=True)
class Metric:
    """One key of a score function's result."""

    value: float
    scores: Scores | None = None
    pseudovalues: Scores | None = None
    """Jackknife pseudovalues, for a `value` that is not the mean of `scores`. Their mean is `value`."""
    is_loss: bool = False
    """A loss has no upper bound, even if it happens to be below 1 on every row."""
    unreadable: frozenset[int] = frozenset()
    """The indices of the set's answers whose score is `UNREADABLE`."""

    @classmethod
    def from_scores(cls, scores: Scores) -> "Metric":
        return cls(fmean(drop_missing(scores)), scores)

    @classmethod
    def from_jackknife(cls, value: float, scores: Scores, leave_one_out: Sequence[float]) -> "Metric":
        """`leave_one_out` has the metric's value with each answer left out in turn."""
        centre = fmean(leave_one_out)
        others = len(leave_one_out) - 1
        return cls(value, scores, [value + others * (centre - rest) for rest in leave_one_out])


def drop_missing(scores: Scores) -> list[float]:
    return [score for score in scores if score is not None]


def parse_result(result: Any, count: int) -> dict[str, Metric]:
    """Validate what a score function returned for `count` predictions. A key whose scores are all None is dropped."""
    if not isinstance(result, Mapping):
        raise ScorerError(f"it returned a {type(result).__name__}, not a dict like {{'final': 0.8}}")
    metrics = {}
    for key, value in result.items():
        if isinstance(value, Metric):
            metrics[str(key)] = value
        elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            if len(value) != count:
                raise ScorerError(f"its {key!r} has {len(value)} scores for {count} predictions")
            scores = [None if item is None else _to_finite_float(key, item) for item in value]
            if drop_missing(scores):
                unreadable = frozenset(index for index, item in enumerate(value) if item is UNREADABLE)
                metrics[str(key)] = replace(Metric.from_scores(scores), unreadable=unreadable)
        else:
            metrics[str(key)] = Metric(_to_finite_float(key, value))
    return metrics


def _to_finite_float(key: object, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e150:  # A larger value would overflow in the confidence interval.
        raise ScorerError(f"its {key!r} is {value!r:.60}, not a finite number")
    return number


@dataclass(frozen=True)
class EvalScores:
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    by_set: Mapping[str, Mapping[str, Metric]]
    """Each set's own metrics, with the scores of its rows."""
    unreadable: int
    """The number of answers that a scorer could not read."""


def average_samples(metrics: Mapping[str, Metric], samples: int) -> dict[str, Metric]:
    """Reduce per-sample scores to per-row means, and add pass@k.

    A row's samples are not independent, so confidence intervals have to count rows.
    """
    if samples == 1:
        return dict(metrics)

    def group_by_row(scores: Scores) -> list[list[float]]:
        return [drop_missing(scores[start : start + samples]) for start in range(0, len(scores), samples)]

    def row_means(scores: Scores | None) -> Scores | None:
        if scores is None:
            return None
        return [fmean(row) if row else None for row in group_by_row(scores)]

    result = {}
    for key, metric in metrics.items():
        scores, pseudovalues = row_means(metric.scores), row_means(metric.pseudovalues)
        if scores and not pseudovalues:
            result[key] = replace(Metric.from_scores(scores), unreadable=metric.unreadable)
        else:
            result[key] = Metric(metric.value, scores, pseudovalues)
    final = metrics.get("final")
    if final and final.scores and not final.pseudovalues and _all_between_0_and_1(final.scores):
        rows = group_by_row(final.scores)
        for k in pass_at_k_sizes(samples):
            chances = [pass_at_k(k, len(row), row.count(1)) if len(row) >= k else None for row in rows]
            if drop_missing(chances):
                result[f"pass@{k}"] = Metric.from_scores(chances)
    return result


def pass_at_k_sizes(samples: int) -> list[int]:
    return sorted({samples, *(k for k in _PASS_AT_K if k < samples)})


def held_out_loss(losses: Sequence[tuple[float, int]]) -> Metric:
    """The mean loss per token, as in training, from each row's (summed loss, token count)."""
    total, tokens = (sum(column) for column in zip(*losses, strict=True))
    leave_one_out = [(total - loss) / (tokens - count or 1) for loss, count in losses]
    metric = Metric.from_jackknife(total / tokens, [loss / count for loss, count in losses], leave_one_out)
    return replace(metric, is_loss=True)


def combine_sets(
    by_set: Mapping[str, Mapping[str, Metric]], row_indices: Mapping[str, Sequence[int]], guards: Collection[str] = ()
) -> EvalScores:
    """A bare key is pooled over all sets but the `guards`. With several sets, each keeps its own as `<set>_<key>`."""
    num_rows = sum(map(len, row_indices.values()))
    pooled = {name: metrics for name, metrics in by_set.items() if name not in guards or len(by_set) == 1}
    combined = {
        key: _pool([(metrics[key], row_indices[name]) for name, metrics in pooled.items() if key in metrics], num_rows)
        for key in dict.fromkeys(key for metrics in pooled.values() for key in metrics)
    }
    if len(by_set) > 1:
        for name, metrics in by_set.items():
            add_metrics(combined, {f"{name}_{key}": metric for key, metric in metrics.items()})
    intervals = {key: bounds for key, metric in combined.items() if (bounds := _confidence_interval(metric))}
    unreadable = {(name, at) for name, metrics in by_set.items() for one in metrics.values() for at in one.unreadable}
    return EvalScores({key: metric.value for key, metric in combined.items()}, intervals, by_set, len(unreadable))


def add_metrics(metrics: dict[str, Metric], more: Mapping[str, Metric]) -> None:
    if clash := metrics.keys() & more.keys():
        raise ScorerError(f"two scores are both called {min(clash)!r}. Rename a key, a function or a set")
    metrics.update(more)


def _pool(parts: Sequence[tuple[Metric, Sequence[int]]], num_rows: int) -> Metric:
    """One metric over several sets, each given with its row indices and weighted by its number of scored rows."""

    def in_row_order(by_set: list[Scores | None]) -> Scores | None:
        by_index: dict[int, float | None] = {}
        for scores, (_, indices) in zip(by_set, parts, strict=True):
            if scores is None:
                return None
            by_index.update(zip(indices, scores, strict=True))
        return [by_index.get(index) for index in range(num_rows)]

    metrics = [metric for metric, _ in parts]
    is_corpus = any(metric.pseudovalues for metric in metrics)
    weights = [len(drop_missing(metric.scores) if metric.scores else indices) for metric, indices in parts]
    return Metric(
        value=fmean([metric.value for metric in metrics], weights) if len(metrics) > 1 else metrics[0].value,
        scores=in_row_order([metric.scores for metric in metrics]),
        pseudovalues=in_row_order([metric.pseudovalues or metric.scores for metric in metrics]) if is_corpus else None,
        is_loss=metrics[0].is_loss,
    )


def _confidence_interval(metric: Metric) -> tuple[float, float] | None:
    if metric.scores is None:
        return None
    values = drop_missing(metric.pseudovalues or metric.scores)
    if metric.is_loss:
        bounds = interval(values, is_proportion=False)
        return None if bounds is None else (max(bounds[0], 0), bounds[1])
    return interval(values, is_proportion=_all_between_0_and_1(metric.scores))


def _all_between_0_and_1(scores: Scores) -> bool:
    return all(0 <= score <= 1 for score in drop_missing(scores))
