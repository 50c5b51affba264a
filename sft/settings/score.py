from sft.settings.base import Group, Location
from sft.settings.scoring import ScoringSettings


class ScoreSettings(ScoringSettings, Group):
    """What to score"""

    file: Location
    """A saved evaluation, such as RUN/eval_steps/eval_0.json. One inside a run takes that run's --score."""
