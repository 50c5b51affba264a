"""Ranking runs by their best steps. The order in which they are given makes no difference."""

from collections.abc import Sequence
from dataclasses import dataclass

from sft.run.comparison import Comparison, MetricByRow, compare, lead
from sft.run.selection import BestCheckpointPolicy

_AGAINST_BASELINE = {"better": "beaten", "worse": "not beaten", "unclear": "too close to call", "unknown": "not tested"}
_MAX_NAMES = 5
"""In one sentence of a verdict. The table has them all."""


@dataclass(frozen=True)
class RunResult:
    """What the ranking needs of a run."""

    name: str
    status: str
    policy: BestCheckpointPolicy
    metric_name: str
    scoring: str
    """Two runs' scores are comparable only if this is equal."""
    scorer_revision: str | None
    best_step: int | None
    best: MetricByRow | None
    baseline: MetricByRow | None
    num_steps: int
    """The number of steps that the best was picked from."""
    test_score: str | None
    """As the table shows it."""

    def compare_to(self, other: MetricByRow, num_comparisons: int = 1) -> Comparison:
        assert self.best
        return compare(self.best, other, self.policy, max(self.num_steps, num_comparisons), self.metric_name)


@dataclass(frozen=True)
class Ranking:
    order: list[str]
    """The names of the runs, as in `table`."""
    table: list[list[str]]
    """Its first row is the header."""
    verdicts: list[Comparison]
    comparisons: list[Comparison]
    """The tests that the verdicts rest on."""
    untested: Sequence[str] = ()
    """The runs that were not meant to answer their test set."""

    def lines(self) -> list[str]:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        return [
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in self.table),
            *(f"{each.claim} {each.evidence}" for each in [*self.verdicts, *self.comparisons]),
        ]


def rank_runs(runs: Sequence[RunResult]) -> Ranking:
    """Runs are ranked only among those that are scored alike and share rows. The largest such group comes first."""
    runs = sorted(runs, key=lambda run: run.name)
    groups = [_rank_group(group) for group in _comparable_groups([run for run in runs if run.best])]
    verdicts, comparisons = [], []
    for group in groups:
        leader, *others = (run for _, run in group)
        tests = [_compare_runs(leader, other) for other in others]
        among = "" if len(groups) == 1 else f" among {_join([run.name for _, run in group])}"
        if verdict := _baseline_verdict([leader, *others], runs, among):
            verdicts.append(verdict)
        if others:
            verdicts.append(_winner_verdict(leader, others, tests, among))
        if verdict := _revision_verdict(leader, others):
            verdicts.append(verdict)
        comparisons += tests
        if group is not groups[0]:
            comparisons.append(_compare_runs(leader, groups[0][0][1]))
    if not groups or len(groups[0]) == 1:
        reason = "No two that have a trained step with a score are scored alike and share rows."
        if len(groups) < 2:
            reason = f"{f'Only {groups[0][0][1].name}' if groups else 'None'} has a trained step with a score."
        verdicts.append(Comparison("unknown", "The runs cannot be ranked.", reason))
    placed = [(str(rank) if len(group) > 1 else "-", run) for group in groups for rank, run in group]
    placed += [("-", run) for run in runs if not run.best]
    return Ranking([run.name for _, run in placed], _table(placed), verdicts, comparisons)


def _lead(run: RunResult, other: RunResult) -> float | None:
    """None if the two cannot be compared."""
    if not (run.best and other.best) or run.scoring != other.scoring:
        return None
    return lead(run.best, other.best, run.policy)


def _comparable_groups(runs: Sequence[RunResult]) -> list[list[RunResult]]:
    groups: list[list[RunResult]] = []
    for run in runs:
        linked = [group for group in groups if any(_lead(run, other) is not None for other in group)]
        groups = [group for group in groups if group not in linked]
        groups.append([*(other for group in linked for other in group), run])
    return sorted(groups, key=lambda group: (-len(group), min(run.name for run in group)))


def _rank_group(group: Sequence[RunResult]) -> list[tuple[int, RunResult]]:
    """A run's rank is one more than the number that lead it, each on the rows that the two share.

    Their own scores would favour the run that had the easier rows.
    """
    ranks = [(1 + sum((_lead(other, run) or 0) > 0 for other in group), run) for run in group]
    return sorted(ranks, key=lambda ranked: (ranked[0], ranked[1].name))


