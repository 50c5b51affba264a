from pydantic import PositiveInt

from sft.settings.base import Group


class StoppingSettings(Group):
    """Early stopping"""

    patience: PositiveInt | None = None
    """End the run after this many scores in a row that do not beat the best before them. Default: never."""
