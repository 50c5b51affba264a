"""The forward and backward pass over rows that lie end to end."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

from sft.data.examples import NO_LOSS
from sft.training.attention import without_cudnn
from sft.training.fast.passes import POSITIONS, STEP_TARGETS, TARGETS, TOKENS
from sft.training.weights import plain_model

LONGEST_PASS = 2048
"""Past this, the square attention mask and the full logits cost more than padding does."""

# Dense decoders whose logits are their head's output, and whose layers see other tokens only through the mask.
_SUITED = {"llama", "mistral", "qwen2", "qwen3"}
_CHANGES_THE_STEP = [
    "activation_offloading",
    "gradient_checkpointing",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "packing",
    "padding_free",
    "torch_compile",
    "use_liger_kernel",
]


def why_not_flat(config: Any, arguments: Any, longest_row: int) -> str | None:
    """What would make this path compute something other than TRL's step."""
    if config.model_type not in _SUITED:
        return f"it is not tested on {config.model_type} models"
    if config.attention_dropout:
        return "the model uses dropout"
    if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "the model's positions depend on the batch's length"
    if longest_row > min(LONGEST_PASS, getattr(config, "sliding_window", None) or LONGEST_PASS):
        return f"a row has {longest_row} tokens"
    changed = [name for name in _CHANGES_THE_STEP if getattr(arguments, name)]
    changed += ["loss_type"] * (arguments.loss_type != "nll")
    return f"--trainer sets {changed[0]}" if changed else None


def forward_backward(model: Any, lines: torch.Tensor) -> torch.Tensor:
    """Add one pass's gradients to the model's, and return its share of the step's loss.

    On a GPU nothing here waits for a value, and no shape depends on one, so it can be captured as a graph.
    """
    plain, targets = plain_model(model), lines[TARGETS]
    row = (lines[POSITIONS] == 0).cumsum(0)
    own_row_so_far = (row[:, None] == row[None, :]).tril()
    mask = torch.zeros_like(own_row_so_far, dtype=plain.dtype).masked_fill_(~own_row_so_far, -torch.inf)
    mixed = lines.is_cuda and plain.dtype == torch.bfloat16
    with torch.autocast("cuda", torch.bfloat16, enabled=mixed, cache_enabled=False), without_cudnn():
        hidden = plain.base_model(
            input_ids=lines[TOKENS][None],
            position_ids=lines[POSITIONS][None],
            attention_mask=mask[None, None],
            use_cache=False,
        ).last_hidden_state[0]
        if not lines.is_cuda:
            hidden, targets = hidden[targets != NO_LOSS], targets[targets != NO_LOSS]
        logits = plain.get_output_embeddings()(hidden)
    loss = cross_entropy(logits.float(), targets, ignore_index=NO_LOSS, reduction="sum") / lines[STEP_TARGETS, 0]
    loss.backward()
    return loss.detach()
