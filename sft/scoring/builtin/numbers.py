"""Answers that end in a number or a formula."""

from fractions import Fraction
from typing import Any

import regex

from sft.scoring.results import BadReference, Scores

_BOX = regex.compile(r"\\boxed\s*(\{((?:[^{}]++|(?1))*+)\})")
_LATEX_FRACTION = regex.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_NUMBER = regex.compile(
    r"""
    (?P<minus>(?<![\w)])-\$?)?  # A dash after a word or a number is no sign.
    (?P<digits>(?:\d{1,3}(?:[,\u2009\u202f]\d{3}(?!\d))++|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)
    (?P<power>[eE][-+]?\d{1,3}(?!\d))?
    (?:/(?P<divisor>0*[1-9]\d*+))?
    """,
    regex.VERBOSE | regex.ASCII,
)
_LONGEST = 1000
"""Python refuses to read an integer a few times longer than this."""


def last_box(text: str) -> str | None:
    start = text.rfind("\\boxed")
    box = _BOX.match(text, start) if start >= 0 else None
    return box and box[2]


def final_number(text: str) -> Fraction | None:
    """The last number in the last box, else the first after the last `####`, else the last of all."""
    for latex, plain in (("\u2212", "-"), ("{,}", ","), ("\\,", ","), ("\\!", "")):
        text = text.replace(latex, plain)
    text = _LATEX_FRACTION.sub(r"\1/\2", regex.sub(r"\\?\p{Sc}", "$", text))
    box, (_, marked, after) = last_box(text), text.rpartition("####")
    first = _NUMBER.search(after.partition("\n")[0]) if marked and box is None else None
    match = first or next(reversed(list(_NUMBER.finditer(text if box is None else box))), None)
    if match is None or len(match[0]) > _LONGEST:
        return None
    value = Fraction(regex.sub(r"[^\d.]", "", match["digits"]) + (match["power"] or "")) / int(match["divisor"] or 1)
    return -value if match["minus"] else value


def number(predictions: list[str], references: list[str]) -> dict[str, Scores]:
    wanted = [final_number(reference) for reference in references]
    if None in wanted:
        raise BadReference(wanted.index(None), "its reference holds no number")
    return {"final": [final_number(prediction) == value for prediction, value in zip(predictions, wanted, strict=True)]}


def math(predictions: list[str], references: list[str]) -> dict[str, Scores]:
    from math_verify import parse, verify

    def formula(text: str) -> Any:
        # The library looks for LaTeX only between delimiters, and would read a bare `2\sqrt{3}` as 2.
        line = text.rpartition("####")[2].strip()
        is_prose = regex.search(r"\n|\$|\\[\[(]|\\boxed|(?<![\\{\w])\p{L}{2,}\s", line)
        return parse(text if "\\boxed" in text else line if is_prose else f"${line.removesuffix('.')}$")

    wanted = {reference: formula(reference) for reference in references}
    for index, reference in enumerate(references):
        if not wanted[reference]:
            raise BadReference(index, "its reference holds no formula")
    return {"final": [verify(wanted[r], formula(p)) for p, r in zip(predictions, references, strict=True)]}
