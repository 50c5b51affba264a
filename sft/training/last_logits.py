"""One pass through the trainer's model, outside training."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from sft.data.vision import Scene, image_inputs
from sft.training.attention import without_cudnn
from sft.training.parallel.sharding import is_sharded
from sft.training.weights import plain_model


@torch.no_grad()
def last_logits(model: Any, tokens: torch.Tensor, count: int, scenes: Sequence[Scene | None] = ()) -> torch.Tensor:
    """The logits that predict the last `count` tokens of each row. `scenes` are those of the rows' prompts."""
    plain = plain_model(model)
    can_skip = "logits_to_keep" in inspect.signature(type(plain).forward).parameters
    more = image_inputs(scenes, tokens[:, :-1], plain.dtype) | ({"logits_to_keep": count} if can_skip else {})
    with without_cudnn():
        output = (model if is_sharded(model) else plain)(input_ids=tokens[:, :-1], use_cache=False, **more)
    return output.logits[:, -count:]
