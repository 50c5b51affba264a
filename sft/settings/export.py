from sft.settings.base import Group, Location


class ExportSettings(Group):
    """Export"""

    run: Location
    """A run folder."""
