"""From records, in any of the shapes that people use, to rows."""

from typing import Any

from sft.data.columns import Cells, Columns, choose_columns, holds_turns
from sft.data.findings import NO_ANSWER, NO_PROMPT, Fault
from sft.data.images import with_images
from sft.data.records import Record
from sft.data.rows import Message, Row, is_trained, parts_of
from sft.data.turns import MOST_TURNS, answer_turn, read_tools, read_turns, unpadded
from sft.data.values import calls_as_text, is_gap, parsed, plain, text_of
from sft.errors import InputError

LONGEST_TEXT = 4_000_000
"""In characters: about a million tokens."""

_IMAGES = ("image", "images", "image_path")
_WITH_INSTRUCTION = ("input", "context")
_UNDERSTOOD = ("system", "history", "tools", "functions", "reasoning_content", "chat_template_kwargs", *_IMAGES)


class RowMaker:
    """Makes the rows of one source, in order. Without `answers`, each is only a prompt, and its `answer` is empty."""

    def __init__(
        self, prompt_key: str | None = None, res_key: str | None = None, system: str | None = None, answers: bool = True
    ) -> None:
        self._keys, self._system, self._answers = (prompt_key, res_key), system, answers
        self._columns: Columns | None = None
        self._count = 0
        self.description = ""
        """Which columns are read, once a row has been made."""

    def row(self, record: Record) -> Row:
        """A `Fault` concerns this row alone, so that the next can still be made."""
        self._count += 1
        where = record.where
        columns = plain(record.columns, where)
        cells = Cells(record)
        if record.padded:
            columns = {name: unpadded(value) for name, value in columns.items()}
        if self._columns is None:
            self._columns = choose_columns(cells, *self._keys, self._answers)
            self.description = _describe(self._columns, cells)
        turns = self._turns(self._columns, cells, record.padded)
        last = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
        sources = _image_sources(cells)
        if sources or any(isinstance(turn["content"], list) for turn in turns):
            turns = with_images(turns, sources, record)
        _check_prompt(turns, where)
        answer = _reference(turns, last, where) if self._answers else ""
        key = cells.get("id")
        row = Row(
            record.key or str(self._count) if is_gap(key) else text_of(key, where),
            where,
            turns,
            answer,
            columns=columns,
            reply=last if self._answers and last != {"role": "assistant", "content": answer} else None,
            tools=read_tools(cells.get("tools") or cells.get("functions"), where, record.padded),
            template_args=_template_args(cells.get("chat_template_kwargs"), where),
        )
        if sum(map(len, row.texts())) > LONGEST_TEXT:
            raise InputError(f"{where} has more than {LONGEST_TEXT:,} characters of text. Split or remove it.")
        return row

    def _turns(self, columns: Columns, cells: Cells, padded: bool) -> list[Message]:
        where, value = cells.where, cells.get(columns.prompt)
        if cells.name(columns.prompt) is None:
            raise Fault(NO_PROMPT, where, f"has no {columns.prompt!r}")
        if holds_turns(columns.prompt, value):
            turns = read_turns(value, where, padded)
        else:
            texts = [text_of(cells.get(name), where) for name in _prompt_columns(columns, cells)]
            turns = [*_history(cells), {"role": "user", "content": "\n\n".join(filter(str.strip, texts))}]
        if columns.answer is not None:
            if turns and turns[-1]["role"] == "assistant":
                raise InputError(f"{where} has an answer both in its turns and in {columns.answer!r}. Keep one.")
            turns += _answer(columns.answer, cells, padded)
        system = self._system if is_gap(cells.get("system")) else text_of(cells.get("system"), where)
        if system is not None and not any(turn["role"] == "system" for turn in turns):
            turns.insert(0, {"role": "system", "content": system})
        return turns


def _prompt_columns(columns: Columns, cells: Cells) -> list[str]:
    more = map(cells.name, _WITH_INSTRUCTION if columns.prompt.strip().lower() == "instruction" else ())
    return [columns.prompt, *(name for name in more if name is not None and name != columns.answer)]


