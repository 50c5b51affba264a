"""Where a template's answers begin and end, found by having it print placeholders.

No model's markers are written here, but for the think tags that stand in where a template prints no reasoning.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from sft.data.rows import Forms
from sft.data.template import ANSWER, ARGUMENT, CALL, QUESTION, REASONED, RESULT, TEXT, THOUGHT, Template
from sft.errors import InputError

_EMPTY_THOUGHT = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")


class Borders:
    def __init__(self, tokenizer: Any, template: Template, forms: Forms, known_stops: Sequence[int]) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._controls = set(tokenizer.get_added_vocab().values())
        self._closed_by_next_turn = False
        head = template.head([QUESTION])
        self.ending = self._find_ending(known_stops)
        """The tokens from the end of an answer's text through the one that ends the turn."""
        self.stop_ids = list(dict.fromkeys([self.ending[-1], *known_stops]))
        self._after_call = ("", "")
        if forms.tools and template.knows_tools:
            self._find_call_ending()
        others = [self.reasoned(head).partition(THOUGHT)[0]] if forms.reasoning else []
        if forms.tools and template.knows_tools:
            calls = [CALL, REASONED | CALL] if forms.reasoning else [CALL]
            others += filter(None, (template.trial([QUESTION, call]) for call in calls))
        self.lead = head[len(self._shared_start(head, others, forms.reasoning)) :]
        """The end of a plain answer's head that is the model's to write, because other answers begin differently."""

    def reasoned(self, head: str) -> str:
        """An answer with reasoning, through its text, for the trial question whose `head` is given."""
        if self._template.prints_reasoning:
            return self._template.trial([QUESTION, REASONED]).rpartition(TEXT)[0] + TEXT
        return f"{self.thinking_in_tags(head)}{TEXT}"

    @staticmethod
    def thinking_in_tags(head: str) -> str:
        tail = _EMPTY_THOUGHT.search(head, max(0, len(head) - 64))
        return f"{head[: tail.start() if tail else None]}<think>\n{THOUGHT}\n</think>\n\n"

    def close_call(self, text: str) -> str:
        """A conversation that ends in tool calls, ending with the token on which the engine stops."""
        surplus, lacking = self._after_call
        return text.removesuffix(surplus) + lacking

    def _shared_start(self, head: str, others: list[str], reasons: bool) -> str:
        shared = commonprefix([head, *others])  # noqa: RUF071
        own = self._template.trial([QUESTION], prompting=True)
        if reasons and own and shared.startswith(own):
            shared = own
        elif shared != head:  # It may end inside a token, as with <think> and </think>.
            spans = self._tokenizer(head, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
            shared = head[: max((end for _, end in spans if end <= len(shared)), default=0)]
        # A space before the answer belongs to the answer's first token in most vocabularies.
        return shared.removesuffix(" ")

    def _find_ending(self, known: Sequence[int]) -> list[int]:
        # What also closes the reasoning does not end the turn.
        between = self._template.trial([QUESTION, REASONED]).partition(THOUGHT)[2].partition(TEXT)[0]
        controls = self._controls - set(self._encode(between))
        # Some templates close a turn only by opening the next.
        for turns in ([QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]):
            tail = self._template.trial(turns).rpartition(TEXT)[2]
            tokens = self._encode(tail.partition(QUESTION["content"])[0].lstrip(" "))
            if ends := self._places(tokens, known) or self._places(tokens, controls):
                self._closed_by_next_turn = len(turns) > 2
                return tokens[: ends[0] + 1]
        if not known:
            raise InputError("The model's tokenizer has no end token. Set eos_token in tokenizer_config.json.")
        return [known[-1]]

    def _find_call_ending(self) -> None:
        """Tool calls may end with a token of their own, which then has to stop the engine too."""
        tail = self._template.trial([QUESTION, CALL]).rpartition(ARGUMENT)[2]
        tokens = self._encode(tail)
        ends = self._places(tokens, self.stop_ids)
        if not ends and self._closed_by_next_turn:
            following = self._template.trial([QUESTION, CALL, RESULT]).rpartition(ARGUMENT)[2].removeprefix(tail)
            tokens = self._encode(following)
            if ends := self._places(tokens, self._controls):
                self._after_call = ("", self._decode(tokens[: ends[0] + 1]))
        elif ends := ends or self._places(tokens, self._controls)[-1:]:
            self._after_call = (tail.partition(self._decode([tokens[ends[0]]]))[2], "")
        if not ends:
            self._after_call = ("", self._decode(self.ending))
        elif tokens[ends[0]] not in self.stop_ids:
            self.stop_ids.append(tokens[ends[0]])

    def _places(self, tokens: list[int], wanted: Any) -> list[int]:
        return [at for at, token in enumerate(tokens) if token in wanted and self._decode([token]).strip()]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
