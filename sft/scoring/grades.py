"""From the scores of single answers to those of rows, of sets, and of all sets together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from sft.errors import ScorerError
from sft.scoring.results import Measure, Scores, known
from sft.scoring.statistics import interval, pass_at

_USUAL_K = (1, 5, 10, 100)


@dataclass(frozen=True)
class Grades:
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    by_row: dict[str, Measure]
    """The measures over all sets, with their scores in the order of the rows."""


def by_row(measures: Mapping[str, Measure], samples: int) -> dict[str, Measure]:
    """A row's score is the mean over its samples. They are not independent, so statistics count rows."""
    if samples == 1:
        return dict(measures)

    def rows(scores: Scores) -> list[list[float]]:
        return [known(scores[start : start + samples]) for start in range(0, len(scores), samples)]

    def means(scores: Scores | None) -> Scores | None:
        return scores and [fmean(row) if row else None for row in rows(scores)]

    result = {}
    for key, measure in measures.items():
        scores, pseudovalues = means(measure.scores), means(measure.pseudovalues)
        is_a_mean = scores and not pseudovalues
        result[key] = Measure.mean_of(scores or []) if is_a_mean else Measure(measure.value, scores, pseudovalues)
    final = measures.get("final")
    if final and final.scores and not final.pseudovalues and all(0 <= score <= 1 for score in known(final.scores)):
        for k in sorted({samples, *(k for k in _USUAL_K if k < samples)}):
            chances = [pass_at(k, len(row), row.count(1)) if len(row) >= k else None for row in rows(final.scores)]
            if known(chances):
                result[f"pass@{k}"] = Measure.mean_of(chances)
    return result


def held_out_loss(losses: Sequence[tuple[float, int]]) -> Measure:
    """The mean over tokens, as in training, from each row's sum and count."""
    total, tokens = (sum(column) for column in zip(*losses, strict=True))
    without_each = [(total - loss) / (tokens - count or 1) for loss, count in losses]
    measure = Measure.jackknifed(total / tokens, [loss / count for loss, count in losses], without_each)
    return replace(measure, is_loss=True)


def combined(measures: Mapping[str, Mapping[str, Measure]], places: Mapping[str, Sequence[int]]) -> Grades:
    """`measures` and the `places` of their rows are by set. A key without a set's name is over all rows."""
    keys = dict.fromkeys(key for found in measures.values() for key in found)
    count = sum(map(len, places.values()))
    overall = {
        key: _pooled([(found[key], places[name]) for name, found in measures.items() if key in found], count)
        for key in keys
    }
    every = dict(overall)
    for name, found in measures.items() if len(measures) > 1 else ():
        add_named(every, {f"{name}_{key}": measure for key, measure in found.items()})
    intervals = {key: bounds for key, measure in every.items() if (bounds := _interval(measure))}
    return Grades({key: measure.value for key, measure in every.items()}, intervals, overall)


def add_named(measures: dict[str, Measure], more: Mapping[str, Measure]) -> None:
    if clash := measures.keys() & more.keys():
        raise ScorerError(f"two scores are both called {min(clash)!r}. Rename a key, a function or a set")
    measures.update(more)


def _pooled(parts: Sequence[tuple[Measure, Sequence[int]]], count: int) -> Measure:
    def in_place(field: str) -> Scores | None:
        if any(getattr(measure, field) is None for measure, _ in parts):
            return None
        placed = {at: s for measure, places in parts for at, s in zip(places, getattr(measure, field), strict=True)}
        return [placed.get(at) for at in range(count)]

    weights = [len(known(measure.scores) if measure.scores else places) for measure, places in parts]
    value = fmean([measure.value for measure, _ in parts], weights) if len(parts) > 1 else parts[0][0].value
    return Measure(value, in_place("scores"), in_place("pseudovalues"), parts[0][0].is_loss)


def _interval(measure: Measure) -> tuple[float, float] | None:
    if measure.scores is None:
        return None
    values = known(measure.pseudovalues or measure.scores)
    if measure.is_loss:
        bounds = interval(values, is_share=False)
        return bounds and (max(bounds[0], 0), bounds[1])
    return interval(values, is_share=all(0 <= score <= 1 for score in known(measure.scores)))
