"""The command line: arguments in, one command run, an exit status out."""

import re
import signal
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from types import FrameType
from typing import NoReturn

import fire

from sft.errors import EngineError, InputError, Terminated, TrainingError, suggestion
from sft.settings import Settings, resolve
from sft.settings.base import Group
from sft.settings.config_file import flag_name
from sft.settings.doctor import DoctorSettings
from sft.settings.inspect import InspectSettings


@dataclass(frozen=True)
class Command:
    """The module `sft.commands.<name>` does the work, in `run(settings) -> exit status`."""

    summary: str
    settings: type[Group]


COMMANDS = {
    "train": Command("Fine-tune, score as it goes, keep the best. Run it again to resume.", Settings),
    "inspect": Command("Show what train would do with these flags, without loading weights.", InspectSettings),
    "doctor": Command("Check this machine, and with train's flags check it against that run.", DoctorSettings),
}
_MAY_STAND_BARE = {"lora", "qlora"}
_FLAG = re.compile(r"--[A-Za-z][\w-]*(=|$)")


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    try:
        name, flags = _split_command(arguments)
        if not arguments or {"-h", "--help"} & set(flags):
            print(_help(name))
            return 0
        kind = COMMANDS[name].settings
        settings = resolve(kind, _parse(flags, kind))
        return int(import_module(f"sft.commands.{name}").run(settings))
    except (InputError, EngineError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Terminated:
        return 128 + signal.SIGTERM


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise Terminated


def _split_command(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    if not arguments or arguments[0].startswith("-"):
        return "train", arguments
    if arguments[0] not in COMMANDS:
        raise InputError(f"Unknown command {arguments[0]!r}.{suggestion(arguments[0], COMMANDS)} See --help.")
    return arguments[0], arguments[1:]


def _parse(words: Sequence[str], kind: type[Group]) -> dict[str, str]:
    # Fire would run a command before it noticed an unknown flag, and would read `007` or `a,b` as Python.
    # So it only collects the flags, as text.
    @fire.decorators.SetParseFn(str)  # type: ignore[untyped-decorator]
    def collect(**flags: str) -> dict[str, str]:
        return flags

    return fire.Fire(collect, command=_paired(words, kind), serialize=lambda flags: None)


def _paired(words: Sequence[str], kind: type[Group]) -> list[str]:
    """Each flag as `--name=value`. Fire takes a forgotten value for True and a leading dash for a flag."""
    values: dict[str, str] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not _FLAG.match(word):
            raise InputError(f"Unexpected {word!r}. Flags start with --, and a value with spaces needs quotes.")
        typed, equals, value = word.partition("=")
        name = flag_name(typed)
        field = kind.model_fields.get(name)
        if name in values:
            raise InputError(f"--{name} is given twice. Keep one.")
        if equals:
            values[name] = value
        elif rest and (name == "vllm" or not _FLAG.match(rest[0])):
            values[name] = rest.pop(0)
        elif name in _MAY_STAND_BARE or (field.annotation is bool if field else name != "config"):
            values[name] = "true"
        else:
            raise InputError(f"--{name} needs a value.")
    return [f"--{name}={value}" for name, value in values.items()]


def _help(name: str) -> str:
    lines = ["Usage: sft [COMMAND] --flag VALUE ...", "", "Commands (train is the default)"]
    lines += [_entry(known, command.summary) for known, command in COMMANDS.items()]
    kind = COMMANDS[name].settings
    for group in [base for base in kind.__mro__ if Group in base.__bases__ and issubclass(base, Group)]:
        lines += ["", str(group.__doc__)]
        for flag in group.model_fields:
            field = kind.model_fields[flag]
            text = " ".join(str(field.description).split())
            if field.is_required():
                text += " Required."
            elif field.default_factory is None and field.default:
                text += f" Default: {field.default}."
            lines.append(_entry(f"--{flag}", text))
    lines += ["", "Other", _entry("--config", "A YAML, JSON or TOML file of these flags. Typed flags win.")]
    return "\n".join(lines)


def _entry(term: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"  {term:<23} ", subsequent_indent=" " * 26)
