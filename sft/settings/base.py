"""What every group of settings shares: validation, and messages that name the flag."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from sft.errors import InputError, suggestion
from sft.settings.config_file import read_config


def _path_as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


def text_or_file(value: Any) -> Any:
    """What looks like a file's name gives the file's text, so that the text is what a run records."""
    if isinstance(value, Path) or (isinstance(value, str) and _names_a_file(value)):
        try:
            return Path(value).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ValueError(f"{value} cannot be read ({getattr(error, 'strerror', error)}). Check the path") from None
    return value


def _names_a_file(text: str) -> bool:
    return bool(re.fullmatch(r"[^\s{]*[./][\w-]+", text)) or os.path.isfile(text)  # noqa: PTH113


class Group(BaseModel):
    """Settings on one subject. The docstrings of a group and of its fields are their `--help`."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


G = TypeVar("G", bound=Group)


def resolve(kind: type[G], given: Mapping[str, Any]) -> G:
    """Validate `given`, on top of the file that its `config` names."""
    values = dict(given)
    config = values.pop("config", None)
    if config is not None:
        values = read_config(str(config)) | values

    def origin(name: object) -> str:
        return "" if name in given else f" in {config}"

    for name in values:
        if name not in kind.model_fields:
            nearest = suggestion(name, [*kind.model_fields, "config"], "--")
            raise InputError(f"Unknown flag --{name}{origin(name)}.{nearest} --help lists them all.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            raise InputError(reason) from None
        name = str(fault["loc"][0])
        if fault["type"] == "missing":
            described = " ".join(str(kind.model_fields[name].description).split())
            raise InputError(f"--{name} is required. {described}") from None
        # Our own validators word their whole message, and may hold a secret that must not be echoed.
        shown = "" if fault["type"] == "value_error" else f", not {values[name]!r}"
        raise InputError(f"--{name}{origin(name)}: {reason}{shown}.") from None
