"""Where a dataset is named, it may be a block: a mapping of `path` and the flags that it overrides for that file.

The functions here take a command's flags as a mapping, so they serve for its settings and for a run's record alike.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from sft.errors import one_line, suggestion
from sft.settings.parsing import dict_without_duplicates, flag_name, parse_yaml

Block = dict[str, Any]

DATASET_FLAGS = ("dataset", "eval_dataset", "test_dataset")

READING_KEYS = ("encoding", "prompt_key", "res_key", "text_key", "system")
SCORING_KEYS = ("score", "judge_model", "rubric", "eval_loss")
CONSTRAINT_KEYS = ("json_schema", "regex", "choices", "grammar")
DECODING_KEYS = ("max_new_tokens", "temperature", "top_p", "samples", "stop", *CONSTRAINT_KEYS)
EVAL_SET_KEYS = (*SCORING_KEYS, *DECODING_KEYS, "eval_rows", "lower_is_better", "guard")

BLOCK_KEYS = {
    "dataset": ("path", "weight", *READING_KEYS, *EVAL_SET_KEYS),  # The last are for the rows that it holds out.
    "eval_dataset": ("path", *READING_KEYS, *EVAL_SET_KEYS),
    "test_dataset": ("path", *READING_KEYS, *SCORING_KEYS, *DECODING_KEYS, "eval_rows"),
}

_SET_NAME = r"\w[\w-]*"
_SPLIT_NAMES = ("train", "training", "data", "dataset")


def parse_files(value: Any) -> Any:
    """`--dataset`: one path as it is, or else a list of blocks."""
    value = _parse_inline(value)
    if isinstance(value, str) and len(paths := _split_at_commas(value)) > 1:
        value = paths
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    if not value:
        raise ValueError("the list is empty. Name a file")
    blocks = [_parse_block(item, "dataset", f"entry {number}") for number, item in enumerate(value, 1)]
    return blocks[0]["path"] if len(blocks) == 1 and len(blocks[0]) == 1 else blocks


def parse_sets(value: Any, flag: str) -> Any:
    """`--eval_dataset` or `--test_dataset`: one path as it is, or else each set's path or block by its name."""
    value = _parse_inline(value)
    if isinstance(value, str) and re.match(f"{_SET_NAME} *=", value) and not _names_file(value):
        parts = [part.partition("=") for part in re.split(f", *(?={_SET_NAME} *=)", value)]
        value = {name.strip(): source.strip() for name, _, source in parts}
        if len(value) < len(parts):
            raise ValueError("two sets have one name. Give each its own")
    unnamed = ValueError("give each set a name of letters, digits, _ and -, as in math=a.jsonl,chat=b.jsonl")
    if isinstance(value, str) and len(paths := _split_at_commas(value)) > 1 and all(map(_exists, paths)):
        raise unnamed
    if isinstance(value, list | tuple):
        raise unnamed
    if not isinstance(value, Mapping):
        return value
    sets = {_only_name(flag): value} if _is_block(value, flag) else {str(name): one for name, one in value.items()}
    is_named = all(re.fullmatch(_SET_NAME, name) for name in sets)
    if not (sets and is_named and all(isinstance(one, str | Path | Mapping) and one for one in sets.values())):
        raise unnamed
    blocks = {name: _parse_block(one, flag, f"the set {name}") for name, one in sets.items()}
    return {name: block if len(block) > 1 else block["path"] for name, block in blocks.items()}


def training_blocks(flags: Mapping[str, Any]) -> dict[str, Block]:
    """Each file of `--dataset`, under the name of the set that it holds out. That of a single file is `eval`."""
    value = flags.get("dataset") or []
    blocks = [{"path": value}] if isinstance(value, str) else value
    if len(blocks) == 1:
        return {"eval": blocks[0]}
    named: dict[str, Block] = {}
    for block in blocks:
        name = stem = _name_of(block["path"])
        repeats = 1
        while name in named:
            repeats += 1
            name = f"{stem}-{repeats}"
        named[name] = block
    return named


def set_blocks(flags: Mapping[str, Any], flag: str) -> dict[str, Block]:
    """The sets that `--eval_dataset` or `--test_dataset` names."""
    value = flags.get(flag) or {}
    sets = {_only_name(flag): value} if isinstance(value, str) else value
    return {name: {"path": one} if isinstance(one, str) else one for name, one in sets.items()}


def eval_blocks(flags: Mapping[str, Any]) -> dict[str, Block]:
    """The sets of each evaluation: those of `--eval_dataset`, or else one from each training file."""
    return set_blocks(flags, "eval_dataset") or training_blocks(flags)


def all_blocks(flags: Mapping[str, Any]) -> Iterator[tuple[str, Block]]:
    """Every file that the flags name, with what a message calls it."""
    for number, block in enumerate(training_blocks(flags).values(), 1):
        yield f"--dataset, entry {number}", block
    for flag in DATASET_FLAGS[1:]:
        yield from ((f"--{flag}, the set {name}", block) for name, block in set_blocks(flags, flag).items())


