"""What a run came to, for a program and for a reader."""

from pathlib import Path

from sft.run.folder import RunFolder
from sft.run.selection import Selection


class Outcome:
    def __init__(self, run: RunFolder, selection: Selection) -> None:
        self._selection = selection
        self._evaluations = run.evaluations()
        self.folder = run.path
        self.best_step = selection.best_step(self._evaluations)
        self.best_model: Path | None = None if self.best_step is None else run.best
        self.metrics = {e.step: e.metrics for e in self._evaluations if e.status == "scored"}
        self.unscored = {e.step: e.error for e in self._evaluations if e.status != "scored"}

    def warnings(self) -> list[str]:
        merits, metric = self._selection.merits(self._evaluations), self._selection.metric
        found = [f"Step {step} has no score: {error}" for step, error in self.unscored.items()]
        if len(merits) > 1 and len(set(merits.values())) == 1:
            found.append(
                f"{metric} never moved. Compare the predictions in eval_steps/ with their references, "
                "and check the score function and --learning_rate."
            )
        elif self.best_step is not None and 0 in merits and merits[self.best_step] <= merits[0]:
            found.append(f"No step beat step 0 on {metric}: best/ is no better than the model you started with.")
        return found

    def summary(self) -> str:
        others = [key for metrics in self.metrics.values() for key in metrics]
        keys = list(dict.fromkeys([self._selection.metric, *others]))
        table = [["step", *keys, "cut off", ""]]
        for e in self._evaluations:
            scores = [f"{e.metrics[key]:.4f}" if key in e.metrics else "-" for key in keys]
            note = {0: "baseline", self.best_step: "best"}.get(e.step, "")
            cut_off = f"{e.cut_off_share:.0%}" if e.rows else "-"
            table.append([str(e.step), *scores, cut_off, "no score" if e.step in self.unscored else note])
        widths = [max(len(row[column]) for row in table) for column in range(len(keys) + 2)]
        lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in table]
        lines += [f"Warning: {warning}" for warning in self.warnings()]
        lines.append(f"Best model: {self.best_model}" if self.best_model else "No best model: no step was scored.")
        return "\n".join(lines)
