"""The commands, and their command lines as flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import fire

from sft.errors import InputError
from sft.settings import Settings
from sft.settings.base import Group, flags_where
from sft.settings.commands import DoctorSettings, EvalSettings, InspectSettings, ReportSettings, ScoreSettings
from sft.settings.export import ExportSettings
from sft.settings.inference import ChatSettings, GenerateSettings, ServeSettings
from sft.settings.parsing import flag_name
from sft.settings.slurm import JOBS, SlurmSettings
from sft.settings.sweep import SweepSettings


@dataclass(frozen=True)
class Command:
    """The module `sft.commands.<name>` does the work, in `run(settings) -> exit status`."""

    summary: str
    settings: type[Group]
    operand: str | None = None
    """The positional argument's field."""
    takes_several: bool = False

    def usage(self) -> str:
        if not self.operand:
            return ""
        word = self.operand.removesuffix("s").upper()
        if self.takes_several:
            word += "..."
        return word if self.settings.model_fields[self.operand].is_required() else f"[{word}]"


COMMANDS = {
    "train": Command("Fine-tune, score as it goes, keep the best. Run it again to resume.", Settings),
    "sweep": Command("Train every combination of --vary, and rank them. Run it again to resume.", SweepSettings),
    "inspect": Command("Show what train would do with these flags, without loading weights.", InspectSettings),
    "eval": Command("Score a model, adapter or checkpoint, or fill in a run's missing scores.", EvalSettings, "run"),
    "score": Command("Score saved answers again, with no model.", ScoreSettings, "file"),
    "report": Command("Write a run's report, or compare several runs in one.", ReportSettings, "runs", True),
    "generate": Command("Answer a file of prompts, to JSON Lines. Run it again to finish.", GenerateSettings),
    "serve": Command("Serve a model by OpenAI's API, until it is stopped.", ServeSettings),
    "chat": Command("Talk to that server, or to any other with OpenAI's API.", ChatSettings),
    "export": Command("Write a run's best model as one to ship: merged, adapter, AWQ or GGUF.", ExportSettings, "run"),
    "slurm": Command(
        "Submit train, generate or serve, with its flags, as a Slurm job.", SlurmSettings, "command", True
    ),
    "doctor": Command("Check this machine, and with train's flags check it against that run.", DoctorSettings),
}

_FLAG = re.compile(r"--[A-Za-z][\w-]*(=|$)")


def given_flags(name: str, words: Sequence[str]) -> dict[str, Any]:
    command = COMMANDS[name]
    job: Sequence[str] = []
    if name == "slurm":
        words, job = _split_job(words)
    pairs, operands = _pair_flags(words, command.settings)
    surplus = operands
    if command.operand and not job:
        surplus = [] if command.takes_several else operands[1:]
    if surplus:
        raise InputError(f"Unexpected {surplus[0]!r}. Flags start with --, and a value with spaces needs quotes.")
    operands += job
    given: dict[str, Any] = _parse(pairs)
    if command.operand:
        if command.operand in given or (not operands and command.settings.model_fields[command.operand].is_required()):
            raise InputError(f"Use it as: sft {name} {command.usage()} --flag VALUE ...")
        if operands:
            given[command.operand] = operands if command.takes_several else operands[0]
    return given


def _split_job(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The flags of `slurm` itself, and the command that it submits."""
    start = next((index for index, word in enumerate(words) if word in JOBS), None)
    if start is None:
        raise InputError(f"Use it as: sft slurm [--flag VALUE ...] {'|'.join(JOBS)} --flag VALUE ...")
    return words[:start], words[start:]


def _parse(pairs: list[str]) -> dict[str, str]:
    # Fire would run a command before it noticed an unknown flag, and would read `007` or `a,b` as Python.
    # So it only collects the flags, as text.
    @fire.decorators.SetParseFn(str)  # type: ignore[untyped-decorator]
    def collect(**flags: str) -> dict[str, str]:
        return flags

    return fire.Fire(collect, command=pairs, serialize=lambda flags: None)


def _pair_flags(words: Sequence[str], kind: type[Group]) -> tuple[list[str], list[str]]:
    """Each flag as `--name=value`, and the other words.

    Fire would read a forgotten value as True, and a value that starts with a dash as a flag.
    """
    value_optional = flags_where(kind, value_optional=True)
    # A flag that is given to the wrong command keeps its value, so that the error is about the flag itself.
    hold_flags = {name for command in COMMANDS.values() for name in flags_where(command.settings, holds_flags=True)}
    operands = []
    values: dict[str, str] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not _FLAG.match(word):
            operands.append(word)
            continue
        spelling, equals, value = word.partition("=")
        name = flag_name(spelling)
        field = kind.model_fields.get(name)
        if name in values:
            raise InputError(f"--{name} is given twice. Keep one.")
        if equals:
            values[name] = value
        elif rest and (name in hold_flags or not _FLAG.match(rest[0])):
            values[name] = rest.pop(0)
        elif name in value_optional or (field and field.annotation in (bool, bool | None)):
            values[name] = "true"
        elif field is None and name != "config":
            values[name] = "true"  # `resolve` reports it as unknown, with a suggestion.
        else:
            raise InputError(f"--{name} needs a value.")
    return [f"--{name}={value}" for name, value in values.items()], operands
