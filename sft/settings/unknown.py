"""The errors for unknown flags, config keys and fields of `--trainer`. Each names all, with what to use instead."""

import json
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from sft.errors import InputError, suggestion
from sft.settings.other_tools import OTHER_MEANINGS, POINTERS, RENAMED_TRAINER_FIELDS, pointer, tool_of, trainer_field
from sft.settings.trainer_fields import OPEN_TRAINER_FIELDS, RESERVED_TRAINER_FIELDS

_TYPO_CUTOFF = 0.7
"""A flag that is less alike than this is another setting, and a wrong guess misleads."""
_FIELD_TYPO_CUTOFF = 0.85
"""A field that is less alike than this may be one that a newer transformers has added."""
_FIELDS = [*OPEN_TRAINER_FIELDS, *RESERVED_TRAINER_FIELDS]


def refuse_unknown(flags: Collection[str], typed: Mapping[str, Any], in_file: Mapping[str, Any], config: str) -> None:
    """`flags` are the command's. `in_file` is what the file `config` holds."""
    values = {**in_file, **typed}
    unknown = {name: value for name, value in values.items() if name not in flags}
    if not unknown:
        return
    tool = tool_of(in_file)
    fields = {name: field for name in unknown if "trainer" in flags and (field := trainer_field(name))}
    to_trainer = _trainer_advice({fields[name]: unknown[name] for name in fields}, "trainer" in values)

    def advice_on(name: str) -> str:
        if advice := to_trainer if name in fields else pointer(name, flags):
            return f"{advice[0].upper()}{advice[1:]}."
        if tool and name not in typed:
            return ""  # It is no typo.
        return suggestion(name, [*flags, "config"], "--", _TYPO_CUTOFF).strip()

    if len(unknown) == 1 and not tool:
        (name,) = unknown
        subject = f"Unknown flag --{_printable(name)}{'' if name in typed else f' in {config}'}."
        raise InputError(" ".join(filter(None, [subject, advice_on(name), "--help lists them all."])))

    names_by_advice: dict[str, list[str]] = {}
    for name in unknown:
        shown = f"--{_printable(name)}" if name in typed else _printable(name)
        names_by_advice.setdefault(advice_on(name) or "This command has no such flag.", []).append(shown)
    for name, advice in OTHER_MEANINGS.get(str(tool), {}).items():
        if name in in_file:
            names_by_advice.setdefault(advice, []).append(name)
    if tool:
        heading = f"{config} is a config file for {tool}. docs/migrating.md in sft's source translates its settings."
    else:
        where = f", counting keys in {config}" if unknown.keys() - typed.keys() else ""
        heading = f"{len(unknown)} unknown flags{where}. --help lists the known ones."
    lines = [f"  {', '.join(names)}: {advice}" for advice, names in names_by_advice.items()]
    raise InputError("\n".join([heading, *lines]))


def is_surely_wrong_field(name: str) -> bool:
    """For a name outside `OPEN_TRAINER_FIELDS`: whether `--trainer` can refuse it without importing TRL."""
    is_typo = suggestion(name, _FIELDS, cutoff=_FIELD_TYPO_CUTOFF)
    return name in POINTERS or name in RENAMED_TRAINER_FIELDS or bool(is_typo)


def describe_wrong_fields(names: Collection[str]) -> str:
    """For fields that `--trainer` does not take. It lacks its full stop, as a validator's message does."""

    def sentence(name: str) -> str:
        if name in RESERVED_TRAINER_FIELDS:
            return f"{name} is set by sft; {RESERVED_TRAINER_FIELDS[name]}."
        advice = f"use {RENAMED_TRAINER_FIELDS[name]}" if name in RENAMED_TRAINER_FIELDS else POINTERS.get(name)
        guess = suggestion(name, _FIELDS, cutoff=_TYPO_CUTOFF)
        return f"SFTConfig has no field {name!r}{f'; {advice}.' if advice else f'.{guess}'}"

    return " ".join([*map(sentence, names), "Correct it" if len(names) == 1 else "Correct them"])


def _trainer_advice(fields: Mapping[str, Any], has_trainer: bool) -> str:
    """A key that a file leaves empty keeps its default."""
    mapping = json.dumps({name: _typed(value) for name, value in fields.items() if value is not None}, default=str)
    if mapping == "{}":
        return "remove it, or give it a value in --trainer"
    return f"add {mapping[1:-1]} to --trainer" if has_trainer else f"use --trainer {shlex.quote(mapping)}"


def _typed(value: Any) -> Any:
    """The command line gives text, and so does YAML for `1e-4`."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)[1:-1]
