"""Whose token this is. It is never shown, not even inside an error's text."""

from dataclasses import dataclass

import httpx2
from huggingface_hub import constants

from sft.errors import InputError

_REMEDY = "Make a new one in your Hub account's settings, and put it in HF_TOKEN."


class Unreachable(InputError):
    """The Hub did not say."""


@dataclass(frozen=True)
class Identity:
    name: str
    role: str | None
    """The token's: `read`, `write` or `fineGrained`."""
    organizations: dict[str, str | None]
    """The user's role in each, by its name in lower case."""


def identify(token: str) -> Identity:
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"The Hub token holds characters that no token has. {_REMEDY}")
    try:
        # The Hub's own client would wait for ever on a network that drops packets.
        headers = {"Authorization": f"Bearer {token}"}
        response = httpx2.get(f"{constants.ENDPOINT}/api/whoami-v2", headers=headers, timeout=10)
        if response.status_code == 401:
            raise InputError(f"The Hub refuses the token. {_REMEDY}")
        user = response.raise_for_status().json()
        roles = {each["name"].lower(): each.get("roleInOrg") for each in user.get("orgs", [])}
        return Identity(user["name"], user.get("auth", {}).get("accessToken", {}).get("role"), roles)
    except InputError:
        raise
    except (httpx2.HTTPError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreachable(f"The Hub could not be asked about the token ({type(error).__name__}).") from None
