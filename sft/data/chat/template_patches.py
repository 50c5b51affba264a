"""Jinja that wraps a chat template. Changes are made in the template itself, so that `best/` renders the same way."""

from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

FALLBACK_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}"
    "{% elif not loop.last and loop.nextitem['role'] != 'assistant' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
"""For a model without a template: the plain texts, with the EOS token after each answer."""

_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})

_TOOLS_AS_TEXT = r"""
{%- set sft = namespace(turns=[], text='', calls=[], tools=tools) %}
{%- for turn in messages %}
    {%- set parts = [{'text': turn.content}] if turn.content is string else turn.content or [] %}
    {%- set sft.text = parts | map(attribute='text') | join %}
    {%- set lists_tools = loop.first and sft.tools %}
    {%- if lists_tools %}
        {%- set offer = 'To call tools, answer with a JSON list of {"name": ..., "arguments": {...}}. The tools:\n' %}
        {%- set sft.offer = offer %}
        {%- for tool in sft.tools %}
            {%- set sft.offer = sft.offer ~ ('' if loop.first else '\n') ~ tool.function | tojson %}
        {%- endfor %}
        {%- set offer = sft.offer %}
        {%- set sft.text = sft.text ~ '\n\n' ~ offer if turn.role == 'system' else offer ~ '\n\n' ~ sft.text %}
    {%- endif %}
    {%- if turn.tool_calls %}
        {%- set sft.calls = [] %}
        {%- for call in turn.tool_calls %}
            {%- set sft.calls = sft.calls + [{'name': call.function.name, 'arguments': call.function.arguments}] %}
        {%- endfor %}
        {%- set sft.text = sft.text ~ ('\n' if sft.text else '') ~ sft.calls | tojson %}
    {%- endif %}
    {%- set sft.has_images = false %}
    {%- for part in parts %}{% set sft.has_images = sft.has_images or part.text is not defined %}{% endfor %}
    {%- set has_images = sft.has_images %}
    {%- set follows_result = loop.previtem and loop.previtem.role == 'tool' and 'sft_text' in sft.turns[-1] %}
    {%- if turn.role == 'tool' and follows_result and not has_images %}
        {%- set sft.text = sft.turns[-1].sft_text ~ '\n' ~ sft.text %}
        {%- set sft.turns = sft.turns[:-1] %}
    {%- endif %}
    {%- set role = 'user' if turn.role == 'tool' else turn.role %}
    {%- if has_images %}
        {%- set offered = [{'type': 'text', 'text': sft.offer ~ '\n\n'}] if lists_tools else [] %}
        {%- set sft.turns = sft.turns + [{'role': role, 'content': offered + parts}] %}
    {%- elif lists_tools or turn.tool_calls or turn.role == 'tool' %}
        {%- set sft.turns = sft.turns + [{'role': role, 'content': CONTENT, 'sft_text': sft.text}] %}
    {%- else %}
        {%- set sft.turns = sft.turns + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = sft.turns %}
{%- set tools = none -%}
""".strip()

_SYSTEM_AS_TEXT = r"""
{%- set sft_system = namespace(turns=[], text='') %}
{%- for turn in messages %}
    {%- if turn.role in ['system', 'developer'] %}
        {%- set text = turn.content if turn.content is string else turn.content | map(attribute='text') | join %}
        {%- set sft_system.text = sft_system.text ~ ('\n\n' if sft_system.text and text else '') ~ text %}
        {%- if sft_system.text and (loop.last or loop.nextitem.role not in ['system', 'developer', 'user']) %}
            {%- set parts = [{'type': 'text', 'text': sft_system.text}] %}
            {%- set content = sft_system.text if turn.content is string else parts %}
            {%- set sft_system.turns = sft_system.turns + [{'role': 'user', 'content': content}] %}
            {%- set sft_system.text = '' %}
        {%- endif %}
    {%- elif sft_system.text %}
        {%- set lead = sft_system.text ~ '\n\n' %}
        {%- if turn.content is string %}
            {%- set content = lead ~ turn.content %}
        {%- elif turn.content[0].text is string %}
            {%- set content = [{'type': 'text', 'text': lead ~ turn.content[0].text}] + turn.content[1:] %}
        {%- else %}
            {%- set content = [{'type': 'text', 'text': lead}] + turn.content %}
        {%- endif %}
        {%- set sft_system.turns = sft_system.turns + [{'role': 'user', 'content': content}] %}
        {%- set sft_system.text = '' %}
    {%- else %}
        {%- set sft_system.turns = sft_system.turns + [turn] %}
    {%- endif %}
{%- endfor %}
{%- set messages = sft_system.turns -%}
""".strip()


