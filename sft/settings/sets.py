"""How each evaluation set is answered and scored, and which score picks the best step."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from sft.errors import InputError
from sft.settings.base import resolve_block
from sft.settings.blocks import DECODING_KEYS, Block, all_blocks, eval_blocks, holds_text, overridden, set_blocks
from sft.settings.evaluation import JUDGE_FLAGS, EvaluationSettings

logger = logging.getLogger(__name__)

Flags = Mapping[str, Any]

_NOT_FOR_TEXT = ("score", "judge_model", "rubric", "lower_is_better", *DECODING_KEYS)
_CHANGE_THE_SCORE = ("score", "lower_is_better", "samples", "temperature")


class _Score(NamedTuple):
    key: str
    lower_is_better: bool


class SetSettings(EvaluationSettings):
    """One set's block, and the flags where that is silent."""

    guard: bool = False
    is_text: bool = False
    """It is scored by its loss alone."""

    metric: str = ""
    """The key of the set's own score, which `lower_is_better` is about. Empty if all sets are scored alike."""

    @property
    def with_loss(self) -> bool:
        return self.eval_loss or self.is_text


def settings_by_set(settings: EvaluationSettings, test: bool = False) -> dict[str, SetSettings]:
    """Of the evaluation sets or the test sets. Empty for settings that name no dataset."""
    flags = vars(settings)
    blocks = set_blocks(flags, "test_dataset") if test else eval_blocks(flags)
    sets = {name: _set_settings(flags, block) for name, block in blocks.items()}
    differs = any(block.keys() & _CHANGE_THE_SCORE for block in blocks.values())
    if differs or any(one.guard or one.is_text for one in sets.values()):
        for name, block in blocks.items():
            own = _own_score(flags, block)
            sets[name] = sets[name].model_copy(update={"metric": own.key, "lower_is_better": own.lower_is_better})
    return sets


def answered_sets(settings: EvaluationSettings) -> list[SetSettings]:
    """The evaluation and test sets that need an engine."""
    sets = [*settings_by_set(settings).values(), *settings_by_set(settings, test=True).values()]
    return [one for one in sets if not one.is_text]


def counted_blocks(flags: Flags) -> dict[str, Block]:
    """The sets that `final` is the mean over."""
    blocks = eval_blocks(flags)
    return {name: block for name, block in blocks.items() if not (block.get("guard") or holds_text(flags, block))}


def selection(flags: Flags) -> tuple[str, bool]:
    """The metric that picks the best step, and whether lower is better. The sets decide what the flags leave open."""
    metric, lower = flags.get("metric", "final"), flags.get("lower_is_better", False)
    blocks = eval_blocks(flags)
    named, key = _locate(flags)
    if named and holds_text(flags, blocks[named]):
        return metric, True
    if named and key != "loss":
        return metric, bool(blocks[named].get("lower_is_better", lower))
    if blocks and not counted_blocks(flags) and metric in ("final", "loss"):
        return "loss", True
    return metric, next(iter(_directions_of_metric(flags)), lower)


def check_sets(flags: Flags) -> None:
    """Validate each block as the flags that it stands for. Its values are replaced by the validated ones.

    `null` stands for the flag's default.
    """
    for where, block in all_blocks(flags):
        unset = [key for key, value in block.items() if value is None and key in SetSettings.model_fields]
        block.update({key: SetSettings.model_fields[key].default for key in unset})
        own = _set_settings(flags, block, where)
        if own.is_text and (key := next(filter(block.__contains__, _NOT_FOR_TEXT), None)):
            raise ValueError(f"{where}: plain text is scored by its loss alone. Remove {key}.")
        block.update(own.model_dump(mode="json", include=set(block)))


def check_selection(flags: Flags) -> None:
    """For a command that picks a best step."""
    metric, blocks = flags["metric"], eval_blocks(flags)
    if metric == "final" and all(block.get("guard") for block in blocks.values()):
        raise InputError("Every evaluation set is a guard, so none picks the best step. Remove one's guard.")
    if len(sets := _directions_of_metric(flags)) > 1:
        raise InputError(
            f"A lower score is better on the set {sets[True]} and a higher one on {sets[False]}, so their mean says "
            f"nothing. Pick by one, as in --metric {sets[False]}_{metric}, or make one a guard."
        )
    answered = {name: block for name, block in blocks.items() if not holds_text(flags, block)}
    lower = [name for name, block in answered.items() if _own_score(flags, block).lower_is_better]
    if flags["lower_is_better"] and not (lower or selection(flags)[1]):
        raise InputError("--lower_is_better holds for none of these sets. Remove it, or give it in a set's block.")
    if lower and len(answered) > 1:
        logger.info("A lower score is better on %s. To change that, give a set lower_is_better.", ", ".join(lower))


def _set_settings(flags: Flags, block: Block, where: str = "") -> SetSettings:
    own = overridden(flags, block) | {"is_text": holds_text(flags, block), "metric": ""}
    if "judge" not in _scorers(flags, block):
        own |= {name: None for name in JUDGE_FLAGS if name not in block}
    return resolve_block(SetSettings, own, where)


def _scorers(flags: Flags, block: Block) -> list[str]:
    score = block.get("score", flags.get("score", "exact"))
    return [str(spec).strip() for spec in (score if isinstance(score, list | tuple) else str(score).split(","))]


def _locate(flags: Flags) -> tuple[str | None, str]:
    """The set that `--metric` is named for, if any, and the rest of its name."""
    metric, blocks = flags.get("metric", "final"), eval_blocks(flags)
    named = max((name for name in blocks if len(blocks) > 1 and metric.startswith(f"{name}_")), key=len, default=None)
    return named, metric.removeprefix(f"{named}_") if named else metric


def _directions_of_metric(flags: Flags) -> dict[bool, str]:
    """Whether lower is better on the sets that `--metric` is the mean over, each answer with one such set."""
    scores = {name: _own_score(flags, block) for name, block in counted_blocks(flags).items()}
    return {own.lower_is_better: name for name, own in scores.items() if own.key == flags.get("metric", "final")}


def _own_score(flags: Flags, block: Block) -> _Score:
    """What a set is judged by."""
    if holds_text(flags, block):
        return _Score("loss", True)
    if _follows_metric_flags(flags, block):
        return _Score(_locate(flags)[1], bool(block.get("lower_is_better", flags.get("lower_is_better"))))
    return _Score("final", bool(block.get("lower_is_better")))


def _follows_metric_flags(flags: Flags, block: Block) -> bool:
    """`--metric` and `--lower_is_better` describe the score that picks the best step, so they reach only its kind."""
    named, key = _locate(flags)
    picking = [eval_blocks(flags)[named]] if named else counted_blocks(flags).values()
    if key == "loss" or not picking:  # The loss picks it.
        return False
    if key.startswith("pass@") and overridden(flags, block).get("samples", 1) == 1:
        return False
    own, theirs = _scorers(flags, block), [_scorers(flags, other) for other in picking]
    if all(own == other for other in theirs):
        return True
    if named:
        return False
    if key == "final":  # Every built-in score is better when higher. Which way a user's points, only they can say.
        return ":" in own[0]
    return "score" not in block and own in theirs  # The key is taken to be one of `--score`.
