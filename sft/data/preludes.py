"""Jinja that goes before a chat template. What we change is in the template itself, so `best/` does the same."""

from collections.abc import Mapping
from typing import Any

PLAIN = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}"
    "{% elif not loop.last and loop.nextitem['role'] != 'assistant' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
"""For a model without a template: the bare texts, and its end token after each answer."""

_TOOLS_AS_TEXT = r"""
{%- set sft = namespace(turns=[], text='', calls=[], tools=tools) %}
{%- for turn in messages %}
    {%- set parts = [{'text': turn.content}] if turn.content is string else turn.content or [] %}
    {%- set sft.text = parts | map(attribute='text') | join %}
    {%- set lists_tools = loop.first and sft.tools %}
    {%- if lists_tools %}
        {%- set offer = 'To call tools, answer with a JSON list of {"name": ..., "arguments": {...}}. The tools:\n' %}
        {%- set offer = offer ~ sft.tools | map(attribute='function') | map('tojson') | join('\n') %}
        {%- set sft.offer = offer %}
        {%- set sft.text = sft.text ~ '\n\n' ~ offer if turn.role == 'system' else offer ~ '\n\n' ~ sft.text %}
    {%- endif %}
    {%- if turn.tool_calls %}
        {%- set sft.calls = [] %}
        {%- for call in turn.tool_calls %}
            {%- set sft.calls = sft.calls + [{'name': call.function.name, 'arguments': call.function.arguments}] %}
        {%- endfor %}
        {%- set sft.text = sft.text ~ ('\n' if sft.text else '') ~ sft.calls | tojson %}
    {%- endif %}
    {%- set has_images = parts | rejectattr('text', 'defined') | list %}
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


def tools_as_text(template: str, in_parts: bool) -> str:
    """For a template that knows no tools: their list joins the first turn, and their results are the user's."""
    return (
        _TOOLS_AS_TEXT.replace("CONTENT", "[{'type': 'text', 'text': sft.text}]" if in_parts else "sft.text") + template
    )


def with_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """A caller's own arguments still win."""
    defaults = (f"{{% set {name} = {name} if {name} is defined else {value!r} %}}" for name, value in arguments.items())
    return "".join(defaults) + template


def prompting_as_trained(template: str, answer: Mapping[str, Any], mark: str, lead: str) -> str:
    """Its generation prompt is a finished `answer` up to `mark`, less `lead`."""
    return (
        "{% set sft_prompting = add_generation_prompt %}{% set add_generation_prompt = false %}"
        f"{{% set messages = messages + [{answer!r}] if sft_prompting else messages %}}"
        f"{{% set sft_text %}}{template.removesuffix(chr(10))}{{% endset %}}"
        f"{{{{ sft_text.rpartition({mark!r})[0].removesuffix({lead!r}) if sft_prompting else sft_text }}}}"
    )
