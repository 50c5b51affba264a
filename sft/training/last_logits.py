"""One pass through the trainer's model, outside training."""

import inspect
from typing import Any

import torch

from sft.training.attention import without_cudnn
from sft.training.weights import plain_model


@torch.no_grad()
def last_logits(model: Any, tokens: torch.Tensor, count: int) -> torch.Tensor:
    """The logits that predict the last `count` tokens of each row."""
    plain = plain_model(model)
    can_skip = "logits_to_keep" in inspect.signature(type(plain).forward).parameters
    with without_cudnn():
        output = plain(input_ids=tokens[:, :-1], use_cache=False, **({"logits_to_keep": count} if can_skip else {}))
    return output.logits[:, -count:]
