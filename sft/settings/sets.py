"""How each evaluation set is answered and scored, and which score picks the best step."""

from collections.abc import Mapping
from typing import Any

from sft.errors import InputError
from sft.settings.base import resolve_block
from sft.settings.blocks import DECODING_KEYS, Block, all_blocks, eval_blocks, holds_text, overridden, set_blocks
from sft.settings.evaluation import JUDGE_FLAGS, EvaluationSettings

Flags = Mapping[str, Any]

_NOT_FOR_TEXT = ("score", "judge_model", "rubric", "lower_is_better", *DECODING_KEYS)


class SetSettings(EvaluationSettings):
    """One set's block, and the flags where that is silent."""

    guard: bool = False
    is_text: bool = False
    """It is scored by its loss alone."""

    metric: str = ""
    """The key of the set's own score, which `lower_is_better` is about. Empty if all sets are scored alike."""


def settings_by_set(settings: EvaluationSettings, test: bool = False) -> dict[str, SetSettings]:
    """Of the evaluation sets or the test sets. Empty for settings that name no dataset."""
    flags = vars(settings)
    if test:
        return {name: _set_settings(flags, block) for name, block in set_blocks(flags, "test_dataset").items()}
    blocks = eval_blocks(flags)
    sets = {name: _set_settings(flags, block) for name, block in blocks.items()}
    differs = any(block.keys() & {"score", "lower_is_better"} for block in blocks.values())
    if differs or any(one.guard or one.is_text for one in sets.values()):
        for name in sets:
            key, lower = _own_score(flags, name)
            sets[name] = sets[name].model_copy(update={"metric": key, "lower_is_better": lower})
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
    blocks, counted = eval_blocks(flags), counted_blocks(flags)
    named, key = _locate(metric, blocks)
    if named and holds_text(flags, blocks[named]):
        return metric, True
    if named and key != "loss":
        return metric, bool(blocks[named].get("lower_is_better", lower))
    if blocks and not counted and metric in ("final", "loss"):
        return "loss", True
    if counted and metric == "final":
        return metric, _own_score(flags, next(iter(counted)))[1]
    return metric, lower


def check_sets(flags: Flags) -> None:
    """Validate each block as the flags that it stands for. Its values are replaced by the validated ones."""
    for where, block in all_blocks(flags):
        own = _set_settings(flags, block, where)
        if own.is_text and (key := next(filter(block.__contains__, _NOT_FOR_TEXT), None)):
            raise ValueError(f"{where}: plain text is scored by its loss alone. Remove {key}.")
        block.update(own.model_dump(mode="json", include=set(block)))


def check_selection(flags: Flags) -> None:
    """For a command that picks a best step."""
    if flags["metric"] != "final":
        return
    if all(block.get("guard") for block in eval_blocks(flags).values()):
        raise InputError("Every evaluation set is a guard, so none picks the best step. Remove one's guard.")
    by_direction = {_own_score(flags, name)[1]: name for name in counted_blocks(flags)}
    if len(by_direction) > 1:
        raise InputError(
            f"A lower score is better on the set {by_direction[True]} and a higher one on {by_direction[False]}, so "
            f"their mean says nothing. Pick by one, as in --metric {by_direction[False]}_final, or make one a guard."
        )


def _set_settings(flags: Flags, block: Block, where: str = "") -> SetSettings:
    own = overridden(flags, block) | {"is_text": holds_text(flags, block), "metric": ""}
    if "judge" not in _scorers(flags, block):
        own |= {name: None for name in JUDGE_FLAGS if name not in block}
    return resolve_block(SetSettings, own, where)


def _scorers(flags: Flags, block: Block) -> list[str]:
    score = block.get("score", flags.get("score", "exact"))
    return [str(spec).strip() for spec in (score if isinstance(score, list | tuple) else str(score).split(","))]


def _locate(metric: str, blocks: Mapping[str, Block]) -> tuple[str | None, str]:
    """The set that a metric is named for, if any, and the rest of its name."""
    named = max((name for name in blocks if len(blocks) > 1 and metric.startswith(f"{name}_")), key=len, default=None)
    return named, metric.removeprefix(f"{named}_") if named else metric


def _own_score(flags: Flags, name: str) -> tuple[str, bool]:
    """A set's main key, and whether lower is better. `--metric` and its direction reach only scores of their kind."""
    blocks = eval_blocks(flags)
    block, lower = blocks[name], flags.get("lower_is_better", False)
    if holds_text(flags, block):
        return "loss", True
    named, key = _locate(flags.get("metric", "final"), blocks)
    scorers = _scorers(flags, block)
    if named:
        is_alike, lower = scorers == _scorers(flags, blocks[named]), blocks[named].get("lower_is_better", lower)
    else:
        counted = [_scorers(flags, other) for other in counted_blocks(flags).values()]
        is_built_in = ":" not in scorers[0]
        is_alike = all(scorers == other for other in counted) or (key == "final" and not is_built_in)
        is_alike |= "score" not in block and scorers in counted
    if key == "loss" or not is_alike:
        key, lower = "final", False
    return key, bool(block.get("lower_is_better", lower))
