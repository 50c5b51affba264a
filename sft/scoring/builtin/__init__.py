"""The score functions that `--score` knows by name. Each imports its library only when it is called."""

from sft.scoring.builtin.choices import choice
from sft.scoring.builtin.formulas import math
from sft.scoring.builtin.numbers import number
from sft.scoring.builtin.overlap import bleu, chrf, rouge
from sft.scoring.builtin.structures import json_fields
from sft.scoring.builtin.text import contains, exact, f1
from sft.scoring.builtin.tool_calls import tool_call
from sft.scoring.scorer import ScoreFunction

BUILT_IN: dict[str, ScoreFunction] = {
    "exact": exact,
    "contains": contains,
    "number": number,
    "math": math,
    "choice": choice,
    "f1": f1,
    "json": json_fields,
    "tool_call": tool_call,
    "rouge": rouge,
    "bleu": bleu,
    "chrf": chrf,
}