def without_keys(flags: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """The flags, with these keys taken out of every block."""

    def strip(one: str | Block) -> str | Block:
        return one if isinstance(one, str) else {key: value for key, value in one.items() if key not in keys}

    stripped = dict(flags)
    for flag in DATASET_FLAGS:
        if isinstance(value := flags.get(flag), list):
            stripped[flag] = list(map(strip, value))
        elif isinstance(value, dict):
            stripped[flag] = {name: strip(one) for name, one in value.items()}
    return stripped


def overridden(flags: Mapping[str, Any], block: Block) -> dict[str, Any]:
    """The flags as they hold for one file. A key also cancels the flags that it could not be given with."""
    cancelled: set[str] = set()
    if block.get("text_key") or is_text_file(block.get("path", "")):
        cancelled |= {"prompt_key", "res_key"}
    if block.get("prompt_key") or block.get("res_key"):
        cancelled.add("text_key")
    if block.keys() & CONSTRAINT_KEYS:
        cancelled |= set(CONSTRAINT_KEYS)
    if block.get("temperature") == 0:
        cancelled |= {"samples", "top_p"}
    return {name: value for name, value in flags.items() if name not in cancelled} | block


def is_text_file(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(".txt") and not os.path.isdir(path)  # noqa: PTH112


def holds_text(flags: Mapping[str, Any], block: Block) -> bool:
    """Whether the file's rows are plain text, which is scored by its loss alone."""
    return is_text_file(block["path"]) or bool(overridden(flags, block).get("text_key"))


def _only_name(flag: str) -> str:
    return flag.removesuffix("_dataset")


def _name_of(source: str) -> str:
    """`snips/train.jsonl` is `snips`, `notes.txt` is `notes`, and `book.xlsx::May` is `book-May`.

    The working folder has no part in it, since a run's record must give the same names wherever it is read.
    """
    base, _, part = source.partition("::")
    path = Path(base)
    stem = Path(path.name.removesuffix(".gz")).stem
    if stem.lower() in _SPLIT_NAMES and path.parent.name not in ("", ".."):
        stem = path.parent.name
    if part.lower() in _SPLIT_NAMES:
        part = ""
    return "-".join(re.findall(r"\w+", f"{stem} {part}")) or "eval"


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111  # Path's method raises at a long text.


def _names_file(source: str) -> bool:
    return _exists(source) or _exists(source.partition("::")[0])


def _parse_inline(value: Any) -> Any:
    """On the command line, blocks are written as YAML or JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "[")) and not _names_file(value)):
        return value
    try:
        return parse_yaml(value)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is neither a file nor YAML or JSON ({one_line(error):.200}). Correct it") from None


def _split_at_commas(text: str) -> list[str]:
    """A path that exists keeps its commas, and so does the name of a sheet after `::`."""
    parts, paths = text.split(","), []
    while parts:
        count = next((count for count in range(len(parts), 1, -1) if _is_one_source(parts[:count])), 1)
        paths.append(",".join(parts[:count]))
        del parts[:count]
    return paths if len(paths) == 1 else [path.strip() for path in paths if path.strip()]


def _is_one_source(parts: list[str]) -> bool:
    joined = ",".join(parts)
    base, has_sheet, sheet = joined.partition("::")
    if _exists(joined) or _exists(joined.strip()):
        return True
    return bool(has_sheet) and _exists(base.strip()) and not any(map(_looks_like_source, sheet.split(",")[1:]))


def _looks_like_source(text: str) -> bool:
    return _exists(text.strip().partition("::")[0]) or bool(re.search(r"\w/\w|\.[A-Za-z]+$", text))


def _is_block(value: Mapping[Any, Any], flag: str) -> bool:
    """A set may be called `path`. It is one if every other entry names a dataset too."""

    def names_dataset(key: str, item: Any) -> bool:
        if key not in BLOCK_KEYS["dataset"]:
            return isinstance(item, Mapping | Path) or (isinstance(item, str) and _looks_like_source(item))
        return key not in ("rubric", *CONSTRAINT_KEYS) and isinstance(item, str | Path) and _exists(str(item))

    entries = {flag_name(str(key)): item for key, item in value.items()}
    if not isinstance(entries.pop("path", None), str | Path):
        return False
    if not entries:
        return flag != "eval_dataset"
    return not all(names_dataset(key, item) for key, item in entries.items())


def _parse_block(item: Any, flag: str, where: str) -> Block:
    if not isinstance(item, Mapping):
        item = {"path": item}
    block = dict_without_duplicates([(flag_name(str(key)), value) for key, value in item.items()])
    for key in [key for key in block if key not in BLOCK_KEYS[flag]]:
        if key in BLOCK_KEYS["dataset"]:
            raise ValueError(f"{where} has {key}, which does nothing in --{flag}. Remove it")
        keys = ", ".join(BLOCK_KEYS[flag])
        raise ValueError(
            f"{where} has the unknown key {key!r}.{suggestion(key, BLOCK_KEYS[flag])} Its keys are: {keys}"
        )
    if not isinstance(block.get("path"), str | os.PathLike) or not str(block["path"]):
        raise ValueError(f"{where} names no file. Give it a path, as in {{path: rows.jsonl}}")
    return block | {"path": os.path.expanduser(block["path"])}  # noqa: PTH111
