from sft.settings import DataSettings, EngineSettings, EvaluationSettings, ModelSettings
from sft.settings.base import Group, Location


class EvalSettings(ModelSettings, DataSettings, EvaluationSettings, EngineSettings, Group):
    """What to evaluate"""

    run: Location | None = None
    """A run folder, whose flags become the defaults. Without --model, its unscored evaluations are filled in."""

    model: Location = ""
    """A Hub id, or a folder with a model, an adapter or a checkpoint. One inside a run takes that run's flags."""

    dataset: Location = ""
    """The rows to answer: its test split, else its validation split, else all of it."""

    output: Location | None = None
    """A file for the answers and their scores, like those in eval_steps/."""
