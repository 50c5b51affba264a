"""Where a command may write: never over one of its inputs, and never into a run's records."""

import re
from collections.abc import Iterable, Iterator, Mapping
from mimetypes import guess_type
from pathlib import Path
from typing import Any

from sft import files
from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.settings.paths import named_paths

_RUN_RECORDS = re.compile(
    r"run\.json|test\.json|eval_steps|logs|best|base|starting-adapter|checkpoint-\d+|set-aside-\w+"
    r"|\.rows\.json|\.lock|\.exchange"
)
_REPORT = "report.html"
_START_OF_OUR_OUTPUT = re.compile(rb'\{\n "step": \d+,\n "status": |<!doctype html>', re.I)


def check_output(output: str | Path, flags: Mapping[str, Any], is_report: bool = False) -> None:
    """`flags` are as they were given. The inputs of a run that they name count too, since it lends its flags."""
    check_outside_records(output, "--output", is_report)
    inputs = named_paths(flags)
    for run in _runs_holding(inputs):
        if record := run.read_record():
            inputs = {path: f"{flag} of {run.path}" for path, flag in named_paths(record.settings).items()} | inputs
    check_not_input(output, inputs)


def check_not_input(output: str | Path, inputs: Mapping[Path, str]) -> None:
    """`inputs` are existing files and folders, each with what it is. Links and other spellings count as the same."""
    path = Path(output)
    if not path.is_file():
        return
    for source, role in inputs.items():
        if path.samefile(source):
            raise InputError(f"--output {output} is an input ({role}), and would be overwritten. Name another file.")
    # A scorer's imports and a row's images are read although no flag names them.
    if (guess_type(path)[0] or "").startswith(("text/x-python", "image/")) and not _is_earlier_output(path):
        raise InputError(f"--output {output} would overwrite Python code or an image. Name another file.")
    folders = [source.resolve() for source in inputs if source.is_dir() and not RunFolder(source).read_record()]
    for place in _places(path):
        # An adapter's base model is read although no flag names it.
        is_read = any(map(place.is_relative_to, folders)) or _holds_model(place.parent)
        if is_read and not _is_earlier_output(path):
            raise InputError(f"--output {output} would overwrite a file of a model or a dataset. Name another file.")


def check_outside_records(output: str | Path, flag: str, is_report: bool = False) -> None:
    """A file or folder of the user's own may lie in a run folder, beside what the run keeps there."""
    for place in _places(Path(output)):
        for entry in [place, *place.parents]:
            is_reserved = _RUN_RECORDS.fullmatch(entry.name) or (entry.name == _REPORT and not is_report)
            if is_reserved and RunFolder(entry.parent).read_record():
                raise InputError(
                    f"{flag} {output} is among the records of the run {entry.parent}. Choose a place outside them."
                )


def _places(path: Path) -> set[Path]:
    """Where the path lies and, if it is a link, where that leads."""
    return {path.absolute().parent.resolve() / path.name, path.resolve()} if path.name != ".." else {path.resolve()}


def _runs_holding(paths: Iterable[Path]) -> Iterator[RunFolder]:
    """A run is named by its folder, by a model in it, or by one of its evaluations."""
    return map(RunFolder, {folder for path in paths for folder in [path.resolve(), *path.resolve().parents][:3]})


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and any(folder.glob("*.safetensors"))


def _is_earlier_output(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return not start or bool(_START_OF_OUR_OUTPUT.match(start)) or files.job_file_of(path).exists()
