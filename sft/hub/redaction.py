"""Text without what would let its reader in."""

import re

from huggingface_hub import get_token

_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_PASSWORD = re.compile(r"(?<=://)[^\s/]+@")
_QUERY = re.compile(r"(://[^\s?#]*[?#])[^\s\"')]+")


def redacted(text: str) -> str:
    """Hub tokens go, and of a URL the password and the query, which is where an upload's signature is."""
    if token := get_token():
        text = text.replace(token, "***")
    return _QUERY.sub(r"\1***", _PASSWORD.sub("***@", _TOKEN.sub("***", text)))


def reason(error: BaseException) -> str:
    """What the Hub said, or else what went wrong on the way there."""
    while not getattr(error, "server_message", None) and error.__cause__:
        error = error.__cause__
    text = getattr(error, "server_message", None) or f"{type(error).__name__}: {error}"
    return " ".join(redacted(text).split())[:300].rstrip(". ")
