"""TRL's `eval_dataset` and `metric_for_best_model`, as our rows, scorer and choice of the best step."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from datasets import Dataset

from sft.data.rows import Row
from sft.data.trl_datasets import load_trl_eval_rows
from sft.errors import InputError, ScorerError
from sft.evaluation.eval_set import EvalSuite
from sft.run.folder import RunFolder
from sft.run.selection import BestCheckpointPolicy
from sft.scoring.loading import load_scorer
from sft.scoring.metrics import EvalScores
from sft.scoring.scorer import EvalSample, ScoreFunction, Scorer
from sft.settings import EvaluationSettings, resolve
from sft.training.recipe import SCORE_DRIVEN_SCHEDULERS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrlScorer(Scorer):
    """Adds the metrics that TRL would report."""

    only_set: str | None = None
    """The name in a dict of one dataset. TRL puts it before each metric, as we do only with several."""
    losses: dict[str, float] = field(default_factory=dict)
    """TRL's own, by metric, if one of them picks the best step. The trainer updates them before each evaluation."""

    def _score_all_sets(self, eval_samples: Sequence[EvalSample], dry_run: bool) -> EvalScores:
        scores = super()._score_all_sets(eval_samples, dry_run)
        losses = dict(self.losses)
        self.losses.update(dict.fromkeys(losses, math.nan))  # They must never be taken for another step's.
        if not (dry_run or all(map(math.isfinite, losses.values()))):
            raise ScorerError("this step has no finite loss on eval_dataset")
        named = {f"{self.only_set}_{key}": value for key, value in scores.metrics.items() if self.only_set}
        own = scores.metrics | named
        return replace(scores, metrics=own | {key: loss for key, loss in losses.items() if key not in own})

    def for_saved(self, metrics: Mapping[str, float]) -> "TrlScorer":
        return replace(self, losses={key: metrics.get(key, math.nan) for key in self.losses})

    def for_dataset(self, eval_dataset: Any, with_losses: bool) -> "TrlScorer":
        names = list(eval_dataset) if isinstance(eval_dataset, dict) else []
        losses = dict.fromkeys(by_loss_name(eval_dataset), math.nan) if with_losses else {}
        return replace(self, only_set=str(names[0]) if len(names) == 1 else None, losses=losses)


def by_loss_name(eval_dataset: Any) -> dict[str, Any]:
    """Each dataset, under the name that TRL gives its loss."""
    if isinstance(eval_dataset, dict):
        return {f"{name}_loss": dataset for name, dataset in eval_dataset.items()}
    return {"loss": eval_dataset}


def load_eval_sets(eval_dataset: Any, text_key: str, legacy: bool = False) -> tuple[list[Row], bool]:
    """The rows of one dataset or a dict of them, and whether TRL applies the chat template to them."""
    if not isinstance(eval_dataset, dict):
        return load_trl_eval_rows(eval_dataset, legacy, text_key)
    rows, kinds = [], set()
    for name, dataset in eval_dataset.items():
        where = f"eval_dataset[{name!r}]"
        try:
            own_rows, is_chat = load_trl_eval_rows(dataset, legacy, text_key)
        except InputError as error:
            raise InputError(str(error).replace("eval_dataset", where, 1)) from None
        rows += [replace(row, set=str(name), location=row.location.replace("eval_dataset", where)) for row in own_rows]
        if not own_rows[0].is_text:  # A document is read in the same way beside either kind.
            kinds.add(is_chat)
    if not rows or len(kinds) > 1:
        raise InputError("eval_dataset must have datasets, and all of them plain text or all conversations.")
    return rows, any(kinds)


def warn_if_trl_renders_otherwise(prepared: Any, eval_suite: EvalSuite, args: Any, collate: Any) -> None:
    """`collate` is given for rows with images, which get their tokens only from it."""
    for name, rows in (prepared if isinstance(prepared, dict) else {"eval": prepared}).items():
        rendered = zip(eval_suite.rows, eval_suite.tokens, strict=True)
        prompts = [tokens.prompt for row, tokens in rendered if row.set == str(name)]
        if any(one.name == str(name) and one.params is None for one in eval_suite.sets):
            continue
        comparable = isinstance(rows, Dataset) and len(rows) == len(prompts) and "input_ids" in rows.column_names
        if collate:
            trl_tokens = (collate([row])["input_ids"][0].tolist() for row in rows)
            cause = "makes other tokens of the prompt than evaluation does"
        elif comparable and not (args.packing or args.eval_packing or args.shuffle_dataset):
            trl_tokens, cause = rows["input_ids"], "joins the prompt's end and the answer into one token"
        else:
            continue
        pairs = zip(prompts, trl_tokens, strict=True)
        if different := [n for n, (ours, theirs) in enumerate(pairs, 1) if ours[: len(theirs)] != theirs[: len(ours)]]:
            logger.warning(
                "In %d evaluation rows, first row %d, TRL %s. "
                "Training never sees such a prompt whole, which can lower the score.",
                *(len(different), different[0], cause),
            )


def load_trl_scorer(
    score_func: ScoreFunction | str, args: Any, eval_dataset: Any, rows: Sequence[Row], stall_timeout: float
) -> tuple[TrlScorer, BestCheckpointPolicy]:
    metric = (getattr(args, "metric_for_best_model", None) or "final").removeprefix("eval_")
    texts = {row.set for row in rows if row.is_text}
    only_text = all(row.is_text for row in rows)
    lower_is_better = getattr(args, "greater_is_better", None) is False
    if only_text and metric == "final":
        metric = "loss"
    elif texts and not only_text and metric == "loss" and _why_not_by_loss(args):
        metric, lower_is_better = "final", False
    # The loss of plain text is one of our own scores, and needs no pass of TRL's.
    by_text = bool(texts) and metric in ("loss", *(f"{name}_loss" for name in texts))
    if callable(score_func):
        plain = Scorer(score_func, metric)
    else:
        plain = load_scorer(resolve(EvaluationSettings, {"score": score_func}), metric)
    names_a_loss = not by_text and metric in ("loss", *by_loss_name(eval_dataset))
    why_final = _why_not_by_loss(args) if names_a_loss else None
    scorer = TrlScorer(**vars(replace(plain, stall_timeout=stall_timeout)))
    scorer = scorer.for_dataset(eval_dataset, names_a_loss and not why_final)
    tested = scorer.dry_run([EvalSample.perfect(row) for row in rows], "final" if why_final else None)
    if tested.metric != metric:
        logger.warning("The highest `final` picks the best step, and not the loss. %s", why_final)
    lower_is_better = by_text or (tested.metric == metric and lower_is_better)
    return replace(scorer, metric=tested.metric), BestCheckpointPolicy(tested.metric, lower_is_better)


def _why_not_by_loss(args: Any) -> str | None:
    may_be_filled_in = args.load_best_model_at_end or args.lr_scheduler_type in SCORE_DRIVEN_SCHEDULERS
    if args.metric_for_best_model == "loss" and may_be_filled_in:
        return "TrainingArguments fills in 'loss' by itself; to pick by it, set metric_for_best_model='eval_loss'."
    run = RunFolder(Path(args.output_dir))
    record = run.read_record()
    began_by_final = record and record.policy.metric == "final" and run.checkpoints()
    if args.metric_for_best_model in ("loss", "eval_loss") and began_by_final:  # The first release had no loss.
        return f"The run in {run.path} began that way; to pick by the loss, change output_dir."
    return None
