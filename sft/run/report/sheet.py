"""One evaluation, as the page needs it."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

from sft.run.comparison import RowKey, Standing, row_keys, selection_rule
from sft.run.evaluation import Evaluation
from sft.run.selection import Selection
from sft.scoring.reasoning import without_reasoning

LONGEST_TEXT = 4000
"""Characters. Past this the page holds a text's start and end, and says how much is between them."""
_CHARACTERS_A_SHEET = 5_000_000
_SHORTEST_LIMIT = 300


def script_safe(content: Any) -> str:
    """JSON in which no text can close the element that holds it."""
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


def shortened(text: str, limit: int = LONGEST_TEXT) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} more characters are in eval_steps/]\n{text[-half:]}"


class Rows:
    """The rows of all evaluations, each held once. So are the earlier turns, such as a system prompt."""

    def __init__(self) -> None:
        self._numbers: dict[RowKey, int] = {}
        self._contexts: dict[str, int] = {}
        self._encoded: list[str] = []

    def number(self, key: RowKey, prompt: str) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._encoded)
            name, identifier, reference = key[:3]
            self._encoded.append(script_safe([identifier, name, shortened(_parted(prompt)[1]), shortened(reference)]))
        return self._numbers[key]

    def context(self, prompt: str) -> int:
        """Two runs may put other turns before the same row."""
        return self._contexts.setdefault(shortened(_parted(prompt)[0]), len(self._contexts))

    def encoded(self) -> str:
        return f'"rows":[{",".join(self._encoded)}],"contexts":{script_safe(list(self._contexts))}'


def _parted(prompt: str) -> tuple[str, str]:
    """The earlier turns, and the rest from the user's last."""
    context, _, last = prompt.rpartition("\n\nuser: ")
    return (context, last) if context.startswith(("system: ", "user: ", "developer: ", "assistant: ")) else ("", prompt)


@dataclass(frozen=True)
class Sheet:
    """Encoded once, so that a refresh pays only for the evaluation that is new."""

    step: int
    seconds: dict[str, float]
    standing: Standing | None
    rule: str
    in_full: str
    in_brief: str
    """Without its rows."""

    @classmethod
    def of(cls, evaluation: Evaluation, selection: Selection, rows: Rows) -> "Sheet":
        figures: dict[str, Any] = evaluation.model_dump(include={"step", "status", "error", "metrics", "intervals"}) | {
            "samples": evaluation.decoding.get("samples", 1),
            "cutOff": evaluation.cut_off_share if evaluation.rows else None,
            "tokens": evaluation.answer_tokens,
            "answered": len(evaluation.rows),
            "rows": [],
        }
        is_scored = evaluation.status == "scored" and selection.metric in evaluation.metrics
        return cls(
            evaluation.step,
            evaluation.seconds,
            Standing.of(evaluation, selection.metric) if is_scored else None,
            selection_rule(evaluation, selection) + " vLLM answered from weights rounded to FP8." * evaluation.rounded,
            script_safe(figures | _columns(evaluation, selection.metric, rows)),
            script_safe(figures),
        )


def _columns(evaluation: Evaluation, metric: str, rows: Rows) -> dict[str, Any]:
    key, own = evaluation.locate(metric)[1], evaluation.rows
    limit = min(LONGEST_TEXT, max(_SHORTEST_LIMIT, _CHARACTERS_A_SHEET // (len(own) or 1)))
    answers = [without_reasoning(row.samples[0]) for row in own]
    thoughts = [row.samples[0].removesuffix(answer) for row, answer in zip(own, answers, strict=True)]
    return {
        "rows": [rows.number(row_key, row.prompt) for row_key, row in zip(row_keys(evaluation), own, strict=True)],
        "answers": [shortened(answer, limit) for answer in answers],
        "contexts": [rows.context(row.prompt) for row in own],
        # The page has only the first sample, and of a long one only the ends.
        "digests": [zlib.crc32(ascii(list(map(without_reasoning, row.samples))).encode()) for row in own],
        "scores": [row.scores.get(key) for row in own],
        "cut": [int("length" in row.finish_reasons) for row in own],
        "reasoning": {place: shortened(text, limit) for place, text in enumerate(thoughts) if text},
    }
