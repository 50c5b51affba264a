"""Telling a model's reasoning from its answer."""

_BLOCKS = [
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
]
_FINAL_CHANNEL = "<|channel|>final<|message|>"


def without_reasoning(text: str) -> str:
    """What follows the block that the text opens with. If that never closes, there is no answer yet."""
    for opening, closing in _BLOCKS:
        if text.lstrip().startswith(opening):
            return text.partition(closing)[2].rpartition(_FINAL_CHANNEL)[2].lstrip()
    return text


def left_open(prompt: str) -> str:
    """The tag with which a prompt has already begun the reasoning, or nothing."""
    return next((opening for opening, _ in _BLOCKS if prompt.rstrip().endswith(opening)), "")
