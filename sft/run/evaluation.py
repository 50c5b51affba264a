"""The content of `eval_steps/eval_<step>.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from sft.errors import ScorerError
from sft.scoring.metrics import Metric
from sft.scoring.scorer import EvalSample, Scorer

EvalStatus = Literal["pending", "answered", "scored", "failed"]

_PHASES_OUTSIDE_SWAP = {"start", "generate", "loss", "score"}


def swap_seconds(seconds: dict[str, float]) -> float:
    """The time spent on offloading, weight sync, sleep and wake. Starting the engine is not counted."""
    return sum(spent for phase, spent in seconds.items() if phase not in _PHASES_OUTSIDE_SWAP)


class AnsweredRow(BaseModel):
    id: str
    set: str = "eval"
    samples: list[str]
    """The complete answers, including any reasoning. Plain text has none."""
    finish_reasons: list[str]
    lengths: list[int] = []
    scores: dict[str, float] = {}
    pseudovalues: dict[str, float] = {}
    """This row's jackknife pseudovalue for each corpus-level metric. Intervals and tests use it in place of a score."""
    loss: tuple[float, int] | None = None
    """The summed loss on the reference, and the number of tokens."""
    prompt: str = ""
    columns: dict[str, Any] = {}


class SetRecord(BaseModel):
    """How one set was answered and is judged. Where all sets are scored alike, it has only `decoding`."""

    decoding: dict[str, Any] = {}
    score: str | None = None
    """Its scorers, as in `--score`."""
    metric: str | None = None
    """The key of its own score."""
    lower_is_better: bool = False
    guard: bool = False


@dataclass(frozen=True, eq=False)
class GuardScores:
    """One step's scores on a guard set. Two are equal only if they are one object, so a test of them can be cached."""

    by_row: dict[str, float]
    """By id. For a corpus-level metric they are the pseudovalues."""
    lower_is_better: bool
    is_proportion: bool
    num_sets: int
    """In the evaluation, which is what a test on one of them allows for."""


