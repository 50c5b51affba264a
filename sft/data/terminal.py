"""Users' and models' text, on its way to a terminal."""

import re

# Control characters but for tab and newline, and those that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    """Text that cannot command the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
