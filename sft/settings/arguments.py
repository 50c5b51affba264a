"""From the words of a command line to its command and its flags."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

import fire

from sft.errors import InputError, suggestion
from sft.settings.base import Group, flags_where
from sft.settings.catalog import COMMANDS
from sft.settings.config_file import is_config_file
from sft.settings.help import CONFIG, describe
from sft.settings.other_tools import COMMAND_POINTERS
from sft.settings.parsing import flag_name
from sft.settings.slurm import JOBS

_FLAG = re.compile(r"--[A-Za-z][\w-]*(=|$)")


def split_command(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    if not arguments or (word := arguments[0]).startswith("-") or is_config_file(word):
        return "train", arguments
    if word in COMMAND_POINTERS:
        raise InputError(f"Unknown command {word!r}: {COMMAND_POINTERS[word]}. See --help.")
    if word not in COMMANDS:
        raise InputError(f"Unknown command {word!r}.{suggestion(word, COMMANDS)} See --help.")
    return word, arguments[1:]


def given_flags(name: str, words: Sequence[str]) -> dict[str, Any]:
    command = COMMANDS[name]
    job: Sequence[str] = []
    if name == "slurm":
        words, job = _split_job(words)
    values, operands = _pair_flags(words, command.settings)
    given: dict[str, Any] = _parse([f"--{flag}={'true' if value is None else value}" for flag, value in values.items()])
    if given.keys() - {*command.settings.model_fields, "config"}:
        return given  # `resolve` names all unknown flags, which often explain the other faults.
    if bare := [flag for flag, value in values.items() if value is None]:
        meaning = CONFIG if bare[0] == "config" else describe(command, bare[0])
        raise InputError(f"--{bare[0]} needs a value. {meaning}")
    surplus = operands
    if command.operand and not job:
        surplus = [] if command.takes_several else operands[1:]
    if surplus:
        raise InputError(f"Unexpected {surplus[0]!r}. {_advice_on_operand(surplus[0], words, command.settings)}")
    operands += job
    if command.operand:
        if command.operand in given or (not operands and command.settings.model_fields[command.operand].is_required()):
            raise InputError(f"Use it as: sft {name} {command.usage()} --flag VALUE ...")
        if operands:
            given[command.operand] = operands if command.takes_several else operands[0]
    return given


def _advice_on_operand(word: str, words: Sequence[str], kind: type[Group]) -> str:
    """Other tools take a config file or a model as the first word, and several values with spaces between them."""
    if word == words[0] and is_config_file(word):
        return f"Give a config file as --config {shlex.quote(word)}."
    if word == words[0] and "model" in kind.model_fields and not word.startswith("-"):
        return f"Give a run or a model as --model {shlex.quote(word)}."
    return "Flags start with --, a list takes commas, and a value with spaces needs quotes."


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


def _pair_flags(words: Sequence[str], kind: type[Group]) -> tuple[dict[str, str | None], list[str]]:
    """Each flag with its value, or None if that is missing, and the other words.

    Fire would read a forgotten value as True, and a value that starts with a dash as a flag.
    """
    value_optional = flags_where(kind, value_optional=True)
    # A flag that is given to the wrong command keeps its value, so that the error is about the flag itself.
    hold_flags = {name for command in COMMANDS.values() for name in flags_where(command.settings, holds_flags=True)}
    operands = []
    values: dict[str, str | None] = {}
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
        else:
            values[name] = None
    return values, operands
