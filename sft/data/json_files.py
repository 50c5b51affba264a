"""Reading JSON and JSON Lines."""

import json
from pathlib import Path
from typing import Any

from sft.data.records import SPLITS, Number, Record
from sft.errors import InputError

SUFFIXES = {".json", ".jsonl", ".ndjson"}


def read_json(path: Path) -> dict[str, list[Record]]:
    """The file's splits by name. A file without any is all `train`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} is empty. Add rows to it.")
    if len(lines) > 1 and _is_json(lines[0][1]):
        return {"train": [Record(f"{path}, line {n}", str(n), _parse(line, path, n)) for n, line in lines]}
    return _splits(_parse(text, path, 1), path)


def _splits(content: Any, path: Path) -> dict[str, list[Record]]:
    if not isinstance(content, dict):
        return {"train": _records(content, str(path))}
    if not all(isinstance(value, list | dict) for value in content.values()):
        return {"train": _records([content], str(path))}
    if not any(name.lower() in SPLITS for name in content):
        return {"train": _records(content, str(path))}
    return {name: _records(rows, f"{path}, {name}") for name, rows in content.items()}


def _records(rows: Any, source: str) -> list[Record]:
    if isinstance(rows, list):
        return [Record(f"{source}, row {n}", str(n), row) for n, row in enumerate(rows, 1)]
    if isinstance(rows, dict):
        return [Record(f"{source}, row {key!r}", key, row) for key, row in rows.items()]
    raise InputError(f"{source} holds no rows. Give a list of objects with a prompt and an answer.")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, parse_float=Number, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place}: not valid JSON ({error.msg}). Correct it there.") from None
    except RecursionError:
        raise InputError(f"{path}, from line {first_line}: nested too deeply to read. Flatten it.") from None
    except ValueError as error:
        raise InputError(f"{path}, from line {first_line}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} is in one object twice, so a value would be lost. Rename one.")
        content[key] = value
    return content
