from sft.settings.base import Group
from sft.settings.decoding import DecodingSettings
from sft.settings.scoring import ScoringSettings


class EvaluationSettings(ScoringSettings, DecodingSettings, Group):
    """Evaluation"""

    metric: str = "final"
    """The score that picks the best checkpoint."""

    lower_is_better: bool = False
    """The best checkpoint has the lowest metric."""

    eval_loss: bool = False
    """Also measure the loss on the references, as the score `loss`."""
