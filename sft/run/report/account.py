"""One run, as the page needs it."""

import math
from dataclasses import asdict, replace
from itertools import accumulate
from statistics import fmean
from typing import Any

from sft.run.comparison import Standing, ranking, verdicts
from sft.run.evaluation import swap_seconds
from sft.run.folder import RunFolder
from sft.run.report.sheet import Rows, Sheet, script_safe
from sft.run.selection import Selection
from sft.run.training_log import LoggedStep, read_steps
from sft.scoring.meanings import meanings

MOST_CHARACTERS = 60_000_000
_MOST_POINTS = 400
_NOT_SHOWN = {"trainer", "vllm", "judge_url"}
"""A report gets passed around, and these may name private hosts."""


class Account:
    def __init__(self, run: RunFolder, selection: Selection, rows: Rows, name: str | None = None) -> None:
        self.name, self.selection = name or run.path.name, selection
        self._run, self._rows = run, rows
        self._sheets: dict[tuple[str, int, int, int], Sheet] = {}

    @property
    def scoring(self) -> list[Any]:
        """Two runs' scores mean the same only where this is equal. The first scorer is the one behind `final`."""
        settings, metric = self._run.record().get("settings", {}), self.selection.metric
        scorers = [spec.strip() for spec in settings.get("score", "").split(",")]
        judge = [settings.get("judge_model"), settings.get("rubric")]
        return [metric, self.selection.lower_is_better, scorers[:1] if metric == "final" else scorers, *judge]

    @property
    def tries(self) -> int:
        return len(self._standings().keys() - {0})

    def update(self) -> None:
        """Read the evaluations that are new or have changed."""
        sheets = {}
        for path in self._run.path.glob("eval_steps/eval_*.json"):
            step, file = path.stem.removeprefix("eval_"), path.stat()
            version = step, file.st_ino, file.st_mtime_ns, file.st_size
            if version in self._sheets:
                sheets[version] = self._sheets[version]
            elif step.isdecimal() and (evaluation := self._run.evaluation(int(step))):
                sheets[version] = Sheet.of(evaluation, self.selection, self._rows)
        self._sheets = dict(sorted(sheets.items(), key=lambda item: item[1].step))

    def best(self) -> Standing | None:
        standings = self._standings()
        steps = ranking(standings, self.selection)
        return replace(standings[steps[0]], name=f"{self.name} (step {steps[0]})") if steps else None

    def encoded(self) -> str:
        sheets, steps = list(self._sheets.values()), read_steps(self._run.training_log)
        standings, settings = self._standings(), self._run.record().get("settings", {})
        best = next(iter(ranking(standings, self.selection)), None)
        content: dict[str, Any] = {
            "name": self.name,
            "settings": {name: value for name, value in settings.items() if name not in _NOT_SHOWN},
            "metric": self.selection.metric,
            "scoring": str(self.scoring),
            "lowerIsBetter": self.selection.lower_is_better,
            "meanings": meanings(settings.get("score", "")),
            "best": best,
            "rule": next((sheet.rule for sheet in sheets if sheet.standing), ""),
            "verdicts": [asdict(verdict) for verdict in verdicts(standings, self.selection)],
            "loss": _loss_curve(steps),
            "seconds": _seconds(steps, sheets),
        }
        in_full = _within_budget(sheets, best)
        encoded = ",".join(sheet.in_full if sheet.step in in_full else sheet.in_brief for sheet in sheets)
        return f'{script_safe(content)[:-1]},"sheets":[{encoded}]}}'

    def _standings(self) -> dict[int, Standing]:
        return {sheet.step: sheet.standing for sheet in self._sheets.values() if sheet.standing}


def _within_budget(sheets: list[Sheet], best: int | None) -> set[int]:
    """The steps whose answers the page has room for: the baseline, the best, and then the newest."""
    ranked = sorted(sheets, key=lambda sheet: (sheet.step not in (0, best), -sheet.step))
    totals = accumulate(len(sheet.in_full) for sheet in ranked)
    return {s.step for s, total in zip(ranked, totals, strict=True) if total <= MOST_CHARACTERS or s.step in (0, best)}


def _loss_curve(steps: list[LoggedStep]) -> list[tuple[int, float]]:
    """A long run's losses are averaged over equal stretches."""
    finite = [step for step in steps if math.isfinite(step["loss"])]
    size = math.ceil(len(finite) / _MOST_POINTS) or 1
    stretches = [finite[start : start + size] for start in range(0, len(finite), size)]
    return [(stretch[-1]["step"], fmean(step["loss"] for step in stretch)) for stretch in stretches]


def _seconds(steps: list[LoggedStep], sheets: list[Sheet]) -> dict[str, float]:
    """The training log's clock runs through evaluations, and starts again when a run is resumed."""
    evaluating = {sheet.step: sum(sheet.seconds.values()) for sheet in sheets}
    training = last = 0.0
    for step in steps:
        passed = step["seconds"] - last if step["seconds"] >= last else step["seconds"]
        training += max(0, passed - evaluating.get(step["step"] - 1, 0))
        last = step["seconds"]

    def spent(*phases: str) -> float:
        return sum(sheet.seconds.get(phase, 0) for sheet in sheets for phase in phases)

    return {
        "Training and saving": training,
        "Answering": spent("generate"),
        "Scoring": spent("score", "loss"),
        "Swapping": sum(swap_seconds(sheet.seconds) for sheet in sheets),
        "Starting vLLM": spent("start"),
    }
