"""A model's chat template. Rendering small probe conversations shows what it supports and how its turns end."""

import json
import logging
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from sft.data.chat.template_patches import (
    FALLBACK_TEMPLATE,
    patch_clock,
    patch_defaults,
    patch_system_as_text,
    patch_tools_as_text,
)
from sft.data.rows import ChatFeatures, Message, Row
from sft.errors import InputError

logger = logging.getLogger(__name__)

# Probe conversations carry these strings, which no real text contains, so that they can be found in the output.
ANSWER_SENTINEL = "SFTANSWER7f3a9c1e"
REASONING_SENTINEL = "SFTTHOUGHT7f3a9c1e"
_ARGUMENT_SENTINEL = "SFTARGUMENT7f3a9c1e"
_SYSTEM_SENTINEL = "SFTSYSTEM7f3a9c1e"
_TOOL_SENTINEL = "SFTTOOL7f3a9c1e"
_RESULT_SENTINEL = "SFTRESULT7f3a9c1e"

# The turns that probe conversations are made of.
PROBE_USER: Message = {"role": "user", "content": "Hello"}
PROBE_ANSWER: Message = {"role": "assistant", "content": ANSWER_SENTINEL}
PROBE_REASONING: Message = PROBE_ANSWER | {"reasoning_content": REASONING_SENTINEL}
PROBE_SYSTEM: Message = {"role": "system", "content": _SYSTEM_SENTINEL}
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": {"what": _ARGUMENT_SENTINEL}}}],
}
PROBE_RESULT: Message = {"role": "tool", "content": _RESULT_SENTINEL}
_PROBE_PARAMETERS = {"type": "object", "properties": {"what": {"type": "string", "description": "A thing."}}}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "find", "description": _TOOL_SENTINEL, "parameters": _PROBE_PARAMETERS}}
]

_THINKING_SWITCHES = ("enable_thinking", "thinking")

_EMPTY_THINK_BLOCK = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")


