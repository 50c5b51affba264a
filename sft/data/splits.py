"""Which rows train and which evaluate."""

import json
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sft.data.examples import fingerprint
from sft.data.rows import Row, to_rows
from sft.data.sources import read_splits
from sft.errors import InputError
from sft.settings import DataSettings

logger = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 2000


@dataclass(frozen=True)
class Splits:
    training: Sequence[Row]
    evaluation: Sequence[Row]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.training, self.evaluation)


def load_rows(settings: DataSettings) -> Splits:
    splits = read_splits(settings.dataset)
    if "train" not in splits:
        raise InputError(f"{settings.dataset} has no training rows. Add some, or call their split 'train'.")
    train = to_rows(splits.pop("train"), settings)
    sets: dict[str, list[Row]] = {}
    given = {"eval": settings.eval_dataset} if isinstance(settings.eval_dataset, str) else settings.eval_dataset
    for name, found in ({name: read_splits(source) for name, source in given.items()} if given else {}).items():
        if not found:
            raise InputError(f"--eval_dataset: the set {name!r} has no rows to evaluate on. Add some.")
        sets[name] = to_rows(found.get("test") or found.get("validation") or found["train"], settings)
    if not sets and splits:
        sets["eval"] = to_rows(splits.get("test") or splits["validation"], settings)
    elif not sets:
        train, sets["eval"] = hold_out(train, settings.seed)
    evaluation = [row for name, rows in sets.items() for row in _sample(name, rows, settings)]
    logger.info("%d training rows; %d evaluation rows.", len(train), len(evaluation))
    _report_overlap(train, evaluation)
    return Splits(train, evaluation)


def _sample(name: str, rows: list[Row], settings: DataSettings) -> list[Row]:
    first: dict[str, Row] = {}
    for row in rows:
        if first.setdefault(row.id, row) is not row:
            raise InputError(f"{row.where} has the id {row.id!r}, as has {first[row.id].where}. Make them differ.")
    chosen = random.Random(settings.seed).sample(range(len(rows)), min(settings.eval_rows or len(rows), len(rows)))
    return [replace(rows[index], set=name) for index in sorted(chosen)]


def hold_out(rows: list[Row], seed: int) -> tuple[list[Row], list[Row]]:
    """Split off a tenth. Rows with the same prompt stay on one side, or the score would reward memory."""
    keys = [_prompt_key(row) for row in rows]
    sizes = Counter(keys)
    if len(sizes) < 2:
        raise InputError(f"{rows[0].where}: one distinct prompt cannot be split. Add rows or --eval_dataset.")
    prompts = list(sizes)
    random.Random(seed).shuffle(prompts)
    room = min(max(1, round(len(rows) * HELD_OUT_SHARE)), MOST_HELD_OUT)
    held = set()
    for prompt in prompts:
        if sizes[prompt] <= room:
            held.add(prompt)
            room -= sizes[prompt]
    held = held or {min(prompts, key=sizes.__getitem__)}
    sides = list(zip(rows, keys, strict=True))
    return [row for row, key in sides if key not in held], [row for row, key in sides if key in held]


def _report_overlap(train: list[Row], evaluation: list[Row]) -> None:
    trained = {_prompt_key(row) for row in train}
    if seen := [row for row in evaluation if _prompt_key(row) in trained]:
        logger.warning(
            "%d of %d evaluation prompts are also trained on, which flatters the score. The first: %s.",
            len(seen),
            len(evaluation),
            seen[0].where,
        )


def _prompt_key(row: Row) -> str:
    return json.dumps(row.prompt)
