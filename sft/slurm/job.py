"""The command that a Slurm job runs. It is checked now, so that a mistake does not spend a day in the queue."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sft.data.missing import check_inputs_exist
from sft.errors import InputError
from sft.files import job_file_of
from sft.inference.generate import check_output_path
from sft.run.folder import RunFolder
from sft.run.output import check_output, check_outside_records
from sft.settings import Settings, resolve
from sft.settings.api_key import API_KEY, api_key, is_loopback
from sft.settings.arguments import given_flags
from sft.settings.blocks import all_blocks
from sft.settings.export import is_gguf
from sft.settings.inference import GenerateSettings, ServeSettings
from sft.settings.paths import named_paths
from sft.settings.slurm import SlurmSettings

JobSettings = Settings | GenerateSettings | ServeSettings

_SETTINGS_TYPES: dict[str, type[JobSettings]] = {
    "train": Settings,
    "generate": GenerateSettings,
    "serve": ServeSettings,
}
_SERVE_DEFAULTS = {"host": "0.0.0.0", "port": "0"}


@dataclass(frozen=True)
class Job:
    command: str
    flags: Mapping[str, str]
    settings: JobSettings

    @classmethod
    def from_flags(cls, command: str, explicit_flags: Mapping[str, str]) -> Self:
        """Adds the flags whose defaults differ on a cluster."""
        settings = resolve(_SETTINGS_TYPES[command], explicit_flags)
        if settings.engine == "docker" or settings.vllm_image:
            raise InputError("Slurm cannot govern a Docker container. Remove --engine docker and --vllm_image.")
        flags = dict(explicit_flags)
        if settings.engine == "auto" and not (command == "serve" and is_gguf(settings.model)):
            flags["engine"] = "process"
        if command == "serve":
            flags |= {flag: value for flag, value in _SERVE_DEFAULTS.items() if flag not in settings.model_fields_set}
        return cls(command, flags, resolve(_SETTINGS_TYPES[command], flags))

    @property
    def argv(self) -> list[str]:
        return [self.command, *(f"--{flag}={value}" for flag, value in self.flags.items())]

    @property
    def gpus_per_node(self) -> int:
        if isinstance(self.settings, Settings) and self.settings.engine == "process":
            return self.settings.gpus + self.settings.engine_gpus
        return self.settings.gpus

    @property
    def datasets(self) -> list[str]:
        return [block["path"] for _, block in all_blocks(vars(self.settings))]

    @property
    def push_to_hub(self) -> str | None:
        return self.settings.push_to_hub if isinstance(self.settings, Settings) else None

    @property
    def output_path(self) -> Path | None:
        """The run folder of `train`, or the output file of `generate`."""
        if isinstance(self.settings, Settings):
            return self.settings.run_path
        if isinstance(self.settings, GenerateSettings):
            return Path(self.settings.output).absolute()
        return None

    def find_inputs(self) -> list[Path]:
        """The existing files and folders that the flags name."""
        return list(named_paths(self.flags))


def prepare_job(slurm: SlurmSettings) -> Job:
    """Parse and check the command that follows `sft slurm`."""
    command, *arguments = slurm.command
    flags = given_flags(command, arguments)
    if misplaced := flags.keys() & SlurmSettings.model_fields.keys():
        raise InputError(f"--{min(misplaced)} belongs to `sft slurm`. Put it before {command}.")
    job = Job.from_flags(command, flags)
    _check_output(job)
    # A job that this one depends on may still write the inputs.
    if not any(option.startswith(("--dependency", "-d")) for option in slurm.sbatch):
        check_inputs_exist(job.settings)
    return job


def shard_dir(output: Path) -> Path:
    """Where the nodes of a `generate` job write their parts of `output`."""
    return output.with_name(f"{job_file_of(output).name}-shares")


def _check_output(job: Job) -> None:
    settings = job.settings
    if isinstance(settings, Settings):
        check_outside_records(settings.run_path, "--output_dir")
        RunFolder(settings.run_path).check_usable()
    elif isinstance(settings, GenerateSettings):
        check_output_path(settings)
        check_output(settings.output, job.flags)
    elif not (api_key() or is_loopback(settings.host)):
        raise InputError(f"The whole cluster could reach this server. Put a key in {API_KEY}.")
