"""The model card. Whatever a user named or wrote is inside a code block, where Markdown and HTML are only text."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from sft.export.hub.repository import redacted
from sft.run.record import RunRecord
from sft.run.sharing import base_model_id, shareable_settings
from sft.run.summary import RunSummary
from sft.settings.blocks import training_blocks


def model_card(repository: str, record: RunRecord, summary: RunSummary, adapter_step: int | None = None) -> str:
    """Of best/, or with `adapter_step` of that step's adapter alone."""
    recipe = shareable_settings(record)
    trained_on = {block["path"].partition(":")[0] for block in training_blocks(record.settings).values()}
    metadata = {
        "library_name": "peft" if adapter_step else "transformers",
        "base_model": base_model_id(record),
        "datasets": [name for name in record.revisions.datasets if name in trained_on],
        "tags": ["trl", "sft"],
    }
    introduction = f"Step {summary.best_step} of a fine-tuning run with `sft`."
    if "lora" in recipe or "qlora" in recipe:
        introduction += " Its adapter is merged into the weights."
    usage = [_code_block(f"vllm serve {repository}", "sh")]
    if adapter_step:
        introduction = f"The adapter of step {adapter_step} of a fine-tuning run with `sft`."
        if "qlora" in recipe:
            introduction += " It was scored on its base model in 4 bits, as `base_quantization_config.json` describes."
        usage = [_code_block(f'model = peft.AutoPeftModelForCausalLM.from_pretrained("{repository}")', "python")]
    if summary.worse_sets and adapter_step in (None, summary.best_step):
        introduction += " **On an evaluation set it is worse than the model that it began as.** See the scores."
    if "system" in recipe:
        usage.append("It was trained with the system prompt in the recipe. Send that too.")
    caveat = (
        "Step 0 is the model before training. The best step was picked on these same rows, which flatters its score."
    )
    if summary.test:
        caveat += " The test set had no part in that choice."
    sections = [
        f"---\n{_yaml({key: value for key, value in metadata.items() if value})}\n---",
        f"# `{repository}`",
        introduction,
        *usage,
        "## Scores",
        caveat,
        _code_block(redacted("\n".join(summary.public_lines())), "text"),
        "## Recipe",
        "The flags of `sft train`. Local files appear by name alone.",
        _code_block(_yaml(recipe), "yaml"),
        "## Versions",
        _code_block(_yaml({"revisions": record.revisions.to_dict(), "packages": record.versions}), "yaml"),
    ]
    return "\n\n".join(sections) + "\n"


class _Dumper(yaml.SafeDumper):
    def text(self, text: str) -> yaml.ScalarNode:
        # Only double quotes give back every kind of line break.
        return self.represent_scalar("tag:yaml.org,2002:str", redacted(text), None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.text)


def _yaml(content: Mapping[str, Any]) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100).rstrip("\n")


def _code_block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
