"""Resolving `--dataset` (a file, a folder of shards, or a Hub id at a pinned commit) to a reader for each split."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path

from sft.data.readers.json_files import read_json
from sft.data.readers.tables import read_csv
from sft.data.records import SPLIT_ALIASES, IgnoredSheet, ReadOptions, Record, SplitReader
from sft.errors import InputError

logger = logging.getLogger(__name__)

_SHARD_NUMBER = re.compile(
    r"(?P<kept>(?<![a-z])(v|ver|version|rev|fold|seed|run)[ _-]?\d+|\(\d+\))|\d+(-[0-9a-f]{16})?", re.I
)
"""A shard's number in a file name. The number of a version, a fold or a copy matches as `kept` instead."""

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_CSV_SUFFIXES = {".csv", ".tsv"}
_SUFFIXES = {*_JSON_SUFFIXES, *_CSV_SUFFIXES, ".parquet", ".xlsx"}
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")

_commits: ContextVar[dict[str, str]] = ContextVar("commits")


def read_splits(
    source: str, names: Collection[str] = (), encoding: str | None = None, legacy: bool = False
) -> dict[str, SplitReader]:
    """Readers for those of the `train`, `test` and `validation` splits that the source has. A lone split is `train`.

    `SOURCE::NAME` selects one split or sheet. The other arguments are the fields of `ReadOptions`.
    """
    base, _, selected = (source, "", "") if Path(source).exists() else source.partition("::")
    readers = _read(base, ReadOptions(names, encoding, legacy))
    if not selected:
        readers = _drop_ignored_sheets(base, readers)
    listed = ", ".join(map(repr, list(readers)[:20])) or "none"
    if selected:
        matches = [name for name in readers if name.lower() == selected.lower()]
        if not matches:
            raise InputError(f"{base} has no split or sheet {selected!r}. It has: {listed}.")
        return {"train": readers[matches[0]]}
    if not any(name.strip().lower() in SPLIT_ALIASES for name in readers):
        if len(readers) > 1:
            raise InputError(f"{base} has several parts: {listed}. Choose one, as in {base}::{next(iter(readers))}.")
        return {"train": next(iter(readers.values()))} if readers else {}
    splits: dict[str, SplitReader] = {}
    for name, reader in readers.items():
        canonical = SPLIT_ALIASES.get(name.strip().lower())
        if canonical is None or canonical in splits:
            logger.warning("%s: the split %r is not used.", source, name)
        else:
            splits[canonical] = reader
    return splits


def is_hub_dataset(source: str) -> bool:
    """Whether `read_splits` would load it from the Hub. Makes no network request."""
    return not Path(source).exists() and _match_hub_id(source.partition("::")[0]) is not None


def _match_hub_id(base: str) -> re.Match[str] | None:
    return None if Path(base).exists() or _suffix(Path(base)) in {*_SUFFIXES, ".txt"} else _HUB_ID.fullmatch(base)


def _drop_ignored_sheets(base: str, readers: dict[str, SplitReader]) -> dict[str, SplitReader]:
    for name in [name for name, reader in readers.items() if isinstance(reader, IgnoredSheet)]:
        logger.warning("%s: the sheet %r has no header that sft knows, and is not used.", base, name)
    return {name: reader for name, reader in readers.items() if not isinstance(reader, IgnoredSheet)}


def _read(source: str, options: ReadOptions) -> dict[str, SplitReader]:
    path = Path(source)
    if path.is_file():
        return _read_file(path, options)
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        from sft.data.readers.arrow import read_saved

        return read_saved(path)
    if path.is_dir():
        files = _find_split_files(path)
        return {split: partial(_read_shards, paths, options) for split, paths in files.items()}
    if hub := _match_hub_id(source):
        from sft.data.readers.arrow import read_hub

        return read_hub(hub[1], hub[2], resolve_commit(hub[1]))
    raise missing_dataset(path)


def missing_dataset(path: Path) -> InputError:
    return InputError(f"There is no file {path.absolute()}. Check the path, or give a Hub id (owner/name).")


def _read_file(path: Path, options: ReadOptions) -> dict[str, SplitReader]:
    if _suffix(path) in _JSON_SUFFIXES:
        return read_json(path, options)
    if _suffix(path) in _CSV_SUFFIXES:
        return read_csv(path, options)
    if path.suffix.lower() == ".parquet":
        from sft.data.readers.arrow import read_parquet

        return read_parquet(path)
    if path.suffix.lower() == ".xlsx":
        from sft.data.readers.workbooks import read_workbook

        return read_workbook(path, options)
    raise InputError(f"{path} is of no kind that sft reads. Save it as one of {', '.join(sorted(_SUFFIXES))}.")


def _read_shards(paths: list[Path], options: ReadOptions) -> Iterator[Record]:
    for path in paths:
        readers = _drop_ignored_sheets(str(path), _read_file(path, options))
        if len(readers) > 1:
            raise InputError(f"{path} has splits or sheets of its own. Name the file, not its folder.")
        for reader in readers.values():
            yield from reader()


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _find_split_files(folder: Path) -> dict[str, list[Path]]:
    """A file's split is a word of its name or its subfolder's: `train.csv`, `data/test-00001.parquet`, `dev/a.json`."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        relative = path.relative_to(folder)
        # Skip the hidden and lock files that spreadsheets and archivers leave beside the data.
        is_hidden = any(part.startswith((".", "~$", "__")) for part in relative.parts)
        if _suffix(path) in _SUFFIXES and path.is_file() and not is_hidden:
            words = [word for word in re.findall("[a-z]+", str(relative).lower()) if word in SPLIT_ALIASES]
            found[words[-1] if words else ""].append(path)
    unnamed = found.pop("", [])
    if found and unnamed:
        logger.warning("%s: not used, for naming no split: %s.", folder, _format_paths(unnamed, folder))
    if not found and not unnamed:
        raise InputError(f"{folder} holds no data files. Name a file, or a folder with train and test files.")
    for paths in found.values() or [unnamed]:
        if len({(path.parent, _SHARD_NUMBER.sub(r"\g<kept>", path.name)) for path in paths}) > 1:
            raise InputError(
                f"{folder} holds files that are not shards of one split: {_format_paths(paths, folder)}. Name one."
            )
        if len(paths) > 1:
            logger.info("%s: %d files are read as one split: %s.", folder, len(paths), _format_paths(paths, folder))
    return found or {"train": unnamed}


def _format_paths(paths: list[Path], folder: Path) -> str:
    return ", ".join(str(path.relative_to(folder)) for path in paths[:10])


@contextmanager
def pin_commits(recorded: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Read Hub datasets at the `recorded` commits, so that a resumed run gets the rows that it started with.

    Yields the commit of each dataset. Any other dataset that is read in the block is added at its latest commit.
    """
    token = _commits.set(dict(recorded))
    try:
        yield _commits.get()
    finally:
        _commits.reset(token)


def resolve_commit(dataset: str) -> str | None:
    """None if the Hub cannot be asked. `load_dataset` then uses a cached copy, or reports the problem."""
    from huggingface_hub import HfApi

    commits = _commits.get({})
    if dataset not in commits:
        with suppress(Exception):
            if newest := HfApi().dataset_info(dataset, timeout=10).sha:
                commits[dataset] = newest
    return commits.get(dataset)