def _compare_runs(run: RunResult, other: RunResult) -> Comparison:
    assert other.best
    if run.scoring != other.scoring:
        claim = f"{run.name} cannot be tested against {other.name}."
        return Comparison("unknown", claim, "They differ in the scorer, --metric or the judge.")
    return run.compare_to(other.best, other.num_steps)


def _winner_verdict(leader: RunResult, others: list[RunResult], tests: list[Comparison], among: str) -> Comparison:
    """A winner passes the test against every other run, so the number of runs needs no further correction."""
    beaten = [run.name for run, test in zip(others, tests, strict=True) if test.kind == "better"]
    untested = [run.name for run, test in zip(others, tests, strict=True) if test.kind == "unknown"]
    close = [run.name for run in others if run.name not in beaten + untested]
    evidence = [f"{leader.name} is better than {_join(beaten)}, by more than noise."] if beaten else []
    if untested:
        evidence.append(f"{leader.name} cannot be tested against {_join(untested)}.")
    if close:
        evidence.insert(0, "No run is better than all the others by more than noise.")
        return Comparison("unclear", f"{_join([leader.name, *close])} are too close to call.", " ".join(evidence))
    if untested:
        return Comparison("unknown", f"There is no proven winner{among}.", " ".join(evidence))
    return Comparison("better", f"{leader.name} wins{among}.", " ".join(evidence))


def _revision_verdict(leader: RunResult, others: list[RunResult]) -> Comparison | None:
    """The runs are ranked all the same, because the revision also changes with edits that move no score."""
    differing = [run.name for run in others if run.scorer_revision != leader.scorer_revision]
    if not differing:
        return None
    return Comparison(
        "unknown",
        f"The scorer's code may not be the same for {leader.name} as for {_join(differing)}.",
        "That alone could decide the ranking. To check, give each best step's file in eval_steps/ to `sft score`.",
    )


def _baseline_verdict(group: list[RunResult], runs: Sequence[RunResult], among: str) -> Comparison | None:
    """The runs may have begun with different models, so the one to beat is the best of all their steps 0."""
    leader = group[0]
    assert leader.best
    leads = [
        (margin, run.name, run.baseline)
        for run in runs
        if run.baseline and run.scoring == leader.scoring
        if (margin := lead(leader.best, run.baseline, leader.policy)) is not None
    ]
    if not leads:
        return None
    # Of equal baselines, the leader's own is named.
    margin, owner, baseline = min(leads, key=lambda entry: (entry[0], entry[1] != leader.name))
    tests = [run.compare_to(baseline) for run in group]
    if any(test.kind == "better" for test in tests) or (tests[0].kind == "unknown" and margin > 0):
        return None
    beats_its_own = any(run.baseline and run.compare_to(run.baseline).kind == "better" for run in group)
    model = f"the untrained model of {owner}" if beats_its_own else "the untrained model"
    subject = f"{leader.name} does not beat" if among and len(group) == 1 else f"No run{among} beats"
    claim = f"{subject} {model}{' by more than noise' if margin > 0 else ''}."
    return Comparison("worse", claim, f"{tests[0].claim} {tests[0].evidence}")


def _table(placed: list[tuple[str, RunResult]]) -> list[list[str]]:
    names = {run.metric_name for _, run in placed}
    header = ["rank", "run", next(iter(names)) if len(names) == 1 else "score", "best step", "rows", "untrained model"]
    table = [[*header, "test set", "status"]]
    for rank, run in placed:
        unit = "" if len(names) == 1 else f" {run.metric_name}"
        baseline = f"{run.baseline.value:.4f}" if run.baseline else "-"
        if run.best and run.baseline:
            baseline += f", {_AGAINST_BASELINE[run.compare_to(run.baseline).kind]}"
        scored = run.best or run.baseline
        table.append(
            [
                rank,
                run.name,
                f"{run.best.value:.4f}{unit}" if run.best else "-",
                str(run.best_step or "none"),
                f"{len(scored.rows or scored.answered):,}" if scored else "-",
                baseline,
                run.test_score or "-",
                run.status,
            ]
        )
    if all(run.test_score is None for _, run in placed):
        return [[*row[:-2], row[-1]] for row in table]
    return table


def _join(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMES:
        names = [*names[: _MAX_NAMES - 1], f"{len(names) - _MAX_NAMES + 1} others"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