class ChatTemplateError(Exception):
    """The template raised an error for a conversation, or left out part of it."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, chat: bool, tools: bool, reasoning: bool, date: datetime | None = None) -> None:
        """`tools` and `reasoning` say whether the dataset needs the template to render those."""
        self._tokenizer = tokenizer
        self._now = date or datetime.now()  # Some templates render the date, which must not change between rows.
        self._content_as_parts = self._arguments_as_text = False
        self._probe_tools: list[dict[str, Any]] | None = None
        self.source: str = FALLBACK_TEMPLATE
        if chat and tokenizer.chat_template:
            self.source = tokenizer.get_chat_template(tools=_PROBE_TOOLS if tools else None)
        elif chat and starts_with_bos(tokenizer):
            self.source = "{{ bos_token }}" + FALLBACK_TEMPLATE
        self._detect_content_format()
        self._must_log_system_as_text = not self._renders_system_after([])
        if self._must_log_system_as_text:
            self.source = patch_system_as_text(self.source)
        if reasoning:
            self._enable_reasoning()
        self.supports_reasoning = REASONING_SENTINEL in self.render_probe([PROBE_USER, PROBE_REASONING])
        self.supports_tools = not tools or self._detect_tool_format()

    def apply(self, turns: Sequence[Message], row: Row | None = None, add_generation_prompt: bool = False) -> str:
        """Render with the tools and template arguments of `row`, or as a probe if there is none."""
        if row:
            self._check_system_turns(turns)
        arguments = (row.template_args if row else None) or {}
        try:
            return self._tokenizer.apply_chat_template(
                self.format_messages(turns),
                tools=row.tools if row else self._probe_tools,
                chat_template=patch_clock(self.source, self._now),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **arguments,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise ChatTemplateError(f"{type(error).__name__}: {str(error)!r:.200}") from None

    def generation_prompt(self, prompt: Sequence[Message], row: Row | None = None) -> str:
        """The text before the answer in a finished conversation. `add_generation_prompt` may give something else."""
        prompt_text, found, _ = self.apply([*prompt, PROBE_ANSWER], row).rpartition(ANSWER_SENTINEL)
        if not found:
            raise ChatTemplateError("it does not print the answer")
        return prompt_text

    def render_probe(self, turns: Sequence[Message], add_generation_prompt: bool = False) -> str:
        """Returns an empty string if the template raises."""
        with suppress(ChatTemplateError):
            return self.apply(turns, add_generation_prompt=add_generation_prompt)
        return ""

    def format_messages(self, turns: Sequence[Message]) -> list[Message]:
        """The turns in the format that this template expects."""
        messages: list[Message] = []
        unanswered: list[Message] = []
        for number, turn in enumerate(turns):
            turn = dict(turn)
            if "reasoning_content" in turn:
                turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
            if "tool_calls" in turn:
                turn["tool_calls"] = [
                    self._format_tool_call(call, number, index) for index, call in enumerate(turn["tool_calls"])
                ]
                unanswered = list(turn["tool_calls"])
            elif turn["role"] == "tool" and unanswered:
                call = next((call for call in unanswered if call["id"] == turn.get("tool_call_id")), unanswered[0])
                unanswered.remove(call)
                turn = {"name": call["function"]["name"], "tool_call_id": call["id"]} | turn
            if not isinstance(turn["content"], str):  # Image paths must not appear in the prompt.
                turn["content"] = [{"type": "image"} if part["type"] == "image" else part for part in turn["content"]]
            elif self._content_as_parts:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            messages.append(turn)
        return messages

    def _renders_system_after(self, turns: list[Message]) -> bool:
        return _SYSTEM_SENTINEL in self.render_probe([*turns, PROBE_SYSTEM, PROBE_USER, PROBE_ANSWER])

    @cached_property
    def _renders_later_system(self) -> bool:
        return self._renders_system_after([PROBE_USER, PROBE_ANSWER])

    @cached_property
    def _renders_second_system(self) -> bool:
        return self._renders_system_after([PROBE_SYSTEM | {"content": "Be brief."}])

    def _check_system_turns(self, turns: Sequence[Message]) -> None:
        """Some templates print the first system turn and skip the others."""
        for index in [index for index, turn in enumerate(turns) if turn["role"] == "system"]:
            is_second = turns[index - 1]["role"] == "system"
            if index and not (self._renders_second_system if is_second else self._renders_later_system):
                raise ChatTemplateError("it takes a system prompt only as the first turn")
            if self._must_log_system_as_text:
                logger.info("The chat template takes no system prompt, so that leads the first question.")
                self._must_log_system_as_text = False

    def _format_tool_call(self, call: Message, turn_index: int, index: int) -> Message:
        call = {"id": f"call{turn_index:03}{index:02}"} | call  # Mistral's templates require a nine-character id.
        if self._arguments_as_text:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            return call | {"function": call["function"] | {"arguments": arguments}}
        return call

    def _detect_content_format(self) -> None:
        """The templates of vision-language models expect each turn's content as a list of parts."""
        errors = []
        for as_parts in (False, True):
            self._content_as_parts = as_parts
            try:
                self.generation_prompt([PROBE_USER])
                return
            except ChatTemplateError as error:
                errors.append(error)
        raise InputError(f"The chat template cannot be used ({errors[0]}). Give another with --chat_template.")

    def _enable_reasoning(self) -> None:
        if REASONING_SENTINEL not in self.render_probe([PROBE_USER, PROBE_REASONING]):
            original = self.source
            for switch in _THINKING_SWITCHES:
                self.source = patch_defaults(original, {switch: True})
                if REASONING_SENTINEL in self.render_probe([PROBE_USER, PROBE_REASONING]):
                    return
            self.source = original

    def _detect_tool_format(self) -> bool:
        """Returns whether the template renders tools itself. If not, it is patched to render them as text."""
        self._probe_tools = _PROBE_TOOLS
        sentinels = _TOOL_SENTINEL, _ARGUMENT_SENTINEL, _RESULT_SENTINEL, ANSWER_SENTINEL
        for as_text in (False, True):
            self._arguments_as_text = as_text
            text = self.render_probe([PROBE_USER, PROBE_CALL, PROBE_RESULT, PROBE_ANSWER])
            # A template that expects the arguments as a JSON string may accept a dict, and render its Python repr.
            if all(sentinel in text for sentinel in sentinels) and "{'what'" not in text:
                return True
        self._arguments_as_text = False
        self.source = patch_tools_as_text(self.source, self._content_as_parts)
        return False


def starts_with_bos(tokenizer: Any) -> bool:
    return tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


