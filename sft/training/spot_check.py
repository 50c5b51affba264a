"""A check that the engine computes what the trainer's model does.

A checksum shows that the right weights arrived. It cannot show that the engine, once woken, still makes sense.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from sft.engine.interface import Answer, Questions
from sft.errors import EngineError
from sft.training.attention import without_cudnn
from sft.training.weights import plain_model

_TOKENS = 32
_TOLERANCE = 0.2
"""On a scale from the trainer's favourite token (0) to an average one (1). Rounding stays near 0."""


@torch.no_grad()
def spot_check(model: Any, questions: Questions, answers: Sequence[Answer]) -> None:
    index = min(range(len(answers)), key=lambda index: len(questions.prompts[index]))
    tokens = answers[index].tokens[:_TOKENS]
    plain = plain_model(model)
    inputs = torch.tensor([questions.prompts[index] + tokens], device=plain.device)
    can_skip = "logits_to_keep" in inspect.signature(type(plain).forward).parameters
    with without_cudnn():
        output = plain(
            input_ids=inputs[:, :-1], use_cache=False, **({"logits_to_keep": len(tokens)} if can_skip else {})
        )
    logits = output.logits[0, -len(tokens) :].float()
    best, chosen = logits.amax(-1), logits.gather(-1, inputs[0, -len(tokens) :, None])[:, 0]
    if not (best - chosen).sum() <= _TOLERANCE * (best - logits.mean(-1)).sum():
        raise EngineError(f"vLLM's answer to prompt {index + 1} is not one that this step's model would give")
