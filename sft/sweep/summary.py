"""How a sweep ended: its ranking, the spread between seeds, and `comparison.html`. Imports no torch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from sft.errors import EXIT_UNSCORED
from sft.log import escape_control_chars
from sft.run.comparison import Comparison
from sft.run.inherit import policy_of
from sft.run.metric_names import describe_scores
from sft.run.ranking import Ranking, rank_runs
from sft.run.report.evaluations import RowTable
from sft.run.report.page import write_page
from sft.run.report.runs import RunView
from sft.run.summary import RunSummary
from sft.sweep.folder import SweepFolder, TrialResult, read_results
from sft.sweep.grid import SEED_KEYS, Trial, name_of
from sft.training.inputs import policy_for


def find_winner(trials: Sequence[Trial], results: Sequence[TrialResult]) -> Trial | None:
    """The trial with the best score, even if its lead is too close to call."""
    first = results[0]
    return None if first.score is None else next(trial for trial in trials if trial.name == first.folder)


class SweepSummary:
    def __init__(self, folder: SweepFolder, trials: Sequence[Trial]) -> None:
        self._folder, self._rows, self._scorers = folder, RowTable(), trials[0].settings.score
        self._results = read_results(trials)
        runs = {trial.name: trial.run for trial in trials}
        self._views = []
        for result in self._results:
            view = RunView(runs[result.folder], policy_of(runs[result.folder]), self._rows)
            view.update()
            view.record = view.record.model_copy(update={"status": result.status})
            self._views.append(view)
        self.winner = find_winner(trials, self._results)
        self.winner_summary = RunSummary(self.winner.run, policy_of(self.winner.run)) if self.winner else None
        self._unscored = [
            result.folder
            for result in self._results
            if not result.error and any(score.status != "scored" for score in runs[result.folder].scores())
        ]
        self.ranking = self._rank(policy_for(trials[0].settings).lower_is_better)

    @property
    def exit_status(self) -> int:
        """A trial that diverges is a result like any other, as long as one is left."""
        if self.winner_summary is None:
            return 1
        return EXIT_UNSCORED if self._unscored or self.winner_summary.untested else 0

    def write_comparison(self) -> None:
        write_page(self._folder.comparison, self._views, self._rows, self.ranking)

    def text(self) -> str:
        lines = replace(self.ranking, comparisons=self.ranking.comparisons[:1]).lines()
        lines += [f"Warning: {name} has a step with no score. The same command tries again." for name in self._unscored]
        if winner := self.winner_summary:
            lines += [f"Warning: {winner.folder.name}: {warning}" for warning in winner.warnings()]
            if winner.test:
                scores = describe_scores(winner.test, self._scorers)
                lines.append(f"Test set, {winner.folder.name} at step {winner.test.step}: {scores}")
        lines.append(f"Comparison: {self._folder.comparison}")
        lines.append(f"Best model: {self._folder.best}" if self.winner else "No best model: no trial has a score.")
        return escape_control_chars("\n".join(lines))

    def _rank(self, lower_is_better: bool) -> Ranking:
        """The winner was picked from every step of every trial, so each test allows for that many."""
        guarded = [] if self._results[0].failed_guards else [one for one in self._results if one.failed_guards]
        names = {one.folder for one in self._results if one.score is not None and one not in guarded}
        runs = [view.result() for view in self._views]
        num_steps = sum(run.num_steps for run in runs if run.name in names)
        ranking = rank_runs(
            [
                replace(run, num_steps=num_steps) if run.name in names else replace(run, best=None, best_step=None)
                for run in runs
            ]
        )
        return replace(
            ranking,
            verdicts=[*ranking.verdicts, *map(_guard_verdict, guarded), *compare_seeds(self._results, lower_is_better)],
            untested=[result.folder for result in self._results[1:]],
        )


def _guard_verdict(result: TrialResult) -> Comparison:
    guards = ", ".join(result.failed_guards)
    evidence = f"It scores {result.score:.4f}, but each of its steps fails a guard. The best is worse on {guards}."
    return Comparison("worse", f"{result.folder} is not ranked.", evidence)


def compare_seeds(results: Sequence[TrialResult], lower_is_better: bool) -> list[Comparison]:
    """The spread of each setting over its seeds, best mean first. The test on rows cannot see that noise."""
    scores = defaultdict(list)
    for result in results:
        if result.score is not None and result.settings.keys() & SEED_KEYS:
            others = {key: value for key, value in result.settings.items() if key not in SEED_KEYS}
            scores[name_of(others) or "The score"].append(result.score)
    sign = -1 if lower_is_better else 1
    signed = {name: [sign * score for score in own] for name, own in scores.items()}
    names = sorted(scores, key=lambda name: -fmean(signed[name]))
    if not any(len(own) > 1 for own in scores.values()):
        return []
    spreads = [Comparison("unknown", f"{name}, by seed:", _describe_spread(scores[name])) for name in names]
    leader, *rest = names
    if not rest:
        return spreads
    if close := [name for name in rest if max(signed[name]) >= min(signed[leader])]:
        evidence = f"Its scores overlap with those of {'; '.join(close)}."
        return [Comparison("unclear", f"{leader} has the best mean, but seeds matter as much.", evidence), *spreads]
    evidence = "Each of its scores is ahead of every score of the other settings."
    return [Comparison("unknown", f"{leader} has the best mean.", evidence), *spreads]


def _describe_spread(scores: Sequence[float]) -> str:
    if len(scores) == 1:
        return f"{scores[0]:.4f}, from the only one that finished."
    return (
        f"mean {fmean(scores):.4f}, standard deviation {stdev(scores):.4f}, "
        f"{min(scores):.4f} to {max(scores):.4f} over {len(scores)} seeds."
    )
