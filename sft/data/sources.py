"""From what `--dataset` names to its splits."""

import logging
import re
from pathlib import Path

from sft.data import json_files
from sft.data.records import SPLITS, Record
from sft.errors import InputError, one_line

logger = logging.getLogger(__name__)


def read_splits(source: str) -> dict[str, list[Record]]:
    """The source's `train`, `test` and `validation` rows, as far as it has them."""
    path = Path(source)
    if path.is_file():
        if path.suffix.lower() not in json_files.SUFFIXES:
            raise InputError(f"{source}: only JSON and JSON Lines files are read. Save it as .json or .jsonl.")
        found = json_files.read_json(path)
    elif path.is_dir():
        raise InputError(f"{source} is a folder. Name a JSON or JSON Lines file in it.")
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", source) and path.suffix.lower() not in json_files.SUFFIXES:
        found = _read_hub(source)
    else:
        raise InputError(f"There is no file {path.absolute()}. Check the path, or give a Hub id (owner/name).")
    splits: dict[str, list[Record]] = {}
    for name, records in found.items():
        meaning = SPLITS.get(name.lower())
        if meaning is None or meaning in splits:
            logger.warning("%s: the split %r (%d rows) is not used.", source, name, len(records))
        elif records:
            splits[meaning] = records
    return splits


def _read_hub(name: str) -> dict[str, list[Record]]:
    import datasets

    try:
        splits = datasets.load_dataset(*name.split(":"))
    except Exception as error:
        raise InputError(
            f"{name} is not a file, and the Hub did not give it ({one_line(error)}). "
            "Check the name, add :SUBSET if it has several, and set HF_TOKEN if it is private."
        ) from error
    return {
        split: [Record(f"{name}, {split}, row {n}", str(n), row) for n, row in enumerate(rows, 1)]
        for split, rows in splits.items()
    }
