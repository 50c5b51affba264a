from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from sft.settings.api_key import url_without_secret
from sft.settings.base import Group, text_or_file

JUDGE_KEY = "JUDGE_API_KEY"


class ScoringSettings(Group):
    """Scoring"""

    score: str = Field("exact", min_length=1)
    """exact, contains, number, math, choice, f1, json, tool_call, rouge, bleu, chrf or judge; or your
    f(predictions, references) -> dict, as file.py:name or module:name. Join several with commas."""

    judge_url: str | None = None
    """The judge's OpenAI-compatible endpoint, such as http://localhost:8000/v1. Its key is in JUDGE_API_KEY."""

    judge_model: str | None = None
    """The model that judges there."""

    rubric: str | None = None
    """What the judge looks for, as text or a file. Default: agreement with the reference."""

    @property
    def scorers(self) -> list[str]:
        return [spec.strip() for spec in self.score.split(",")]

    @field_validator("score", mode="before")
    @classmethod
    def _may_be_a_list(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("rubric", mode="before")
    @classmethod
    def _rubric_may_be_a_file(cls, value: Any) -> Any:
        return text_or_file(value)

    @field_validator("judge_url")
    @classmethod
    def _holds_no_secret(cls, value: str | None) -> str | None:
        return None if value is None else url_without_secret(value, JUDGE_KEY)

    @model_validator(mode="after")
    def _a_judge_has_an_endpoint(self) -> Self:
        if "judge" in self.scorers and not (self.judge_url and self.judge_model):
            raise ValueError("--score judge needs --judge_url and --judge_model. Add them.")
        if "judge" not in self.scorers and (self.judge_url or self.judge_model or self.rubric):
            raise ValueError("--judge_url, --judge_model and --rubric do nothing alone. Add judge to --score.")
        return self
