"""From `--vary` to the trials: each one's settings, and the name of its folder. Imports no torch."""

import hashlib
import json
import re
from dataclasses import dataclass
from itertools import product
from typing import Any

from sft.errors import InputError
from sft.run.folder import RunFolder
from sft.settings import Settings, resolve
from sft.settings.sweep import SweepSettings

SEED_KEYS = ("seed", "train_seed")

_PROCESS_WIDE_FIELDS = ("tf32", "full_determinism", "use_liger_kernel", "torch_compile")
"""Fields of `--trainer` that change the state of the process, and so would reach the other trials."""
_MAX_VALUE_LENGTH = 32
_MAX_NAME_LENGTH = 160


@dataclass(frozen=True)
class Trial:
    values: dict[str, Any]
    """Its point on the grid, under the keys of `--vary`."""
    settings: Settings

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.settings.run_path)

    @property
    def name(self) -> str:
        return self.settings.run_path.name

    def in_folder(self, name: str) -> "Trial":
        path = self.settings.run_path.with_name(name)
        return Trial(self.values, self.settings.model_copy(update={"output_dir": str(path)}))


def expand_grid(sweep: SweepSettings) -> list[Trial]:
    """Every combination, with the last key changing fastest. Each is validated as `train` would."""
    trials: dict[str, Trial] = {}
    for point in product(*sweep.vary.values()):
        flags = sweep.model_dump(mode="json", exclude_unset=True, exclude={"vary"})
        for key, value in zip(sweep.vary, point, strict=True):
            _set(flags, key, value)
        try:
            settings = resolve(Settings, flags | {"output_dir": str(sweep.run_path / "trial")})
        except InputError as error:
            raise InputError(f"--vary: {error}") from None
        validated = settings.model_dump(mode="json")
        values = {key: _get(validated, key) for key in sweep.vary}
        trial = Trial(values, settings).in_folder(name_of(values))
        if trials.setdefault(trial.name, trial) is not trial:
            raise InputError(f"--vary gives the trial {trial.name} twice. Remove the value that is repeated.")
    for field in _PROCESS_WIDE_FIELDS:
        if len({repr(trial.settings.trainer.get(field)) for trial in trials.values()}) > 1:
            raise InputError(f"--vary: trainer.{field} would reach all trials. Give it once, in --trainer.")
    return list(trials.values())


def name_of(values: dict[str, Any]) -> str:
    """Such as `learning_rate=0.0001_lora=8`. It is safe as a file name, and differs whenever the values do."""
    name = "_".join(f"{_label(key, _MAX_NAME_LENGTH)}={_label(value)}" for key, value in sorted(values.items()))
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}-{_digest(values)}"


def _label(value: Any, max_length: int = _MAX_VALUE_LENGTH) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if re.fullmatch(r"[\w.+-]+", text, re.ASCII) and len(text) <= max_length:
        return text
    # The name appears in comparison.html, which shows no folders and no hosts.
    shown = "" if "://" in text else text.rstrip("/").rpartition("/")[2]
    words = re.sub(r"[^\w.]+", "-", shown, flags=re.ASCII)[:_MAX_VALUE_LENGTH].strip("-")
    return f"{words}-{_digest(value)}".lstrip("-")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]


def _path(key: str) -> list[str]:
    """`--seed` also picks the rows to score, which must be the same for all trials."""
    return ["train_seed"] if key in SEED_KEYS else key.split(".")


def _set(flags: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = _path(key)
    container: Any = flags
    for part in parents:
        index = _index(container, part, key)
        container = container.setdefault(index, {}) if isinstance(container, dict) else container[index]
    index = _index(container, last, key)
    container[index] = value


def _get(flags: dict[str, Any], key: str) -> Any:
    value: Any = flags
    for part in _path(key):
        value = value[_index(value, part, key)]
    return value


def _index(container: Any, part: str, key: str) -> Any:
    if isinstance(container, dict) and part:
        return part
    if isinstance(container, list) and part.isdecimal() and int(part) < len(container):
        return int(part)
    raise InputError(f"--vary: {key} names no part of --{_path(key)[0]}. Correct it, or vary the whole flag.")
