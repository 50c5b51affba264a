import warnings

from sft.settings import Settings
from sft.settings.base import Group

# pydantic objects to a field that hides its deprecated `json` method.
with warnings.catch_warnings(action="ignore", category=UserWarning):

    class _Output(Group):
        """Output"""

        json: bool = False  # type: ignore[assignment]
        """Print each row as a line of JSON instead of the summary."""

    class InspectSettings(Settings, _Output):
        pass
