"""Answers that call tools."""

import ast
from contextlib import suppress
from typing import Any

from sft.scoring.builtin.call_forms import ATTEMPT, UNREADABLE, Call, Untyped, calls_in
from sft.scoring.builtin.structures import STRICT, fields_of
from sft.scoring.results import Scores


def tool_call(predictions: list[str], references: list[str]) -> dict[str, Scores]:
    """The order of the calls is free. Where the reference calls nothing, any answer that calls nothing is right."""
    right, named = [], []
    for prediction, reference in zip(predictions, references, strict=True):
        given, wanted = calls_in(prediction), calls_in(reference)
        is_botched = not given and bool(ATTEMPT.search(prediction))
        named.append(not is_botched and sorted(name for name, _ in given) == sorted(name for name, _ in wanted))
        for call in wanted:
            if (at := next((at for at, other in enumerate(given) if _same(other, call)), None)) is not None:
                del given[at]
        right.append(named[-1] and not given)
    return {"final": right, "name": named}


def _same(given: Call, wanted: Call) -> bool:
    name, arguments = given
    if isinstance(arguments, dict) and isinstance(wanted[1], dict):
        arguments = {key: _typed(value, wanted[1].get(key)) for key, value in arguments.items()}
    return name == wanted[0] and fields_of(arguments) == fields_of(wanted[1])


def _typed(value: Any, wanted: Any) -> Any:
    if isinstance(value, Untyped) and not isinstance(wanted, str):
        for read in (STRICT.decode, ast.literal_eval):  # Templates print True and None in either language.
            with suppress(*UNREADABLE):
                return read(value)
    return value
