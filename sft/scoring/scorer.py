"""Calling a score function, and accepting only real scores from it."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sft.errors import InputError, ScorerError, one_line

ScoreFunction = Callable[[list[str], list[str]], Mapping[str, Any]]


def name_of(function: ScoreFunction) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


@dataclass(frozen=True)
class Scorer:
    function: ScoreFunction
    metric: str

    def score(self, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        return self._selectable(self._call(predictions, references))

    def rehearse(self, references: Sequence[str], otherwise: str | None = None) -> "Scorer":
        """Score the references against themselves, to find a broken function before any training.

        Returns this scorer, or one for the metric `otherwise` if that is given and ours is not in the result.
        """
        try:
            result = self._call(references, references)
            scorer = Scorer(self.function, otherwise) if otherwise and self.metric not in result else self
            scorer._selectable(result)
        except ScorerError as error:
            raise InputError(f"The score function failed a trial on the references: {error}.") from error
        return scorer

    def _call(self, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        try:
            # Copies, so that a function which sorts or pops its arguments cannot change what is saved.
            result = self.function(list(predictions), list(references))
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise ScorerError(f"it raised {one_line(error)} ({frame.filename}:{frame.lineno})") from error
        if not isinstance(result, Mapping):
            raise ScorerError(f"it returned a {type(result).__name__}, not a dict like {{'final': 0.8}}")
        return {str(key): _number(key, value) for key, value in result.items()}

    def _selectable(self, result: dict[str, float]) -> dict[str, float]:
        if self.metric not in result:
            keys = ", ".join(map(repr, result)) or "none"
            raise ScorerError(
                f"its result has no {self.metric!r}, which picks the best checkpoint. Its keys are: {keys}. "
                "Return that key, or select another with --metric"
            )
        return result


def _number(key: object, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ScorerError(f"its {key!r} is {value!r:.60}, not a finite number")
    return number
