"""A model's chat template, and what trial conversations show that it can print."""

import datetime
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from sft.data.preludes import PLAIN, tools_as_text, with_defaults
from sft.data.rows import Message, Row
from sft.errors import InputError

# No text that a user writes holds these.
TEXT, THOUGHT, ARGUMENT = "SFTANSWER7f3a9c1e", "SFTTHOUGHT7f3a9c1e", "SFTARGUMENT7f3a9c1e"
_ORDER, _PURPOSE, _OUTCOME = "SFTSYSTEM7f3a9c1e", "SFTTOOL7f3a9c1e", "SFTRESULT7f3a9c1e"

QUESTION: Message = {"role": "user", "content": "Hello"}
ANSWER: Message = {"role": "assistant", "content": TEXT}
REASONED: Message = ANSWER | {"reasoning_content": THOUGHT}
SYSTEM: Message = {"role": "system", "content": _ORDER}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": {"what": ARGUMENT}}}],
}
RESULT: Message = {"role": "tool", "content": _OUTCOME}
_PARAMETERS = {"type": "object", "properties": {"what": {"type": "string", "description": "A thing."}}}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": _PURPOSE, "parameters": _PARAMETERS}}]

_THINKING_SWITCHES = ("enable_thinking", "thinking")


class Unprintable(Exception):
    """The template raised for a conversation, or left out a part of it."""


class Template:
    def __init__(self, tokenizer: Any, chat: bool, tools: bool, reasoning: bool) -> None:
        """`tools` and `reasoning` say whether it will be asked to print those."""
        self._tokenizer = tokenizer
        self._now = datetime.datetime.now()  # Some print the date, which must not change between two rows.
        self._in_parts = self._arguments_as_text = False
        self._trial_tools: list[dict[str, Any]] | None = None
        self.source: str = PLAIN
        if chat and tokenizer.chat_template:
            self.source = tokenizer.get_chat_template(tools=_TOOLS if tools else None)
        elif chat and starts_with_bos(tokenizer):
            self.source = "{{ bos_token }}" + PLAIN
        self._find_content_form()
        self._prints_system = _ORDER in self.trial([SYSTEM, QUESTION, ANSWER])
        if reasoning:
            self._switch_on_reasoning()
        self.prints_reasoning = THOUGHT in self.trial([QUESTION, REASONED])
        self.knows_tools = not tools or self._find_tool_form()

    def apply(self, turns: Sequence[Message], row: Row | None = None, prompting: bool = False) -> str:
        """With the tools and the arguments of `row`. Without one, it is a trial."""
        if row and not self._prints_system and turns[0]["role"] == "system":
            raise Unprintable("it takes no system prompt")
        try:
            return self._tokenizer.apply_chat_template(
                self.shaped(turns),
                tools=row.tools if row else self._trial_tools,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompting,
                **{"strftime_now": self._now.strftime} | ((row and row.template_args) or {}),
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise Unprintable(f"{type(error).__name__}: {str(error)!r:.200}") from None

    def head(self, prompt: Sequence[Message], row: Row | None = None) -> str:
        """All that stands before a finished answer's text."""
        head, found, _ = self.apply([*prompt, ANSWER], row).rpartition(TEXT)
        if not found:
            raise Unprintable("it does not print the answer")
        return head

    def trial(self, turns: Sequence[Message], prompting: bool = False) -> str:
        """Empty if the template raises."""
        with suppress(Unprintable):
            return self.apply(turns, prompting=prompting)
        return ""

    def shaped(self, turns: Sequence[Message]) -> list[Message]:
        """The turns as this template reads them."""
        shaped: list[Message] = []
        unanswered: list[Message] = []
        for number, turn in enumerate(turns):
            turn = dict(turn)
            if "reasoning_content" in turn:
                turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
            if "tool_calls" in turn:
                turn["tool_calls"] = [self._call(call, number, at) for at, call in enumerate(turn["tool_calls"])]
                unanswered = list(turn["tool_calls"])
            elif turn["role"] == "tool" and unanswered:
                call = next((call for call in unanswered if call["id"] == turn.get("tool_call_id")), unanswered[0])
                unanswered.remove(call)
                turn = {"name": call["function"]["name"], "tool_call_id": call["id"]} | turn
            if not isinstance(turn["content"], str):  # Where a file lies must not show in a prompt.
                turn["content"] = [{"type": "image"} if part["type"] == "image" else part for part in turn["content"]]
            elif self._in_parts:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            shaped.append(turn)
        return shaped

    def _call(self, call: Message, turn: int, at: int) -> Message:
        call = {"id": f"call{turn:03}{at:02}"} | call  # Mistral's templates insist on an id of nine characters.
        if self._arguments_as_text:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            return call | {"function": call["function"] | {"arguments": arguments}}
        return call

    def _find_content_form(self) -> None:
        """The templates of vision-language models read each turn as a list of parts."""
        reasons = []
        for self._in_parts in (False, True):
            try:
                self.head([QUESTION])
                return
            except Unprintable as error:
                reasons.append(error)
        raise InputError(f"The chat template cannot be used ({reasons[0]}). Give another with --chat_template.")

    def _switch_on_reasoning(self) -> None:
        if THOUGHT not in self.trial([QUESTION, REASONED]):
            given = self.source
            for switch in _THINKING_SWITCHES:
                self.source = with_defaults(given, {switch: True})
                if THOUGHT in self.trial([QUESTION, REASONED]):
                    return
            self.source = given

    def _find_tool_form(self) -> bool:
        """Returns whether the template prints tools itself."""
        self._trial_tools = _TOOLS
        for self._arguments_as_text in (False, True):
            text = self.trial([QUESTION, CALL, RESULT, ANSWER])
            # A template that wants the arguments as text may also print an object, as Python writes it.
            if all(mark in text for mark in (_PURPOSE, ARGUMENT, _OUTCOME, TEXT)) and "{'what'" not in text:
                return True
        self._arguments_as_text = False
        self.source = tools_as_text(self.source, self._in_parts)
        return False


def starts_with_bos(tokenizer: Any) -> bool:
    return tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
