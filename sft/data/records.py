"""A row as its source holds it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sft.errors import InputError

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], "validation"),
}
"""The names that people give their splits, and what each means."""

LARGEST_RECORD = 64_000_000
"""In characters of a text file. It leaves room for images written as data URLs."""


@dataclass(frozen=True, slots=True)
class Record:
    where: str
    """The file and the place in it, for messages."""
    columns: Any
    folder: Path | None = None
    """What its images' paths are relative to."""
    key: str | None = None
    """The name that the file keeps it under, if any."""
    padded: bool = False
    """Its format gives every object each key that any has, with null for a value."""


Part = Callable[[], Iterator[Record]]
"""A split, a sheet or a whole file. Each call reads it from the start."""


@dataclass(frozen=True)
class Aside:
    """A part that is read only if it is asked for by name."""

    part: Part

    def __call__(self) -> Iterator[Record]:
        return self.part()


class Number(float):
    """A number that remembers how it was written, so that the answer 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self) -> str:
        return self.text


def too_large(where: str) -> InputError:
    return InputError(f"{where}: a row is larger than {LARGEST_RECORD:,} characters. Split it, or close its quote.")
