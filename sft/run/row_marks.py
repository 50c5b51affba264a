"""A short hash of each row, so that a refusal to resume can say where the data changed."""

import json
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice

from sft.data.rows import Row
from sft.data.splits import Splits
from sft.run import atomic
from sft.run.folder import RunFolder

_MOST_MARKED = 50_000
"""The data's revision covers every row. These only improve a message, which is not worth a slow start."""


def remember_rows(run: RunFolder, splits: Splits) -> None:
    marks = {side: [len(rows), " ".join(_marks(rows))] for side, rows in _sides(splits).items()}
    atomic.write_json(run.row_marks, marks)


def difference(run: RunFolder, splits: Splits) -> str | None:
    try:
        remembered = json.loads(run.row_marks.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    found = []
    for side, rows in _sides(splits).items():
        count, marks = remembered[side]
        if count != len(rows):
            found.append(f"it had {count} {side} rows and now has {len(rows)}")
        pairs = enumerate(zip(marks.split(), _marks(rows), strict=False))
        if (first := next((index for index, (was, now) in pairs if was != now), None)) is not None:
            found.append(f"the first {side} row that differs is {rows[first].where}")
    return "; ".join(found) or None


def _sides(splits: Splits) -> dict[str, Sequence[Row]]:
    return {"training": splits.training, "evaluation": splits.evaluation}


def _marks(rows: Sequence[Row]) -> Iterator[str]:
    for row in islice(rows, _MOST_MARKED):
        yield f"{zlib.crc32(ascii((row.prompt, row.answer)).encode()):x}"