class TurnBoundaries:
    """Where the prompt ends and the response starts, and which tokens end a turn."""

    def __init__(
        self, tokenizer: Any, template: ChatTemplate, features: ChatFeatures, model_stop_ids: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._added_token_ids = set(tokenizer.get_added_vocab().values())
        self._closed_by_next_turn = False
        prompt_text = template.generation_prompt([PROBE_USER])
        self.end_tokens = self._find_end_tokens(model_stop_ids)
        """The tokens after an answer's text, up to and including the end-of-turn token."""
        self.stop_token_ids = list(dict.fromkeys([self.end_tokens[-1], *model_stop_ids]))
        self._call_ending = ("", "")
        """The text to remove from the end of a rendered tool call, and the text to append."""
        other_answers = []
        if features.reasoning:
            other_answers.append(self.render_with_reasoning(prompt_text).partition(REASONING_SENTINEL)[0])
        if features.tools and template.supports_tools:
            self._find_call_ending()
            calls = [PROBE_CALL, PROBE_REASONING | PROBE_CALL] if features.reasoning else [PROBE_CALL]
            other_answers += filter(None, (template.render_probe([PROBE_USER, call]) for call in calls))
        self.response_prefix = prompt_text[len(self._common_prefix(prompt_text, other_answers, features.reasoning)) :]
        """Template text before a plain answer that the model must generate, since other answers start differently."""

    def render_with_reasoning(self, prompt_text: str) -> str:
        """The probe question and an answer with reasoning, up to the end of the answer's text."""
        if self._template.supports_reasoning:
            rendered = self._template.render_probe([PROBE_USER, PROBE_REASONING])
            return rendered.rpartition(ANSWER_SENTINEL)[0] + ANSWER_SENTINEL
        return f"{self.add_think_block(prompt_text)}{ANSWER_SENTINEL}"

    @staticmethod
    def add_think_block(prompt_text: str) -> str:
        """For a template that does not render reasoning. Replaces an empty think block at the end of the prompt."""
        tail = _EMPTY_THINK_BLOCK.search(prompt_text, max(0, len(prompt_text) - 64))
        return f"{prompt_text[: tail.start() if tail else None]}<think>\n{REASONING_SENTINEL}\n</think>\n\n"

    def end_at_stop_token(self, text: str) -> str:
        """Make a conversation whose last turn calls tools end with the token that the engine stops on."""
        extra, missing = self._call_ending
        return text.removesuffix(extra) + missing

    def _common_prefix(self, prompt_text: str, other_answers: list[str], reasoning: bool) -> str:
        shared = commonprefix([prompt_text, *other_answers])  # noqa: RUF071
        native_prompt = self._template.render_probe([PROBE_USER], add_generation_prompt=True)
        if reasoning and native_prompt and shared.startswith(native_prompt):
            shared = native_prompt
        elif shared != prompt_text:  # The common prefix may end inside a token, as with <think> and </think>.
            encoding = self._tokenizer(prompt_text, add_special_tokens=False, return_offsets_mapping=True)
            spans = encoding["offset_mapping"]
            shared = prompt_text[: max((end for _, end in spans if end <= len(shared)), default=0)]
        # A space before the answer belongs to the answer's first token in most vocabularies.
        return shared.removesuffix(" ")

    def _find_end_tokens(self, model_stop_ids: Sequence[int]) -> list[int]:
        # A token that also closes the reasoning block cannot be the one that ends the turn.
        rendered = self._template.render_probe([PROBE_USER, PROBE_REASONING])
        between = rendered.partition(REASONING_SENTINEL)[2].partition(ANSWER_SENTINEL)[0]
        controls = self._added_token_ids - set(self._encode(between))
        # Some templates close a turn only by opening the next.
        for turns in ([PROBE_USER, PROBE_ANSWER], [PROBE_USER, PROBE_ANSWER, PROBE_USER]):
            tail = self._template.render_probe(turns).rpartition(ANSWER_SENTINEL)[2]
            tokens = self._encode(tail.partition(PROBE_USER["content"])[0].lstrip(" "))
            if ends := self._find_tokens(tokens, model_stop_ids) or self._find_tokens(tokens, controls):
                self._closed_by_next_turn = len(turns) > 2
                return tokens[: ends[0] + 1]
        if not model_stop_ids:
            raise InputError("The model's tokenizer has no end token. Set eos_token in tokenizer_config.json.")
        return [model_stop_ids[-1]]

    def _find_call_ending(self) -> None:
        """A tool call may end with a token of its own, which then has to be a stop token too."""
        tail = self._template.render_probe([PROBE_USER, PROBE_CALL]).rpartition(_ARGUMENT_SENTINEL)[2]
        tokens = self._encode(tail)
        ends = self._find_tokens(tokens, self.stop_token_ids)
        if not ends and self._closed_by_next_turn:
            with_result = self._template.render_probe([PROBE_USER, PROBE_CALL, PROBE_RESULT])
            tokens = self._encode(with_result.rpartition(_ARGUMENT_SENTINEL)[2].removeprefix(tail))
            if ends := self._find_tokens(tokens, self._added_token_ids):
                self._call_ending = ("", self._decode(tokens[: ends[0] + 1]))
        elif ends := ends or self._find_tokens(tokens, self._added_token_ids)[-1:]:
            self._call_ending = (tail.partition(self._decode([tokens[ends[0]]]))[2], "")
        if not ends:
            self._call_ending = ("", self._decode(self.end_tokens))
        elif tokens[ends[0]] not in self.stop_token_ids:
            self.stop_token_ids.append(tokens[ends[0]])

    def _find_tokens(self, tokens: list[int], wanted: Container[int]) -> list[int]:
        """The positions of the `wanted` tokens, other than whitespace."""
        return [index for index, token in enumerate(tokens) if token in wanted and self._decode([token]).strip()]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
