"""A run's settings as strangers may read them. A setting that is not named here is left out."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

_AS_GIVEN = """
    learning_rate batch_size epochs max_steps lora qlora seed max_length bad_rows prompt_key res_key system
    template_args yarn_factor yarn_original_length trust_remote_code eval_steps eval_rows patience metric
    lower_is_better eval_loss max_new_tokens temperature top_p samples stop choices regex
""".split()  # noqa: SIM905
_ONLY_NAMED = ["rubric", "json_schema", "grammar"]
"""These are often whole files, with rows as their examples."""
_TRAINER_WORDS = {"optim", "lr_scheduler_type", "lr_scheduler_kwargs", "loss_type", "packing_strategy"}
"""The other fields of `--trainer` that are not numbers name folders, hosts and projects."""
_WITHHELD = "(not shown)"


def hub_model(record: Mapping[str, Any]) -> str | None:
    """The id of the model that the run began with. A folder's revision is a longer hash than a commit's."""
    is_commit = re.fullmatch(r"[0-9a-f]{40}(\+.*)?", record["revisions"]["model"])
    return record["settings"]["model"] if is_commit else None


def recipe(record: Mapping[str, Any]) -> dict[str, Any]:
    """Files and folders appear by their last name alone."""
    settings = record["settings"]

    def source(given: Any) -> Any:
        if isinstance(given, dict):
            return {name: source(each) for name, each in given.items()}
        on_the_hub = given and given.partition(":")[0] in record["revisions"].get("datasets", {})
        return given if on_the_hub else _last_name(given)

    shown = {
        "model": hub_model(record) or _last_name(settings["model"]),
        **{name: source(settings.get(name)) for name in ("dataset", "eval_dataset", "test_dataset")},
        "chat_template": _last_name(settings.get("chat_template")),
        "score": ",".join(_last_name(spec.strip()) or "" for spec in settings["score"].split(",")),
        "judge_model": _last_name(settings.get("judge_model")),
        **{name: settings.get(name) for name in _AS_GIVEN},
        **{name: _WITHHELD for name in _ONLY_NAMED if settings.get(name)},
        "trainer": {
            name: value if name in _TRAINER_WORDS or isinstance(value, int | float) else _WITHHELD
            for name, value in settings.get("trainer", {}).items()
        },
    }
    if shown["max_steps"]:
        del shown["epochs"]
    return {name: value for name, value in shown.items() if value is not False and value not in (None, [], {})}


def _last_name(path: str | None) -> str | None:
    return path and (PurePath(path).name or ".")
