"""The content of `eval_steps/eval_<step>.json`."""

from typing import Any, Literal

from pydantic import BaseModel


class AnsweredRow(BaseModel):
    id: str
    set: str = "eval"
    samples: list[str]
    finish_reasons: list[str]
    scores: dict[str, float] = {}


class Evaluation(BaseModel):
    step: int
    status: Literal["pending", "answered", "scored", "failed"]
    """`answered` has answers and no score; `failed` has no answers that can be trusted."""
    error: str | None = None
    metrics: dict[str, float] = {}
    checksum: str | None = None
    decoding: dict[str, Any] = {}
    seconds: dict[str, float] = {}
    predictions: list[str] = []
    reference: list[str] = []
    rows: list[AnsweredRow] = []

    @property
    def cut_off_share(self) -> float:
        reasons = [reason for row in self.rows for reason in row.finish_reasons]
        return reasons.count("length") / len(reasons) if reasons else 0.0
