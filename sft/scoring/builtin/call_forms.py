"""Reading tool calls in the forms that chat templates write them."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sft.scoring.builtin.structures import STRICT

Call = tuple[str, Any]

UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
ATTEMPT = re.compile(r"<\|?tool_call|\[TOOL_CALLS\]|<function[=_]|to=functions\.|tool\u2581call|invoke name=")
"""The start of a call, whether or not the rest can be read."""

_NAME = r"([\w.-]+)"
_BEFORE_JSON = re.compile(
    rf"(?:\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]"  # Mistral
    rf"|to=functions\.{_NAME}[^{{]{{0,80}}?<\|message\|>"  # gpt-oss
    rf"|tool\u2581sep\uff5c>{_NAME}\s*```json"  # DeepSeek V3
    rf"|call\u2581begin\uff5c>{_NAME}<\uff5ctool\u2581sep\uff5c>)\s*(?=\{{)"  # DeepSeek V3.1
)
_TAGGED = [
    (rf"<function={_NAME}>(.*)", "</function>", r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>"),
    (rf"<tool_call>{_NAME}\s*(<arg_key>.*|$)", "</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_v"),
    (rf'invoke name="{_NAME}">(.*)', "</[^<>]*invoke>", r'parameter name="([^"]+)"[^<>]*>(.*?)</[^<>]*parameter>'),
]
"""A call's start with its name, its end, and one of its arguments."""
_GEMMA = re.compile(rf"call:{_NAME}(\{{.*\}})", re.DOTALL)
_ARGUMENTS = ("arguments", "parameters", "args")
_JSON_WORDS = {"true": True, "false": False, "null": None}


class Untyped(str):
    """A value between tags, where 5 and "5" are written alike."""


def calls_in(text: str) -> list[Call]:
    for form in (_tagged, _named_json, _gemma, _python, _json):
        with suppress(*UNREADABLE):
            if calls := list(form(text)):
                return calls
    return []


def _json(text: str) -> Iterator[Call]:
    end = 0
    for start in re.finditer(rf'\{{\s*"(?:name|{"|".join(_ARGUMENTS)})"', text):
        if start.start() >= end:
            with suppress(ValueError):
                call, end = STRICT.raw_decode(text, start.start())
                key = next((key for key in _ARGUMENTS if key in call), None)
                if key and isinstance(call.get("name"), str):
                    yield call["name"], STRICT.decode(call[key]) if isinstance(call[key], str) else call[key]


def _named_json(text: str) -> Iterator[Call]:
    for match in _BEFORE_JSON.finditer(text):
        yield next(filter(None, match.groups())), STRICT.raw_decode(text, match.end())[0]


def _tagged(text: str) -> Iterator[Call]:
    for call, closing, argument in _TAGGED:
        for piece in re.split(closing, text)[:-1]:
            if match := re.search(call, piece, re.DOTALL):
                yield match[1], {key: Untyped(value) for key, value in re.findall(argument, match[2], re.DOTALL)}


def _gemma(text: str) -> Iterator[Call]:
    """JSON, but with bare keys and a control token for a quote."""
    for piece in re.split(r"<tool_call\|>|<end_function_call>", text)[:-1]:
        if match := _GEMMA.search(piece):
            parts = re.split(r'<\|"\|>|<escape>', match[2])
            parts[::2] = [re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", r'"\1":', part) for part in parts[::2]]
            parts[1::2] = map(json.dumps, parts[1::2])
            yield match[1], STRICT.decode("".join(parts))


def _python(text: str) -> Iterator[Call]:
    """A list of calls, or one a line."""
    marked = re.search(r"(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end\|>|</fun|\Z)", text, re.S)
    source = (marked[1] if marked else text).strip()
    if marked or (source.startswith("[") and source.endswith(")]")):
        for node in ast.walk(_WithJsonWords().visit(ast.parse(source))):
            if isinstance(node, ast.Call) and not node.args:
                yield ast.unparse(node.func), {word.arg: ast.literal_eval(word.value) for word in node.keywords}


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
