"""Reading `--config`: YAML, JSON or TOML whose keys are the flags' names."""

import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from sft.errors import InputError, one_line


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} is given twice")
        mapping[key] = value
    return mapping


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": parse_yaml,
    ".yml": parse_yaml,
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
}


def read_config(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"--config {name}: name a file that ends in {', '.join(_PARSERS)}.")
    try:
        content = parse(path.read_text(encoding="utf-8-sig"))
        if not isinstance(content, dict):
            raise ValueError("it must map flag names to values, such as `learning_rate: 1e-4`")
        return _unique([(flag_name(str(key)), value) for key, value in content.items()])
    except OSError as error:
        raise InputError(f"--config {name}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"--config {name} cannot be read ({one_line(error)}). Correct the file.") from None


def flag_name(typed: str) -> str:
    return typed.lstrip("-").replace("-", "_").lower()
