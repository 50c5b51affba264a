"""The one place where a row becomes tokens, and an answer's tokens become text.

No model's markers are written here. The chat template is asked to render a placeholder as the answer: what
stands before it is the prompt, and the control token after it ends the turn.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from sft.data.rows import Message, Row
from sft.errors import InputError

_PLACEHOLDER = "SFTANSWER7f3a9c1e"
_ANSWER: Message = {"role": "assistant", "content": _PLACEHOLDER}
_QUESTION: Message = {"role": "user", "content": "Hello"}
_TRIAL = "A trial conversation"
_PLAIN = "{% for message in messages %}{{ message['content'] }}{{ '' if loop.last else '\\n' }}{% endfor %}"


@dataclass(frozen=True)
class Tokens:
    prompt: list[int]
    """What evaluation sends, and what training sees without loss."""
    answer: list[int]
    """What carries loss: the answer and the token that ends it."""


class Renderer:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = (), chat: bool = True) -> None:
        """`stop_ids` are those that the model already stops on. Without `chat`, a prompt is its bare text."""
        self.tokenizer = tokenizer
        self._template: str = tokenizer.get_chat_template() if chat and tokenizer.chat_template else _PLAIN
        self._chat = self._template is not _PLAIN
        # The templates of vision-language models read each turn as a list of parts.
        self._in_parts = False
        try:
            self._head([_QUESTION], _TRIAL)
        except InputError:
            self._in_parts = True
        known = [token for token in [*stop_ids, tokenizer.eos_token_id] if token is not None]
        # A template's space before the answer belongs to the answer's first token in most vocabularies.
        self._gap = " " if self._head([_QUESTION], _TRIAL).endswith(" ") else ""
        self._ending = self._find_ending(known)
        self.stop_ids: list[int] = list(dict.fromkeys([self._ending[-1], *known]))

    @property
    def can_reason(self) -> bool:
        thought = "SFTTHOUGHT7f3a9c1e"
        turn = _ANSWER | {"reasoning_content": thought, "thinking": thought}
        return thought in self._apply([_QUESTION, turn], _TRIAL)

    def render(self, rows: Sequence[Row]) -> list[Tokens]:
        heads = [self._head(row.prompt, row.where) for row in rows]
        texts = [head.removesuffix(self._gap) for head in heads]
        for row, text in zip(rows, texts, strict=True) if self._chat else ():
            if not self._apply([*row.prompt, _ANSWER | {"content": row.answer}], row.where).startswith(text):
                raise InputError(
                    f"{row.where}: the chat template takes this answer apart, as it does one that holds reasoning. "
                    "Keep only the final answer, or write the reasoning without the model's own tags."
                )
        whole = [head + row.answer for head, row in zip(heads, rows, strict=True)]
        opening, rendered = self._opening(), []
        for text, full, prompt, joint in zip(texts, whole, self._encode(texts), self._encode(whole), strict=True):
            if joint[: len(prompt)] == prompt and len(joint) > len(prompt):
                answer = joint[len(prompt) :]
            else:  # A token straddles the border, and the engine could never write half of it.
                (answer,) = self._encode([full[len(text) :]])
            rendered.append(Tokens(opening + prompt, answer + self._ending))
        return rendered

    def decode(self, tokens: Sequence[int]) -> str:
        """An answer's text, without what the template puts around it."""
        kept = list(tokens)
        if kept[-len(self._ending) :] == self._ending:
            del kept[-len(self._ending) :]
        elif kept and kept[-1] in self.stop_ids:
            del kept[-1]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False).removeprefix(self._gap)

    def serving_template(self) -> str | None:
        """A chat template whose generation prompt is the prompt that evaluation uses.

        The model's own, unless that opens an answer in one way for training and in another for generation.
        """
        if not self._chat:
            return None
        ours = self._head([_QUESTION], _TRIAL).removesuffix(self._gap)
        if self._apply([_QUESTION], _TRIAL, add_generation_prompt=True) == ours:
            return self._template
        return (
            "{% set sft_prompting = add_generation_prompt %}{% set add_generation_prompt = false %}"
            f"{{% set messages = messages + [{json.dumps(self._shaped(_ANSWER))}] if sft_prompting else messages %}}"
            f"{{% set sft_text %}}{self._template.removesuffix(chr(10))}{{% endset %}}"
            f"{{% set sft_prompt = sft_text.rpartition('{_PLACEHOLDER}')[0].removesuffix('{self._gap}') %}}"
            "{{ sft_prompt if sft_prompting else sft_text }}"
        )

    def _head(self, prompt: list[Message], where: str) -> str:
        if not self._chat:
            return self._apply(prompt, where)
        head, found, _ = self._apply([*prompt, _ANSWER], where).rpartition(_PLACEHOLDER)
        if not found:
            raise InputError("The model's chat template does not print answers. Use a model whose template does.")
        return head

    def _opening(self) -> list[int]:
        """A chat template writes its own start token; bare text gets the tokenizer's."""
        start = self.tokenizer.bos_token_id
        return [start] if not self._chat and self.tokenizer("a")["input_ids"][:1] == [start] else []

    def _find_ending(self, known: list[int]) -> list[int]:
        """The tokens from the end of an answer's text through the one that ends the turn."""
        controls = set(self.tokenizer.get_added_vocab().values())
        # Some templates close a turn only by opening the next.
        for turns in ([_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _QUESTION]) if self._chat else ():
            tail = self._apply(turns, _TRIAL).rpartition(_PLACEHOLDER)[2]
            (tokens,) = self._encode([tail.partition(_QUESTION["content"])[0].lstrip(" ")])
            for wanted in (known, controls):
                for index, token in enumerate(tokens):
                    if token in wanted and self.tokenizer.decode([token]).strip():
                        return tokens[: index + 1]
        if not known:
            raise InputError("The model's tokenizer has no end token. Set eos_token in tokenizer_config.json.")
        return known[-1:]

    def _apply(self, messages: list[Message], where: str, add_generation_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [self._shaped(message) for message in messages],
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except TemplateError as error:
            raise InputError(f"{where}: the chat template refuses it ({error}). Change its turns.") from None

    def _shaped(self, message: Message) -> Message:
        if self._in_parts and isinstance(message.get("content"), str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