def to_jinja_literal(value: Any) -> str:
    """`value` as Jinja source. llama.cpp reads exported templates too, and supports fewer escapes than `repr` uses."""
    if isinstance(value, str):
        return "'" + value.translate(_ESCAPES) + "'"
    if isinstance(value, Mapping):
        return (
            "{" + ", ".join(f"{to_jinja_literal(key)}: {to_jinja_literal(item)}" for key, item in value.items()) + "}"
        )
    return f"[{', '.join(map(to_jinja_literal, value))}]" if isinstance(value, list) else repr(value)


def patch_tools_as_text(template: str, content_as_parts: bool) -> str:
    """For a template without tool support: list the tools in the first turn, and render results as user turns."""
    return (
        _TOOLS_AS_TEXT.replace("CONTENT", "[{'type': 'text', 'text': sft.text}]" if content_as_parts else "sft.text")
        + template
    )


def patch_system_as_text(template: str) -> str:
    """For a template that takes no system prompt: put that before the text of the user's next turn."""
    return _SYSTEM_AS_TEXT + template


def patch_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """Set defaults for template variables. Arguments of `apply_chat_template` still override them."""
    literals = {name: to_jinja_literal(value) for name, value in arguments.items()}
    defaults = (f"{{% set {name} = {name} if {name} is defined else {value} %}}" for name, value in literals.items())
    return "".join(defaults) + template


def patch_generation_prompt(template: str, answer: Mapping[str, Any], sentinel: str, response_prefix: str) -> str:
    """Make the generation prompt match training: render `answer`, cut at `sentinel`, and drop `response_prefix`."""
    without_prefix = (
        f"sft_head[:-{len(response_prefix)}] if sft_head.endswith({to_jinja_literal(response_prefix)}) else sft_head"
    )
    return (
        "{% set sft_prompting = add_generation_prompt %}{% set add_generation_prompt = false %}"
        f"{{% set messages = messages + [{to_jinja_literal(answer)}] if sft_prompting else messages %}}"
        f"{{% set sft_text %}}{template.removesuffix(chr(10))}{{% endset %}}"
        # llama.cpp's Jinja has neither rpartition nor removesuffix.
        f"{{% set sft_head = sft_text.split({to_jinja_literal(sentinel)})[:-1] | join({to_jinja_literal(sentinel)}) %}}"
        f"{{% set sft_head = {without_prefix if response_prefix else 'sft_head'} %}}"
        "{{ sft_head if sft_prompting else sft_text }}"
    )


@lru_cache
def patch_clock(source: str, now: datetime) -> str:
    """The template with a `strftime_now` of its own. Newer releases of transformers pass no function to a template."""
    if "strftime_now" not in source:
        return source
    directives = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFGHIjmMpRSTuUVwWxXyYzZ"]
    filters = "".join(f" | replace('{directive}', {now.strftime(directive)!r})" for directive in directives)
    body = f"{{{{ format | replace('%%', '\\0'){filters} | replace('\\0', '%') }}}}"
    return f"{{% macro strftime_now(format) %}}{body}{{% endmacro %}}\n{source}"  # Jinja drops that line break.
