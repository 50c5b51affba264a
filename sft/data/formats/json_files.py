"""Reading JSON and JSON Lines. The content tells them apart, because people use either suffix for both."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from sft.data.formats.json_stream import JsonStream
from sft.data.records import SPLITS, Part, Record
from sft.errors import InputError

_WRAPPERS = {"data", "rows", "records", "items", "examples"}


def read_json(path: Path) -> dict[str, Part]:
    stream = JsonStream(path)
    if not stream.peek():
        raise InputError(f"{path} is empty. Add rows to it.")
    if stream.peek() == "[":
        return {"train": partial(_whole, path)}
    if stream.peek() != "{":
        return {"train": partial(_lines, path)}
    holders, only_objects = [], True
    for key in stream.entries():
        only_objects &= stream.peek() == "{"
        if _skip(stream):
            holders.append(str(key))
    if not stream.peek():
        if any(name.strip().lower() in SPLITS for name in holders):
            return {name: partial(_under, path, name) for name in holders}
        if wrappers := [name for name in holders if name.lower() in _WRAPPERS]:
            return {name: partial(_under, path, name) for name in wrappers}
        if only_objects:
            return {"train": partial(_whole, path)}
        return {"train": partial(_lone, path)}
    return {"train": partial(_lines, path)}


def _skip(stream: JsonStream) -> bool:
    """Pass a value without holding all of it. Returns whether it could be a collection of rows."""
    if stream.peek() not in ("[", "{"):
        stream.value()
        return False
    kinds = {type(stream.value()) for _ in stream.entries()}
    return not kinds or dict in kinds


def _lines(path: Path) -> Iterator[Record]:
    stream = JsonStream(path)
    while stream.peek():
        yield Record(stream.where, stream.value(), path.parent)


def _lone(path: Path) -> Iterator[Record]:
    for record in _lines(path):
        lengths = {len(value) if isinstance(value, list) else 0 for value in record.columns.values()}
        if len(record.columns) > 1 and len(lengths) == 1 and min(lengths) > 1:
            raise InputError(f"{path} holds a list for each column. Save it as a list of rows, or one object a line.")
        yield record


def _whole(path: Path) -> Iterator[Record]:
    stream = JsonStream(path)
    yield from _rows(stream, str(path), path)
    if stream.peek():
        raise InputError(f"{stream.where}: more follows the list of rows. Give one list, or one object a line.")


def _under(path: Path, name: str) -> Iterator[Record]:
    stream = JsonStream(path)
    for key in stream.entries():
        if key == name:
            yield from _rows(stream, f"{path}, {name}", path)
            return
        _skip(stream)


def _rows(stream: JsonStream, source: str, path: Path) -> Iterator[Record]:
    for number, key in enumerate(stream.entries(), 1):
        yield Record(f"{source}, row {number if key is None else repr(key)}", stream.value(), path.parent, key)
