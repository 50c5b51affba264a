"""Run folders made from given answers, with no model."""

from sft.run import training_log
from sft.run.evaluation import AnsweredRow, Evaluation, SetRecord
from sft.run.folder import RunFolder
from sft.scoring.loading import load_scorer
from sft.settings.evaluation import ScoringSettings


def evaluation(step, answers, references, score="exact"):
    """An answer that ends in an ellipsis was cut off."""
    rows = [
        AnsweredRow(
            id=f"r{n}",
            samples=[text],
            finish_reasons=["length" if text.endswith("...") else "stop"],
            lengths=[len(text)],
            prompt=f"Question {n}: {reference}?",
        )
        for n, (text, reference) in enumerate(zip(answers, references, strict=True))
    ]
    answered = Evaluation(
        step=step, status="answered", predictions=answers, reference=references, rows=rows, seconds={"generate": 2}
    )
    return answered.scored_by(load_scorer(ScoringSettings(score=score), "final"))


def run_with(path, references, answers_by_step, **settings):
    run = RunFolder(path)
    run.update(settings={"model": "tiny", "score": "exact", **settings})
    for step, answers in answers_by_step.items():
        run.save(evaluation(step, answers, references, settings.get("score", "exact")))
    run.logs.mkdir()
    steps = range(1, max(answers_by_step) + 1)
    training_log.append(
        run.training_log, [{"step": n, "loss": 1 / n, "learning_rate": 1, "seconds": 3 * n} for n in steps]
    )
    return run


def evaluation_of_sets(step, guards=(), lower=(), **right):
    """Each set has 60 rows, of which the first `right[name]` score 1."""
    rows = [
        AnsweredRow(id=str(n), set=name, samples=[str(int(n < count))], finish_reasons=["stop"], lengths=[1])
        for name, count in right.items()
        for n in range(60)
    ]
    by_set = {name: SetRecord(metric="final", guard=name in guards, lower_is_better=name in lower) for name in right}
    answered = Evaluation(step=step, status="answered", rows=rows, reference=["1"] * len(rows), by_set=by_set)
    return answered.scored_by(load_scorer(ScoringSettings(), ""))
