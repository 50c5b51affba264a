"""Giving one of transformers' modules another forward pass."""

from functools import cache

import torch


def add_mixin(module: torch.nn.Module, mixin: type) -> None:
    """By its class and not by a hook or an attribute, so that all such modules share their compiled code."""
    original: type = type(module)
    module.__class__ = _subclass(original, mixin)


@cache
def _subclass(original: type, mixin: type) -> type:
    return type(original.__name__, (mixin, original), {"__module__": original.__module__})
