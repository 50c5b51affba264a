from pydantic import PositiveInt

from sft.settings.base import Group


class EvaluationSettings(Group):
    """Evaluation"""

    score: str = "exact"
    """`exact`, or your f(predictions, references) -> dict, as file.py:name or module:name."""

    metric: str = "final"
    """The key of the score function's result that picks the best checkpoint."""

    lower_is_better: bool = False
    """The best checkpoint has the lowest metric."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in an answer. Default: twice the longest reference, more for reasoning, at most 8,000."""