class Evaluation(BaseModel):
    step: int
    status: EvalStatus
    """`answered` has answers and no score; `failed` has no answers that can be trusted."""
    error: str | None = None
    metrics: dict[str, float] = {}
    intervals: dict[str, tuple[float, float]] = {}
    unreadable: int = 0
    """The number of answers in which a built-in scorer found no result. They are scored as wrong."""
    checksum: str | None = None
    decoding: dict[str, Any] = {}
    by_set: dict[str, SetRecord] = {}
    seconds: dict[str, float] = {}
    predictions: list[str] = []
    reference: list[str] = []
    rows: list[AnsweredRow] = []

    @property
    def cut_off_share(self) -> float:
        reasons = [reason for row in self.rows for reason in row.finish_reasons]
        return reasons.count("length") / len(reasons) if reasons else 0.0

    @property
    def num_answers(self) -> int:
        return sum(len(row.samples) for row in self.rows)

    @property
    def answer_tokens(self) -> float | None:
        lengths = [length for row in self.rows for length in row.lengths]
        return fmean(lengths) if lengths else None

    @property
    def fp8(self) -> bool:
        """Whether the engine had to quantize the weights that answered."""
        return self.decoding.get("weights") == "fp8"

    @property
    def sets(self) -> list[str]:
        return list(dict.fromkeys(row.set for row in self.rows))

    @property
    def guards(self) -> list[str]:
        return [name for name, record in self.by_set.items() if record.guard]

    @property
    def guard_scores(self) -> dict[str, GuardScores]:
        scores = {}
        for name in self.guards if self.status == "scored" else ():
            key, rows = str(self.by_set[name].metric), [row for row in self.rows if row.set == name]
            by_row = {row.id: row.pseudovalues.get(key, row.scores[key]) for row in rows if key in row.scores}
            is_proportion = key != "loss" and all(0 <= row.scores.get(key, 0) <= 1 for row in rows)
            scores[name] = GuardScores(by_row, self.by_set[name].lower_is_better, is_proportion, len(self.by_set))
        return scores

    def metric_of(self, name: str, key: str) -> str:
        """What `metrics` calls one set's own score."""
        return f"{name}_{key}" if len(self.sets) > 1 else key

    def pooled_sets(self, key: str) -> list[str]:
        """The sets that a key without a set's name covers."""
        sets = self.sets
        return [
            name for name in sets if len(sets) == 1 or (name not in self.guards and f"{name}_{key}" in self.metrics)
        ]

    def own_score(self, name: str, metric: str, lower_is_better: bool) -> tuple[str, bool]:
        """The key that a set is judged by and whether lower is better, given those that pick the best step."""
        if (record := self.by_set.get(name)) and record.metric:
            return record.metric, record.lower_is_better
        _, key = self.locate(metric)
        if key == "loss" and len(self.sets) > 1 and self.metric_of(name, "final") in self.metrics:
            return "final", False
        return key, lower_is_better

    def without_text(self) -> "Evaluation":
        """A copy with only the rows that were answered. It has to be scored again."""
        kept = [index for index, row in enumerate(self.rows) if row.samples]
        columns = {
            name: [getattr(self, name)[index] for index in kept] for name in ("rows", "predictions", "reference")
        }
        return self.model_copy(update=columns)

    def eval_samples(self, with_scores: bool = False) -> list[EvalSample]:
        guards = self.guards
        return [
            EvalSample(
                samples=row.samples,
                reference=reference,
                location=f"row {row.id} of {row.set}",
                set=row.set,
                prompt=row.prompt,
                columns=row.columns,
                loss=row.loss,
                saved_scores=row.scores if with_scores else {},
                guard=row.set in guards,
            )
            for row, reference in zip(self.rows, self.reference, strict=True)
        ]

    def scored_by(self, scorer: Scorer, same_judge: bool = False) -> "Evaluation":
        """A scored copy. If the scorer fails, the copy has the status `answered` and the error.

        With `same_judge`, the scoring flags are those of the saved scores, so a judge's scores are kept.
        """
        try:
            scores = scorer.score(self.eval_samples(with_scores=same_judge))
        except ScorerError as error:
            return self.model_copy(update={"status": "answered", "error": f"the score function failed: {error}"})
        indices = {name: count() for name in scores.by_set}
        rows = [row.model_copy(update=_row_scores(next(indices[row.set]), scores.by_set[row.set])) for row in self.rows]
        changes = {
            "metrics": scores.metrics,
            "intervals": scores.intervals,
            "unreadable": scores.unreadable,
            "rows": rows,
        }
        return self.model_copy(update={"status": "scored", "error": None, **changes})

    def locate(self, metric: str) -> tuple[str | None, str]:
        """The set that a metric covers, or None if it covers all sets, and the metric's key in the rows' scores."""
        keys = {key for row in self.rows for key in row.scores}
        candidates = [name for name in self.sets if metric.startswith(f"{name}_")]
        if metric in keys or not candidates:
            return None, metric
        # One set's name may be a prefix of another's. Prefer the one that leaves a known key, and then the longer.
        name = max(candidates, key=lambda name: (metric.removeprefix(f"{name}_") in keys, len(name)))
        return name, metric.removeprefix(f"{name}_")

    def describe(self) -> str:
        """Each metric, with its 95% interval in brackets, and the count of answers that could not be read."""
        bounds = {key: f" [{low:.4f}, {high:.4f}]" for key, (low, high) in self.intervals.items()}
        scores = ", ".join(f"{key} {value:.4f}{bounds.get(key, '')}" for key, value in self.metrics.items())
        return "; ".join(filter(None, [scores, self.describe_unreadable()]))

    def describe_unreadable(self) -> str:
        """Empty if every answer was read."""
        answers = self.num_answers
        return f"{self.unreadable} of {answers} answers could not be read and count as wrong" if self.unreadable else ""


@dataclass(frozen=True)
class StepScore:
    """All that picking the best step needs of an evaluation. Of its rows, that is only the guards' scores."""

    step: int
    status: EvalStatus
    metrics: dict[str, float]
    checksum: str | None = None
    error: str | None = None
    guard_scores: dict[str, GuardScores] = field(default_factory=dict)

    @classmethod
    def of(cls, evaluation: Evaluation) -> "StepScore":
        metrics, guard_scores = dict(evaluation.metrics), evaluation.guard_scores
        return cls(evaluation.step, evaluation.status, metrics, evaluation.checksum, evaluation.error, guard_scores)


def _row_scores(index: int, metrics: Mapping[str, Metric]) -> dict[str, dict[str, float]]:
    def column(name: str) -> dict[str, float]:
        columns = {key: getattr(metric, name) for key, metric in metrics.items()}
        return {key: values[index] for key, values in columns.items() if values and values[index] is not None}

    return {"scores": column("scores"), "pseudovalues": column("pseudovalues")}
