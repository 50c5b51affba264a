from pathlib import Path

from sft.settings import Settings
from sft.settings.base import Location


class DoctorSettings(Settings):
    """`train`'s flags, none of them required, so that any training command can be checked as it stands."""

    model: Location = ""
    """The model whose needs for disk and RAM are checked."""

    dataset: Location = ""
    """Only names the default run folder. It is not read."""

    @property
    def run_path(self) -> Path:
        return super().run_path if self.output_dir or (self.model and self.dataset) else Path("run").absolute()
