"""Answers that pick one of a few options: a letter, or a label."""

import regex

from sft.scoring.builtin.numbers import last_box
from sft.scoring.builtin.text import folded, places_of
from sft.scoring.results import Scores

_ANNOUNCED = regex.compile(r"\b(?:answer|option|choice)\W{0,3}(?:\s+is\b|:)", regex.IGNORECASE)
_ALONE = regex.compile(r"\W*([A-Za-z])\W*")
_LEADING = regex.compile(r"\W*([A-Z])(?:[.):\]*]|[ \t]*\n)(?!\w|\W*(?:or|and)\b)")
_LISTED = regex.compile(r"^\(?([A-Z])[.)] ", regex.MULTILINE)
# `A` and `I` are also words, and are taken for those where another word follows.
_MENTIONED = regex.compile(r"(?<![\w'\u2019])(?![AI] (?!or\b|and\b|is\b|because\b)\p{Ll})[A-Z](?![\w'\u2019])")


def choice(predictions: list[str], references: list[str]) -> dict[str, Scores]:
    """The options are the set's references. An answer that names several of them picks none."""
    letters = [_ALONE.fullmatch(reference) for reference in references]
    if all(letters):
        wanted = [letter[1].upper() for letter in letters if letter]
        picks = [_letter(_conclusion(prediction)) for prediction in predictions]
    else:
        wanted = [folded(reference) for reference in references]
        options = set(wanted)
        picks = [folded(p) if folded(p) in options else _label(folded(_conclusion(p)), options) for p in predictions]
    return {
        "final": [pick == option for pick, option in zip(picks, wanted, strict=True)],
        "valid": [pick is not None for pick in picks],
    }


def _conclusion(text: str) -> str:
    *before, last = _ANNOUNCED.split(text)
    return last_box(text) or (last.strip().partition("\n")[0] if before else text)


def _letter(text: str) -> str | None:
    if len(set(_LISTED.findall(text))) > 1:
        return None
    if match := _ALONE.fullmatch(text) or _LEADING.match(text):
        return match[1].upper()
    return _only(set(_MENTIONED.findall(text)))


def _label(text: str, options: set[str]) -> str | None:
    named = set()
    for option in sorted((option for option in options if option in text), key=lambda option: (-len(option), option)):
        if places_of(option, text):
            named.add(option)
            text = text.replace(option, "\0")  # `very good` does not also name `good`.
    return _only(named)


def _only(found: set[str]) -> str | None:
    return found.pop() if len(found) == 1 else None
