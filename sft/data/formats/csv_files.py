"""Reading CSV and TSV. Every cell stays text, so `007` and `NA` are what they look like."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from sft.data.formats.tables import HEADER_WITHIN, Line, filled, find_header, known_names, table_records
from sft.data.formats.text import pieces
from sft.data.records import LARGEST_RECORD, Part, Record, too_large
from sft.errors import InputError


def read_csv(path: Path, names: Collection[str]) -> dict[str, Part]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))

    def records() -> Iterator[Record]:
        yield from table_records(_grid(path, **_dialect(path, names)), names, path)

    return {"train": records}


def _dialect(path: Path, names: Collection[str]) -> dict[str, Any]:
    """The separator is what gives the best header. `csv.Sniffer` is misled by prose, which is full of commas."""
    top = [line for line in islice(_lines(path), 10 * HEADER_WITHIN) if line.strip()][:HEADER_WITHIN]
    if not top:
        raise InputError(f"{path} is empty. Add rows to it.")

    def header(separator: str) -> list[str]:
        rows = [next(csv.reader([line], delimiter=separator)) for line in top]
        return rows[find_header(rows, names)]

    def merit(separator: str) -> tuple[int, int]:
        cells = [cell.strip(' "') for cell in header(separator)]
        return known_names(cells, names), filled(cells)

    separator = max("\t,;|" if ".tsv" in path.name.lower() else ",\t;|", key=merit)
    spaced = [cell.startswith(" ") for cell in header(separator)[1:]]
    dialect = {"delimiter": separator, "skipinitialspace": bool(spaced) and all(spaced)}
    if separator == "\t":  # Spreadsheets quote cells of a TSV, and scripts mostly do not.
        quoted, bare = _widths(path, **dialect), _widths(path, **dialect, quoting=csv.QUOTE_NONE)
        # If every line is a whole row, a quote that seems to span lines is only text.
        if len(bare) == 1 and bare.total() > quoted.total() and (not quoted or 1 not in bare):
            return dialect | {"quoting": csv.QUOTE_NONE}
    return dialect


def _widths(path: Path, **dialect: Any) -> Counter[int]:
    """How many rows have each number of cells. Empty if the file cannot be read in this dialect."""
    with suppress(InputError):
        return Counter(len(cells) for _, cells in _grid(path, **dialect) if filled(cells))
    return Counter()


def _grid(path: Path, **dialect: Any) -> Iterator[Line]:
    reader, line = csv.reader(_lines(path), strict=True, **dialect), 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: a quote is not closed where its cell ends ({error}). Inside quotes, write " as "".'
        ) from None


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(pieces(path, LARGEST_RECORD + 1), 1):
        if len(line) > LARGEST_RECORD:
            raise too_large(f"{path}, line {number}")
        yield line
