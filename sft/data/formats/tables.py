"""From a grid of cells to records: finding the header, and holding the rows to it."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from sft.data.records import Record
from sft.errors import InputError

logger = logging.getLogger(__name__)

HEADER_WITHIN = 30

Line = tuple[str, Sequence[str]]
"""Where a row of the grid is, and its cells."""


def known_names(cells: Sequence[str], names: Collection[str]) -> int:
    return sum(cell.strip().lower() in names for cell in cells)


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(top: Sequence[Sequence[str]], names: Collection[str]) -> int:
    """The header's index: the first row with the most of `names`, else the first that is wider than a title."""
    best = max(range(len(top)), key=lambda at: (min(known_names(top[at], names), 2), filled(top[at]) > 1, -at))
    # A row of data may happen to hold such names, and then an earlier row is as wide.
    as_wide = [at for at in range(best) if filled(top[at]) >= max(filled(top[best]), 2)]
    return next((at for at in as_wide if known_names(top[at], names) or known_names(top[best], names) < 2), best)


def table_records(lines: Iterator[Line], names: Collection[str], path: Path) -> Iterator[Record]:
    """`names` are those that a header is likely to hold, in lower case."""
    lines = (line for line in lines if "".join(line[1]).strip())
    top = list(islice(lines, HEADER_WITHIN))
    if not top:
        return
    start = find_header([cells for _, cells in top], names)
    place, first = top[start]
    if start:
        logger.warning("%s is taken for the header, and what stands above it for a title.", place)
    header = [cell.strip() for cell in first]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{place}: two columns are called {repeated[0]!r}. Rename one.")
    width = max(at for at, name in enumerate(header, 1) if name)
    for where, cells in chain(top[start + 1 :], lines):
        if cells == first:
            logger.warning("%s repeats the header, and is skipped.", where)
        elif filled(cells[width:]):
            raise InputError(
                f"{where} has more cells than the header's {width}. "
                "Name every column, and put double quotes around text that holds the separator."
            )
        else:
            whole = chain(cells, [""] * (width - len(cells)))
            yield Record(where, {name: cell for name, cell in zip(header, whole, strict=False) if name}, path.parent)
