"""Answers compared as text."""

import unicodedata
from collections import Counter

import regex

from sft.scoring.results import Scores

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SPACED = rf"[\w--{_UNSPACED}]"
_WORD = regex.compile(rf"{_UNSPACED}|{_SPACED}+", regex.V1)
_SPACED_LETTER = regex.compile(_SPACED, regex.V1)


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def words(text: str) -> list[str]:
    """In any script. Where a script has no spaces, each character counts as a word."""
    return _WORD.findall(folded(text))


def places_of(phrase: str, text: str) -> list[int]:
    """Where the phrase stands whole: `4` is in neither `42` nor `4.5`, and `no` is not in `not`."""
    places, start = [], text.find(phrase)
    while start >= 0:
        end = start + len(phrase)
        if not _runs_on(phrase[:1], text[max(0, start - 2) : start][::-1]) and not _runs_on(
            phrase[-1:], text[end : end + 2]
        ):
            places.append(start)
        start = text.find(phrase, start + 1)
    return places


def _runs_on(edge: str, beyond: str) -> bool:
    in_a_number = edge.isdigit() and beyond[:1] in (".", ",") and beyond[1:].isdigit()
    return in_a_number or bool(_SPACED_LETTER.match(edge) and _SPACED_LETTER.match(beyond))


def exact(predictions: list[str], references: list[str]) -> dict[str, Scores]:
    return {"final": [p.strip() == r.strip() for p, r in zip(predictions, references, strict=True)]}


def contains(predictions: list[str], references: list[str]) -> dict[str, Scores]:
    return {"final": [bool(places_of(folded(r), folded(p))) for p, r in zip(predictions, references, strict=True)]}


def f1(predictions: list[str], references: list[str]) -> dict[str, Scores]:
    return {"final": [_f1(p, r) for p, r in zip(predictions, references, strict=True)]}


def _f1(prediction: str, reference: str) -> float:
    given, wanted = Counter(words(prediction)), Counter(words(reference))
    if not wanted:
        return prediction.strip() == reference.strip()
    return 2 * (given & wanted).total() / (given.total() + wanted.total())
