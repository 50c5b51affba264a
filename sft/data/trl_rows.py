"""Evaluation rows from a dataset in one of TRL's formats."""

import json
from collections.abc import Iterable
from typing import Any

from sft.data.rows import Message, Row
from sft.errors import InputError


def from_trl(dataset: Iterable[dict[str, Any]]) -> tuple[list[Row], bool]:
    """The rows, and whether TRL puts them through the chat template."""
    rows, kinds = [], set()
    for number, example in enumerate(dataset, 1):
        where = f"eval_dataset, row {number}"
        if unrendered := [name for name in ("tools", "chat_template_kwargs", "images") if example.get(name)]:
            raise InputError(f"{where} has {unrendered[0]!r}, which evaluation cannot render. Remove it.")
        prompt, completion = example.get("prompt"), example.get("completion")
        plain = isinstance(prompt, str) and isinstance(completion, str)
        turns: list[Message]
        if plain:
            # TRL tokenizes the two together, so a space between them joins the completion's first token.
            turns = [
                {"role": "user", "content": str(prompt).removesuffix(" ")},
                {"role": "assistant", "content": completion},
            ]
        elif isinstance(prompt, list) and isinstance(completion, list):
            turns = prompt + completion
        else:
            turns = example.get("messages") or []
        if len(turns) < 2 or turns[-1].get("role") != "assistant" or not isinstance(turns[-1]["content"], str):
            raise InputError(
                f"{where} has no answer to score against. Give `prompt` and `completion`, "
                "or `messages` that end with the assistant's text."
            )
        columns = json.loads(json.dumps(example, default=str))
        rows.append(Row(str(example.get("id", number)), where, turns[:-1], turns[-1]["content"], columns=columns))
        kinds.add(plain)
    if len(kinds) != 1:
        raise InputError("eval_dataset must have rows, and all of them plain text or all conversations.")
    return rows, kinds == {False}
