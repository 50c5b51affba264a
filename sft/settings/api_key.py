"""The key that `serve` asks for and `chat` sends. It is in the environment, where no log or command line shows it."""

import ipaddress
import os

from sft.errors import InputError

API_KEY = "SFT_API_KEY"


def api_key(variable: str = API_KEY) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a character that no key has. Set it again.")
    return key or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
