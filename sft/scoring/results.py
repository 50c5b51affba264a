"""What a score function may return, and accepting only real scores from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sft.errors import ScorerError

Scores = Sequence[float | None]
"""One for each answer or row. None is no score, and is left out of the mean."""


class BadReference(ValueError):
    """A built-in scorer can do nothing with the reference at an index."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


@dataclass(frozen=True)
class Measure:
    """One key of a result."""

    value: float
    scores: Scores | None = None
    pseudovalues: Scores | None = None
    """For a value that is not the mean of its scores: the jackknife's stand-ins, of which it is."""
    is_loss: bool = False
    """A loss has no upper bound, even where every row's happens to be below 1."""

    @classmethod
    def mean_of(cls, scores: Scores) -> "Measure":
        return cls(fmean(known(scores)), scores)

    @classmethod
    def jackknifed(cls, value: float, scores: Scores, without_each: Sequence[float]) -> "Measure":
        """`without_each` are the values that leaving out one answer at a time gives."""
        centre, others = fmean(without_each), len(without_each) - 1
        return cls(value, scores, [value + others * (centre - rest) for rest in without_each])


def known(scores: Scores) -> list[float]:
    return [score for score in scores if score is not None]


def measures_in(result: Any, count: int) -> dict[str, Measure]:
    """A key whose scores are all None is left out."""
    if not isinstance(result, Mapping):
        raise ScorerError(f"it returned a {type(result).__name__}, not a dict like {{'final': 0.8}}")
    measures = {}
    for key, value in result.items():
        if isinstance(value, Measure):
            measures[str(key)] = value
        elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            if len(value) != count:
                raise ScorerError(f"its {key!r} has {len(value)} scores for {count} predictions")
            scores = [None if item is None else _number(key, item) for item in value]
            if known(scores):
                measures[str(key)] = Measure.mean_of(scores)
        else:
            measures[str(key)] = Measure(_number(key, value))
    return measures


def _number(key: object, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e150:  # Larger ones would overflow on the way to an interval.
        raise ScorerError(f"its {key!r} is {value!r:.60}, not a finite number")
    return number
