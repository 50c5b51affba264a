"""What a reader sees a metric called. In files and trackers the main score is `final`, whichever scorer gave it."""

from collections.abc import Collection, Mapping

from sft.run.evaluation import Evaluation


def describe_scores(evaluation: Evaluation, scorers: str) -> str:
    """Each score once: `final` may repeat a scorer's, and a mean over one of several sets repeats that set's."""
    names, shown = name_beside_training_loss(evaluation, scorers), evaluation.metrics
    if len(evaluation.sets) > 1:
        shown = {key: value for key, value in shown.items() if len(evaluation.pooled_sets(key)) != 1}
    metrics = {names[key]: value for key, value in shown.items()}
    intervals = {names[key]: bounds for key, bounds in evaluation.intervals.items()}
    return evaluation.model_copy(update={"metrics": metrics, "intervals": intervals}).describe()


def name_beside_training_loss(evaluation: Evaluation, scorers: str) -> dict[str, str]:
    """For the terminal, whose progress has a `loss` of its own."""
    return name_evaluation_metrics(evaluation, scorers) | {"loss": "evaluation loss"}


def name_evaluation_metrics(evaluation: Evaluation, scorers: str) -> dict[str, str]:
    """`scorers` is `--score`, which holds for a set that does not record its own."""
    own = {name: getattr(evaluation.by_set.get(name), "score", None) or scorers for name in evaluation.sets}
    pooled = {own[name] for name in evaluation.pooled_sets("final")} or {scorers}
    return name_metrics(evaluation.metrics, own, pooled.pop() if len(pooled) == 1 else "")


def name_metrics(keys: Collection[str], sets: Mapping[str, str], scorers: str) -> dict[str, str]:
    """`final` takes the name of its scorer, and that of one of `sets` of its own."""
    renamed = {"final": _name_of_final(keys, scorers)}
    for name, own in sets.items():
        own_keys = [key.removeprefix(f"{name}_") for key in keys if key.startswith(f"{name}_")]
        renamed[f"{name}_final"] = f"{name}_{_name_of_final(own_keys, own)}"
    return {key: renamed.get(key, key) for key in keys}


def _name_of_final(keys: Collection[str], scorers: str) -> str:
    functions = [spec.strip().rpartition(":")[2] for spec in scorers.split(",")]
    function = next((name for name in functions if name in keys), functions[0])
    name = function.rpartition(".")[2]
    if not name.isidentifier():  # Such as a lambda.
        name = "score"
    if len(functions) == 1 and name in keys:  # The function returns another score under its own name.
        name += " (main score)"
    return name
