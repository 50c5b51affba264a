from sft.settings.base import Group, Location


class ReportSettings(Group):
    """Report"""

    runs: tuple[Location, ...]
    """Run folders. Several are shown side by side, and each is tested against the first."""

    output: Location | None = None
    """The file to write. Default: report.html in the run, or comparison.html here for several."""
