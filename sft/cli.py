"""The command line: arguments in, one command run, an exit status out."""

import inspect
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import FrameType
from typing import Any, NoReturn

import fire

from sft.batch.output import DiskError
from sft.errors import EngineError, InputError, Terminated, TrainingError, UploadError, suggestion
from sft.settings import Settings, resolve
from sft.settings.base import Group
from sft.settings.chat import ChatSettings
from sft.settings.config_file import flag_name
from sft.settings.doctor import DoctorSettings
from sft.settings.eval import EvalSettings
from sft.settings.export import ExportSettings
from sft.settings.generate import GenerateSettings
from sft.settings.inspect import InspectSettings
from sft.settings.report import ReportSettings
from sft.settings.score import ScoreSettings
from sft.settings.serve import ServeSettings
from sft.settings.slurm import JOBS, SlurmSettings


@dataclass(frozen=True)
class Command:
    """The module `sft.commands.<name>` does the work, in `run(settings) -> exit status`."""

    summary: str
    settings: type[Group]
    operand: str | None = None
    """The setting that is given without a flag."""
    takes_several: bool = False

    def usage(self) -> str:
        if not self.operand:
            return ""
        word = f"{self.operand.removesuffix('s').upper()}{'...' * self.takes_several}"
        return word if self.settings.model_fields[self.operand].is_required() else f"[{word}]"


COMMANDS = {
    "train": Command("Fine-tune, score as it goes, keep the best. Run it again to resume.", Settings),
    "inspect": Command("Show what train would do with these flags, without loading weights.", InspectSettings),
    "eval": Command("Score a model, adapter or checkpoint, or fill in a run's missing scores.", EvalSettings, "run"),
    "score": Command("Score saved answers again, with no model.", ScoreSettings, "file"),
    "report": Command("Write a run's report, or compare several runs in one.", ReportSettings, "runs", True),
    "generate": Command("Answer a file of prompts, to JSON Lines. Run it again to finish.", GenerateSettings),
    "serve": Command("Serve a model by OpenAI's API, until it is stopped.", ServeSettings),
    "chat": Command("Talk to that server, or to any other with OpenAI's API.", ChatSettings),
    "export": Command("Write a run's best model as one to ship: merged, AWQ or GGUF.", ExportSettings, "run"),
    "slurm": Command(
        "Submit train, generate or serve, with its flags, as a Slurm job.", SlurmSettings, "command", True
    ),
    "doctor": Command("Check this machine, and with train's flags check it against that run.", DoctorSettings),
}
_MAY_STAND_BARE = {"lora", "qlora"}
_HOLD_FLAGS = {"vllm", "sbatch"}
_FLAG = re.compile(r"--[A-Za-z][\w-]*(=|$)")


def main(work: Callable[[Sequence[str]], int] | None = None) -> NoReturn:
    signal.signal(signal.SIGTERM, terminate)
    sys.exit(run(sys.argv[1:], work))


def run(arguments: Sequence[str], work: Callable[[Sequence[str]], int] | None = None) -> int:
    """`work` takes the place of the commands, and has its faults reported as theirs are."""
    try:
        return (work or _run_command)(arguments)
    except (InputError, EngineError, TrainingError, DiskError, UploadError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Terminated:
        return 128 + signal.SIGTERM


def _run_command(arguments: Sequence[str]) -> int:
    name, flags = _split_command(arguments)
    if not arguments or {"-h", "--help"} & set(flags):
        print(_help(next((word for word in flags if word in JOBS), name) if name == "slurm" else name))
        return 0
    settings = resolve(COMMANDS[name].settings, given_flags(name, flags))
    return int(import_module(f"sft.commands.{name}").run(settings))


def terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise Terminated


def _split_command(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    if not arguments or arguments[0].startswith("-"):
        return "train", arguments
    if arguments[0] not in COMMANDS:
        raise InputError(f"Unknown command {arguments[0]!r}.{suggestion(arguments[0], COMMANDS)} See --help.")
    return arguments[0], arguments[1:]


def given_flags(name: str, words: Sequence[str]) -> dict[str, Any]:
    command = COMMANDS[name]
    words, job = _split_job(words) if name == "slurm" else (words, [])
    pairs, operands = _paired(words, command.settings)
    room = 0 if job else len(operands) if command.takes_several else int(bool(command.operand))
    if surplus := operands[room:]:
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
    start = next((at for at, word in enumerate(words) if word in JOBS), None)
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


def _paired(words: Sequence[str], kind: type[Group]) -> tuple[list[str], list[str]]:
    """Each flag as `--name=value`, and the other words.

    Fire takes a forgotten value for True and a leading dash for a flag.
    """
    operands = []
    values: dict[str, str] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not _FLAG.match(word):
            operands.append(word)
            continue
        typed, equals, value = word.partition("=")
        name = flag_name(typed)
        field = kind.model_fields.get(name)
        if name in values:
            raise InputError(f"--{name} is given twice. Keep one.")
        if equals:
            values[name] = value
        elif rest and (name in _HOLD_FLAGS or not _FLAG.match(rest[0])):
            values[name] = rest.pop(0)
        elif name in _MAY_STAND_BARE or (field.annotation in (bool, bool | None) if field else name != "config"):
            values[name] = "true"
        else:
            raise InputError(f"--{name} needs a value.")
    return [f"--{name}={value}" for name, value in values.items()], operands


def _help(name: str) -> str:
    lines = ["Usage: sft [COMMAND] --flag VALUE ...", "", "Commands (train is the default)"]
    lines += [_entry(f"{known} {command.usage()}", command.summary) for known, command in COMMANDS.items()]
    kind = COMMANDS[name].settings
    for heading, flags in _sections(kind):
        lines += ["", heading]
        for flag in flags:
            field = kind.model_fields[flag]
            text = " ".join(str(field.description).split())
            if field.is_required():
                text += " Required."
            elif field.default_factory is None and field.default:
                text += f" Default: {field.default}."
            lines.append(_entry(COMMANDS[name].usage() if flag == COMMANDS[name].operand else f"--{flag}", text))
    lines += ["", "Other", _entry("--config", "A YAML, JSON or TOML file of these flags. Typed flags win.")]
    return "\n".join(lines)


def _sections(kind: type[Group]) -> Iterator[tuple[str, list[str]]]:
    """Each class that names `Group` as a base is a heading, over the flags that it is the first to declare."""
    listed: set[str] = set()
    for group in kind.__mro__:
        if Group in group.__bases__:
            flags = [flag for flag in inspect.get_annotations(group) if flag not in listed]
            listed.update(flags)
            yield str(group.__doc__), flags


def _entry(term: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"  {term:<23} ", subsequent_indent=" " * 26)
