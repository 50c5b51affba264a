"""The Hub token. It is never shown, not even inside an error's text."""

import httpx2
from huggingface_hub import constants, get_token

from sft.doctor.finding import Finding, failure, ok, warning

_SUBJECT = "Hub token"


def check_token() -> Finding:
    token = get_token()
    if not token:
        return ok(_SUBJECT, "There is none. Gated and private models need HF_TOKEN (`docker run -e HF_TOKEN`).")
    if constants.HF_HUB_OFFLINE:
        return ok(_SUBJECT, "There is one, and HF_HUB_OFFLINE keeps it from being used or checked.")
    refused = "Make a new one in your Hub account's settings, and put it in HF_TOKEN."
    if not (token.isascii() and token.isprintable()):
        return failure(_SUBJECT, "It holds characters that no token has.", refused)
    try:
        headers = {"Authorization": f"Bearer {token}"}
        response = httpx2.get(f"{constants.ENDPOINT}/api/whoami-v2", headers=headers, timeout=10)
        if response.status_code == 401:
            return failure(_SUBJECT, "The Hub refuses it.", refused)
        return ok(_SUBJECT, f"The Hub knows it as {response.raise_for_status().json()['name']}.")
    except (httpx2.HTTPError, ValueError, KeyError, TypeError) as error:
        remedy = "Check the network, or set HF_HUB_OFFLINE=1 to use what is already downloaded."
        return warning(_SUBJECT, f"The Hub could not be asked about it ({type(error).__name__}).", remedy)
