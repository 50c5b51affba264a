"""Which files of a folder make which split."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from sft.data.records import SPLITS
from sft.errors import InputError

logger = logging.getLogger(__name__)

_NUMBER = re.compile(
    r"(?P<kept>(?<![a-z])(v|ver|version|rev|fold|seed|run)[ _-]?\d+|\(\d+\))|\d+(-[0-9a-f]{16})?", re.I
)
"""A shard's number, unless it is that of a version, a fold or a copy."""


def files_by_split(folder: Path, is_data: Callable[[Path], bool]) -> dict[str, list[Path]]:
    """A file's split is a word of its name or its subfolder's: `train.csv`, `data/test-00001.parquet`, `dev/a.json`."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        inner = path.relative_to(folder)
        # Spreadsheets and archivers leave files of their own beside the data.
        if is_data(path) and path.is_file() and not any(part.startswith((".", "~$", "__")) for part in inner.parts):
            words = [word for word in re.findall("[a-z]+", str(inner).lower()) if word in SPLITS]
            found[words[-1] if words else ""].append(path)
    unnamed = found.pop("", [])
    if found and unnamed:
        logger.warning("%s: not used, for naming no split: %s.", folder, _listed(unnamed, folder))
    if not found and not unnamed:
        raise InputError(f"{folder} holds no data files. Name a file, or a folder with train and test files.")
    for paths in found.values() or [unnamed]:
        if len({(path.parent, _NUMBER.sub(r"\g<kept>", path.name)) for path in paths}) > 1:
            raise InputError(
                f"{folder} holds files that are not shards of one split: {_listed(paths, folder)}. Name one."
            )
        if len(paths) > 1:
            logger.info("%s: %d files are read as one split: %s.", folder, len(paths), _listed(paths, folder))
    return found or {"train": unnamed}


def _listed(paths: list[Path], folder: Path) -> str:
    return ", ".join(str(path.relative_to(folder)) for path in paths[:10])
