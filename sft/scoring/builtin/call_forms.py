"""Reading tool calls in the forms that chat templates write them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sft.scoring.builtin.structures import STRICT

Call = tuple[str, Any]

UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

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
_QUOTED_ARGUMENTS = re.compile(r"""(?<="arguments":)\s*'(\{.*?\})'(?=\s*\})""", re.DOTALL)  # Glaive
_AROUND_PYTHON = r"(?:<\|tool_call_start\|>|<function_calls>)(.*?)(?:<\|tool_call_end\|>|</fun|\Z)"
_FENCE = r"```(?:\w*\n)?(.*?)```"

_STARTS = [
    r"<\|?tool_call(?:>|_start|_begin)",
    r"\[TOOL_CALLS\]",
    r"<function=",
    r"<function_?calls?>",
    r"to=functions\.",
    r"tool\u2581call\u2581begin",
    r"invoke name=",
    r"""["']arguments["']\s*:""",
    r"""["'](?:name|tool|tool_name|function)["']\s*:\s*["'][\w.-]+["']\s*,\s*["'](?:arg|param)""",
]
"""Each of these is written at most once for a call, whether or not the rest can be read."""
_ATTEMPT = re.compile(
    r"<\|?tool_call|<function_|tool\u2581call"
    r"|\A\s*(?:```\w*\s+)?(?:\[\s*[A-Za-z_][\w.-]*\(|[\w.-]+\(\s*\w+\s*=)"
    r"|\A\s*[A-Za-z_][\w.-]*\([^()]*\)\s*\Z"
)


class Untyped(str):
    """A value between tags, where 5 and "5" are written alike."""


def calls_in(text: str) -> list[Call]:
    for form in (_tagged, _named_json, _gemma, _python, _json, _fenced_python):
        # Python warns of what it finds odd in a text that it parses.
        with suppress(*UNREADABLE), warnings.catch_warnings(action="ignore"):
            if calls := list(form(text)):
                return calls
    return []


def is_botched(text: str, calls: list[Call]) -> bool:
    """Whether the text begins a call that is not among those read from it. An argument may quote a beginning."""
    quoted = repr([arguments for _, arguments in calls])
    begun = max(len(re.findall(start, text)) - len(re.findall(start, quoted)) for start in _STARTS)
    return begun > len(calls) or (not calls and bool(_ATTEMPT.search(text)))


def _json(text: str) -> Iterator[Call]:
    end, text = 0, _QUOTED_ARGUMENTS.sub(r"\1", text)
    for start in re.finditer(r'\{\s*"', text):
        if start.start() >= end:
            with suppress(ValueError):
                value, after = STRICT.raw_decode(text, start.start())
                yield _as_call(value)
                end = after


def _as_call(value: dict[str, Any]) -> Call:
    key = next((key for key in _ARGUMENTS if key in value), None)
    if key is None or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    return value["name"], STRICT.decode(value[key]) if isinstance(value[key], str) else value[key]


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
    """A list of calls, or one a line, with nothing else in the text or between their tags."""
    for source in re.findall(_AROUND_PYTHON, text, re.DOTALL) or [text]:
        with suppress(ValueError):
            STRICT.decode(source)
            return  # JSON is often Python too, but its escapes mean other things.
        for line in _WithJsonWords().visit(ast.parse(source.strip().strip("`"))).body:
            value = line.value if isinstance(line, ast.Expr) else line
            yield from map(_python_call, value.elts if isinstance(value, ast.List | ast.Tuple) else [value])


def _fenced_python(text: str) -> Iterator[Call]:
    for source in re.findall(_FENCE, text, re.DOTALL):
        yield from _python(source)


def _python_call(node: ast.expr) -> Call:
    if isinstance(node, ast.Dict):
        return _as_call(ast.literal_eval(node))
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError("not a call with named arguments")
    return ast.unparse(node.func).replace(" ", ""), {word.arg: ast.literal_eval(word.value) for word in node.keywords}


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
