"""Which rows train and which evaluate."""

import json
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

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
    if settings.eval_dataset:
        splits = read_splits(settings.eval_dataset)
        if not splits:
            raise InputError(f"{settings.eval_dataset} has no rows to evaluate on. Add some.")
    if name := next((name for name in ("test", "validation", "train") if name in splits), None):
        evaluation = to_rows(splits[name], settings)
        origin = settings.eval_dataset if name == "train" else f"the {name} split"
    else:
        train, evaluation = hold_out(train, settings.seed)
        origin = f"held out with seed {settings.seed}"
    if settings.eval_rows and settings.eval_rows < len(evaluation):
        chosen = random.Random(settings.seed).sample(range(len(evaluation)), settings.eval_rows)
        origin = f"sampled from {len(evaluation)}, {origin}"
        evaluation = [evaluation[index] for index in sorted(chosen)]
    logger.info("%d training rows; %d evaluation rows (%s).", len(train), len(evaluation), origin)
    _report_overlap(train, evaluation)
    return Splits(train, evaluation)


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