def _answer(column: str, cells: Cells, padded: bool) -> list[Message]:
    if cells.name(column) is None:
        raise Fault(NO_ANSWER, cells.where, f"has no {column!r}")
    value = cells.get(column)
    # An answer may be any object, even one with a `role`. It is turns only if it ends with the assistant's.
    last = value[-1] if isinstance(value, list) and value else value
    if isinstance(last, dict) and (last.get("role") == "assistant" or last.get("from") == "gpt"):
        return read_turns(value, cells.where, padded)
    value = unpadded(value) if padded else value
    return [answer_turn(text_of(value, cells.where), text_of(cells.get("reasoning_content"), cells.where))]


def _history(cells: Cells) -> list[Message]:
    """Alpaca's earlier turns, as pairs."""
    if is_gap(cells.get("history")):
        return []
    pairs = parsed(cells.get("history"), "`history`", cells.where)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError(f"{cells.where}: `history` must list [prompt, answer] pairs. Correct or rename the column.")
    roles = ("user", "assistant")
    turns = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_turns(turns[: MOST_TURNS + 1], cells.where)


def _image_sources(cells: Cells) -> list[Any]:
    sources = []
    for name, value in cells.values.items():
        if name.strip().lower() in _IMAGES or _holds_images(value):
            is_list = isinstance(value, str) and value.startswith("[")
            value = parsed(value, repr(name), cells.where) if is_list else value
            sources += [item for item in (value if isinstance(value, list) else [value]) if not is_gap(item)]
    return sources


def _holds_images(value: Any) -> bool:
    """An image column of `datasets` may have any name."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and first.keys() == {"bytes", "path"}


def _template_args(value: Any, where: str) -> dict[str, Any] | None:
    arguments = {} if is_gap(value) else parsed(value, "`chat_template_kwargs`", where)
    if not isinstance(arguments, dict):
        raise InputError(f"{where}: `chat_template_kwargs` is not an object. Correct or rename the column.")
    return {name: given for name, given in arguments.items() if given is not None} or None


def _is_empty(turn: Message) -> bool:
    return "tool_calls" not in turn and not any(part.get("path") or part["text"].strip() for part in parts_of(turn))


def _check_prompt(turns: list[Message], where: str) -> None:
    if all(map(_is_empty, turns)) or any(turn["role"] == "user" and _is_empty(turn) for turn in turns):
        raise Fault(NO_PROMPT, where, "has an empty prompt")


def _reference(turns: list[Message], last: Message | None, where: str) -> str:
    if last is None:
        raise Fault(NO_ANSWER, where, "does not end with the assistant's turn")
    if not is_trained(last):
        raise Fault(NO_ANSWER, where, "ends with a turn of weight 0")
    if _is_empty(last):
        raise Fault(NO_ANSWER, where, "has only reasoning" if "reasoning_content" in last else "has an empty answer")
    if empty := [number for number, turn in enumerate(turns, 1) if is_trained(turn) and _is_empty(turn)]:
        raise Fault(NO_ANSWER, where, f"has an empty answer in turn {empty[0]}")
    return calls_as_text(last["tool_calls"]) if "tool_calls" in last else last["content"]


def _describe(columns: Columns, cells: Cells) -> str:
    prompt = _prompt_columns(columns, cells)
    kind = "turns" if holds_turns(columns.prompt, cells.get(columns.prompt)) else "prompts"
    others = [name for name in cells.values if name not in (*prompt, columns.answer, cells.name("id"))]
    read = [name for name in others if name.strip().lower() in _UNDERSTOOD or _holds_images(cells.values[name])]
    clauses = {
        f"{kind} from": prompt,
        "answers from": [columns.answer] if columns.answer else [],
        "also read:": read,
        "not shown to the model:": [name for name in others if name not in read],
    }
    listed = {clause: ", ".join(f"{name!r:.60}" for name in names[:10]) for clause, names in clauses.items()}
    return "; ".join(f"{clause} {names}" for clause, names in listed.items() if names)
