"""The decoding options in an OpenAI batch request."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from sft.errors import InputError
from sft.settings.decoding import DecodingSettings

_OUR_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "n": "samples",
    "stop": "stop",
}
_READ_ELSEWHERE = {"messages", "prompt", "tools", "functions", "chat_template_kwargs", "seed", "response_format"}
_NO_BEARING = {
    "model",
    "user",
    "metadata",
    "store",
    "stream",
    "stream_options",
    "service_tier",
    "prompt_cache_key",
    "safety_identifier",
}
_IDLE = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "echo": False,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "logit_bias": {},
    "top_logprobs": 0,
}
"""Options that we lack, at the values that ask for nothing."""
_FREE = {"json_schema": None, "regex": None, "choices": (), "grammar": None}


def decoding_of(body: Mapping[str, Any], flags: DecodingSettings, where: str) -> DecodingSettings:
    """The request's options over the flags. One that cannot be honoured is refused."""
    given = {name: value for name, value in body.items() if value is not None}
    for name in sorted(given.keys() - _OUR_NAMES.keys() - _READ_ELSEWHERE - _NO_BEARING):
        if given[name] != _IDLE.get(name):
            raise InputError(f"{where} sets {name!r:.60}, which sft cannot honour. Remove it.")
    if not isinstance(given.get("seed", 0), int):
        raise InputError(f"{where}: `seed` is not a whole number. Correct it.")
    own = {ours: given[theirs] for theirs, ours in _OUR_NAMES.items() if theirs in given}
    if isinstance(own.get("stop"), str):
        own["stop"] = [own["stop"]]
    if "response_format" in given:
        own |= _FREE | {"json_schema": _schema(given["response_format"], where)}
    if not own:
        return flags
    merged = {name: getattr(flags, name) for name in DecodingSettings.model_fields} | own
    if not merged["temperature"]:
        merged["top_p"] = None  # The likeliest token is within any.
    try:
        return DecodingSettings.model_validate(merged)
    except ValidationError as error:
        fault = error.errors()[0]
        option = next(
            (theirs for theirs, ours in _OUR_NAMES.items() if (ours,) == fault["loc"] and theirs in given), ""
        )
        reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"{where} has a bad option ({option}{option and ': '}{reason}). Correct it.") from None


def _schema(wanted: Any, where: str) -> dict[str, Any] | None:
    match wanted:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InputError(f"{where}: `response_format` is not text, json_object, or json_schema with a schema. Correct it.")
