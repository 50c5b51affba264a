"""Attention for passes whose length keeps changing."""

from contextlib import AbstractContextManager
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel


def without_cudnn() -> AbstractContextManager[Any]:
    """cuDNN builds a graph for each new length. Flash stays, since it is the one that takes a mask on a CPU."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
