"""Which columns hold the prompt and the answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sft.data.records import Record
from sft.data.turns import is_turn, read_turns
from sft.errors import InputError

CHATS = ("messages", "conversations", "conversation")
# In ranks. A later rank is looked at only if no earlier one is there; two of one rank are ambiguous.
_PROMPTS = (("prompt",), ("instruction", "question", "query", "problem", "input", "inputs"), ("text", "sentence"))
_ANSWERS = (
    ("res",),
    ("completion", "response", "answer", "output", "outputs", "target", "targets", "solution", "reply"),
    ("label", "category", "intent"),
)


@dataclass(frozen=True)
class Columns:
    prompt: str
    """Text, or turns."""
    answer: str | None
    """None where the answer is the last of the prompt column's turns, or is not wanted."""


def header_names(*keys: str | None) -> set[str]:
    """What a table's header is likely to hold."""
    ranks = (CHATS, *_PROMPTS, *_ANSWERS)
    return {name for rank in ranks for name in rank} | {key.strip().lower() for key in keys if key}


def is_batch_request(record: Record) -> bool:
    """Whether it is a line of OpenAI's batch format."""
    row = record.columns
    return isinstance(row, dict) and "custom_id" in row and isinstance(row.get("body"), dict)


class Cells:
    """A record's values, by names in any letter case."""

    def __init__(self, record: Record) -> None:
        if not isinstance(record.columns, dict):
            raise InputError(f'{record.where} is not an object. Write each row as {{"prompt": ..., "res": ...}}.')
        self.where = record.where
        self.values: Mapping[str, Any] = record.columns
        if is_batch_request(record):
            self.values = {**self.values["body"], "id": self.values["custom_id"]}
        self._spellings: dict[str, list[str]] = {}
        for name in self.values:
            self._spellings.setdefault(name.strip().lower(), []).append(name)

    def name(self, wanted: str) -> str | None:
        if wanted in self.values:
            return wanted
        alike = self._spellings.get(wanted.strip().lower(), ())
        if len(alike) > 1:
            raise InputError(f"{self.where} has both {alike[0]!r} and {alike[1]!r}. Rename one.")
        return alike[0] if alike else None

    def get(self, wanted: str) -> Any:
        name = self.name(wanted)
        return None if name is None else self.values[name]

    def error(self, fault: str, flags: str) -> InputError:
        listed = ", ".join(f"{name!r:.60}" for name in list(self.values)[:30]) or "none"
        return InputError(f"{self.where} {fault}. Its columns are: {listed}. Choose with {flags}.")


def choose_columns(cells: Cells, prompt_key: str | None, res_key: str | None, answers: bool) -> Columns:
    """From a source's first row. Its other rows are held to the same columns."""
    for key, flag in ((prompt_key, "--prompt_key"), (res_key if answers else None, "--res_key")):
        if key is not None and cells.name(key) is None:
            raise cells.error(f"has no {key!r}", flag)
    if prompt_key is not None and res_key is not None and cells.name(prompt_key) == cells.name(res_key):
        raise InputError("--prompt_key and --res_key name the same column. Give each its own.")
    replies = _candidates(cells, res_key, _ANSWERS, prompt_key) if answers else []
    prompts = _candidates(cells, prompt_key, _PROMPTS, res_key)
    if prompt_key is None and (chats := _candidates(cells, None, (CHATS,), res_key)):
        # Chat datasets often repeat their first turn in a column, which is no second way to read them.
        prompts = chats + prompts if replies else chats
    if len(prompts) == 1 and len(replies) > 1 and _is_answered(cells, prompts[0]):
        replies = []
    for found, role, flag in ((prompts, "prompt", "--prompt_key"), (replies, "answer", "--res_key")):
        if len(found) > 1:
            raise cells.error(f"could have its {role} in {' or '.join(map(repr, found))}", flag)
    if not prompts:
        flags = "--prompt_key and --res_key" if answers and not replies else "--prompt_key"
        raise cells.error("has no column that is known to hold a prompt", flags)
    if res_key is None and _is_answered(cells, prompts[0]):
        return Columns(prompts[0], None)
    if answers and not replies and not holds_turns(prompts[0], cells.get(prompts[0])):
        raise cells.error("has no column that is known to hold an answer", "--res_key")
    return Columns(prompts[0], replies[0] if replies else None)


def holds_turns(column: str, value: Any) -> bool:
    if isinstance(value, str):
        return column.strip().lower() in CHATS and value.lstrip().startswith("[")
    turns = value if isinstance(value, list) else [value]
    return not turns or any(is_turn(turn) for turn in turns)


def _is_answered(cells: Cells, column: str) -> bool:
    value = cells.get(column)
    turns = read_turns(value, cells.where) if holds_turns(column, value) else []
    return bool(turns) and turns[-1]["role"] == "assistant"


def _candidates(cells: Cells, key: str | None, ranks: tuple[tuple[str, ...], ...], taken: str | None) -> list[str]:
    if key is not None:
        return [str(cells.name(key))]
    other = None if taken is None else cells.name(taken)
    for rank in ranks:
        # Alpaca's `input` goes with its `instruction`.
        wanted = [name for name in rank if name != "input" or not cells.name("instruction")]
        if found := [name for name in map(cells.name, wanted) if name is not None and name != other]:
            return found
    return []
