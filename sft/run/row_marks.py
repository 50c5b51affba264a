"""A short hash of every row, so that a refusal to resume can say where the data changed."""

import json
from collections.abc import Sequence

from sft.data.examples import fingerprint
from sft.data.rows import Row
from sft.data.splits import Splits
from sft.run import atomic
from sft.run.folder import RunFolder

_DIGITS = 8


def remember_rows(run: RunFolder, splits: Splits) -> None:
    atomic.write_json(run.row_marks, {side: "".join(map(_mark, rows)) for side, rows in _sides(splits).items()})


def difference(run: RunFolder, splits: Splits) -> str | None:
    try:
        remembered = json.loads(run.row_marks.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    found = []
    for side, rows in _sides(splits).items():
        was = [remembered[side][at : at + _DIGITS] for at in range(0, len(remembered[side]), _DIGITS)]
        if len(was) != len(rows):
            found.append(f"it had {len(was)} {side} rows and now has {len(rows)}")
        if first := next((row for row, mark in zip(rows, was, strict=False) if _mark(row) != mark), None):
            found.append(f"the first {side} row that differs is {first.where}")
    return "; ".join(found) or None


def _sides(splits: Splits) -> dict[str, Sequence[Row]]:
    return {"training": splits.training, "evaluation": splits.evaluation}


def _mark(row: Row) -> str:
    return fingerprint([row])[:_DIGITS]
