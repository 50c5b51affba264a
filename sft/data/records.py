"""A row as its source holds it."""

from dataclasses import dataclass
from typing import Any

SPLITS = {
    "train": "train",
    "test": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "eval": "validation",
}
"""The names that people give their splits, and what each means."""


@dataclass(frozen=True)
class Record:
    where: str
    """The file and the place in it, for messages."""
    key: str
    """What identifies the row if it has no `id`."""
    columns: Any


class Number(float):
    """A number that remembers how it was written, so that the answer 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number
