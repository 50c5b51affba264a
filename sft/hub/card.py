"""The model card. Whatever a user named or wrote is inside a code block, where Markdown and HTML are only text."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from sft.hub.recipe import hub_model, recipe
from sft.hub.redaction import redacted
from sft.run.outcome import Outcome


def model_card(repository: str, record: Mapping[str, Any], outcome: Outcome) -> str:
    settings, revisions = recipe(record), record["revisions"]
    metadata = {
        "library_name": "transformers",
        "base_model": hub_model(record),
        "datasets": [name for name in revisions.get("datasets", {}) if name == settings["dataset"].partition(":")[0]],
        "tags": ["trl", "sft"],
    }
    merged = " Its adapter is merged into the weights." if {"lora", "qlora"} & settings.keys() else ""
    sections = [
        f"---\n{_yaml({key: value for key, value in metadata.items() if value})}\n---",
        f"# `{repository}`",
        f"Step {outcome.best_step} of a fine-tuning run with `sft`.{merged}",
        _block(f"vllm serve {repository}", "sh"),
        *(["It was trained with the system prompt in the recipe. Send that too."] if "system" in settings else []),
        "## Scores",
        "Step 0 is the model before training. The best step was picked on these same rows, which flatters its score."
        + (" The test set had no part in that choice." if outcome.test else ""),
        _block(redacted("\n".join(outcome.scores())), "text"),
        "## Recipe",
        "The flags of `sft train`. Local files appear by name alone.",
        _block(_yaml(settings), "yaml"),
        "## Versions",
        _block(_yaml({"revisions": revisions, "packages": record.get("versions", {})}), "yaml"),
    ]
    return "\n\n".join(sections) + "\n"


class _Dumper(yaml.SafeDumper):
    def text(self, text: str) -> yaml.ScalarNode:
        # Only double quotes give back every kind of line break.
        return self.represent_scalar("tag:yaml.org,2002:str", redacted(text), None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.text)


def _yaml(content: Mapping[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100).rstrip("\n")


def _block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
