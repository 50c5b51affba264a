"""From records to conversations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sft.data.records import Number, Record
from sft.errors import InputError
from sft.settings import DataSettings

Message = dict[str, Any]


@dataclass(frozen=True)
class Row:
    id: str
    where: str
    prompt: list[Message]
    """The turns before the answer."""
    answer: str
    set: str = "eval"
    """For an evaluation row, the name of its set."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row as the file has it, in JSON's types, for scorers."""


def to_rows(records: Sequence[Record], settings: DataSettings) -> list[Row]:
    if settings.prompt_key == settings.res_key:
        raise InputError("--prompt_key and --res_key name the same column. Give each its own.")
    system = [] if settings.system is None else [{"role": "system", "content": settings.system}]
    rows = []
    for record in records:
        if not isinstance(record.columns, dict):
            shape = f'{{"{settings.prompt_key}": ..., "{settings.res_key}": ...}}'
            raise InputError(f"{record.where} is not an object. Write each row as {shape}.")
        prompt = _required(record, settings.prompt_key, "--prompt_key")
        answer = _required(record, settings.res_key, "--res_key")
        identifier = record.columns.get(_column(record, "id"))
        key = record.key if identifier is None else _text(identifier, record)
        turns = [*system, {"role": "user", "content": prompt}]
        rows.append(Row(key, record.where, turns, answer, columns=json.loads(json.dumps(record.columns, default=str))))
    return rows


def _column(record: Record, wanted: str) -> str | None:
    if wanted in record.columns:
        return wanted
    alike = [name for name in record.columns if name.strip().lower() == wanted.strip().lower()]
    return alike[0] if len(alike) == 1 else None


def _required(record: Record, wanted: str, flag: str) -> str:
    column = _column(record, wanted)
    if column is None:
        columns = ", ".join(map(repr, list(record.columns)[:20])) or "none"
        raise InputError(f"{record.where} has no {wanted!r}. Its columns are: {columns}. Name one with {flag}.")
    value = record.columns[column]
    text = "" if value is None or value != value else _text(value, record)  # NaN is how pandas saves a gap.
    if not text.strip():
        raise InputError(f"{record.where}: {column!r} is empty. Fill it in, or remove the row.")
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value or [None]):
        raise InputError(f"{record.where}: {column!r} holds chat messages. Give its text instead.")
    return text


def _text(value: Any, record: Record) -> str:
    try:
        text = value if isinstance(value, str) else _json(value)
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{record.where} holds half of a character (a lone surrogate). Remove it.") from None
    except RecursionError:
        raise InputError(f"{record.where} is nested too deeply. Flatten it.") from None
    except TypeError:
        raise InputError(f"{record.where} holds a {type(value).__name__}. Choose a column of text.") from None
    return text


def _json(value: Any) -> str:
    """As `json.dumps` writes it, but with each number as the file had it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(key)}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value.text if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)
