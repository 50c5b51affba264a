"""Evaluation rows from a dataset that is given to a TRL trainer."""

import io
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from PIL import Image

from sft.data.parsing import RowParser
from sft.data.reasoning import split_reasoning
from sft.data.records import Record, to_json_value
from sft.data.rows import Row
from sft.data.splits import label_with_set
from sft.data.text import TextParser
from sft.data.turns import make_assistant_turn
from sft.errors import InputError

_TRL_COLUMNS = ("id", "prompt", "completion", "messages", "conversations", "tools", "chat_template_kwargs")


def load_trl_eval_rows(
    dataset: Iterable[dict[str, Any]], legacy: bool = False, text_key: str = "text"
) -> tuple[list[Row], bool]:
    """Evaluation rows from a dataset in one of TRL's formats, and whether TRL applies the chat template to them."""
    rows = []
    row_is_text = set()
    parser, text_parser = RowParser(legacy=legacy), TextParser(text_key)
    for number, example in enumerate(dataset, 1):
        location = f"eval_dataset, row {number}"
        # The prompt must come only from the columns that TRL trains on.
        columns = {name: example[name] for name in _TRL_COLUMNS if name in example}
        if images := [example["image"]] if example.get("image") else example.get("images"):
            columns["images"] = list(map(_encode_pil_image, images))
        prompt, completion = columns.get("prompt"), columns.get("completion")
        is_text = isinstance(prompt, str) and isinstance(completion, str)
        if is_text and images:
            raise InputError(f"{location} has images beside plain text. Give its prompt and completion as turns.")
        if is_text:
            # TRL tokenizes the two together, so a space between them joins the completion's first token.
            turns = [{"role": "user", "content": str(prompt).removesuffix(" ")}]
            reply = {"role": "assistant", "content": completion}
            answer = make_assistant_turn(str(completion))["content"] if legacy else split_reasoning(str(completion))[0]
            row = Row(str(columns.get("id", number)), location, turns, answer, reply=reply)
        elif isinstance(completion, list) or columns.keys() & {"messages", "conversations"}:
            row = parser.row(Record(location, columns))
        elif text_key in example and "prompt" not in example and not images:
            row, is_text = text_parser.row(Record(location, example)), True
        else:
            raise InputError(
                f"{location} has no answer to score against. Give `prompt` and `completion`, "
                f"`messages` that end with the assistant's turn, or plain text in `{text_key}`."
            )
        rows.append(row if row.is_text else replace(row, columns=to_json_value(example, location)))
        row_is_text.add(is_text)
    if len(row_is_text) != 1 or len({row.is_text for row in rows}) != 1:
        raise InputError("eval_dataset must have rows, and all of them plain text or all conversations.")
    return label_with_set(rows, "eval"), row_is_text == {False}


def _encode_pil_image(image: Any) -> Any:
    """The pixels that TRL trains on: converted to RGB, with EXIF orientation and transparency ignored."""
    if not isinstance(image, Image.Image):
        return image
    pixels = image.convert("RGB")
    pixels.info.clear()
    buffer = io.BytesIO()
    pixels.save(buffer, "PNG", compress_level=1)
    return {"bytes": buffer.getvalue()}
