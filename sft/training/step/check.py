"""Whether the padding-free step computes what the stock model does: by its config beforehand, and by a trial."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from sft.model.forward import without_cudnn
from sft.model.lora import Model, unwrap_peft
from sft.training.objectives import Example
from sft.training.step.loss import router_loss
from sft.training.step.micro_batch import pack
from sft.training.step.packed import PackedStep

_CHANGES_THE_STEP = [
    "activation_offloading",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "torch_compile",
    "torch_compile_backend",
    "torch_compile_mode",
    "use_liger_kernel",
]
_RANDOM = re.compile(r"dropout|pdrop|layerdrop|jitter")
_TRIAL_LENGTHS = (9, 70)
"""The second passes the end of a recurrent kernel's chunk of 64."""
_TRIAL_TARGETS = 8
"""Only so many at each end of a sequence carry loss, so that anything that leaks into its start stands out."""
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.3}
"""See `compare_with_stock_model`."""


def why_not_packed(model: Model, trainer_fields: Mapping[str, Any], longest_row: int) -> str | None:
    """What a short trial could not show. `model` may be on the meta device. `trainer_fields` are `--trainer`'s."""
    base = unwrap_peft(model)
    config = base.config.get_text_config()
    if getattr(base.config, "auto_map", None) and base._auto_class is not None:
        return "the model brings its own code"
    if any(_RANDOM.search(name) and isinstance(value, float) and value for name, value in vars(config).items()):
        return "the model uses dropout"
    if not base._supports_attention_backend and not base._supports_flash_attn and not base._supports_flex_attn:
        return f"{config.model_type} models take no other attention function"
    if longest_row > (limit := _longest_packed_row(config, base._supports_flash_attn) or longest_row):
        return f"a row has {longest_row} tokens, and past {limit} this model's attention depends on the whole batch"
    changed = [name for name in _CHANGES_THE_STEP if trainer_fields.get(name)]
    if trainer_fields.get("loss_type", "nll") not in ("nll", "chunked_nll"):
        changed.append("loss_type")
    return f"--trainer sets {changed[0]}" if changed else None


def why_trial_fails(step: PackedStep, tokens: Sequence[int]) -> str | None:
    """`tokens` are some of the training rows'. The model is left without gradients."""
    error, part = compare_with_stock_model(step, tokens)
    if error <= _TOLERANCE[step.model.dtype]:
        return None
    return f"its {part} differs from the stock model's by {error:.0%}"


def compare_with_stock_model(step: PackedStep, tokens: Sequence[int]) -> tuple[float, str]:
    """The largest relative error, and of what: the loss, or the gradient of one kind of weight over all layers.

    A second copy of the gradients may not fit. So the step's are added to the negative of the stock model's.
    """
    source, sequences = cycle(tokens), []
    for length in _TRIAL_LENGTHS:
        weights = [float(min(at - 1, length - 1 - at) < _TRIAL_TARGETS) for at in range(length)]
        sequences.append(Example(list(islice(source, length)), weights))
    num_targets = sum(sequence.num_targets for sequence in sequences)
    model = step.model
    model.zero_grad()
    try:
        expected = _stock_loss(step, sequences, num_targets)
        (-expected).backward()
        sizes = _gradient_norms(model)
        step.decoder.keep_gradients()
        (batch,) = pack(sequences, num_targets, sum(_TRIAL_LENGTHS))
        loss = step.run(batch.to(model.device))
        # A gradient that is next to nothing, such as that of the keys' bias, is all rounding.
        floor = 0.05 * sum(size**2 for size in sizes.values()) ** 0.5 + 1e-12
        errors = {
            f"gradient of {name}": left / (sizes.get(name, 0) + floor) for name, left in _gradient_norms(model).items()
        }
    finally:
        model.zero_grad()
    errors["loss"] = 5 * abs(loss.item() - expected.item()) / (abs(expected.item()) + 0.1)
    worst = max(errors, key=lambda name: errors[name] if errors[name] == errors[name] else torch.inf)
    return errors[worst], worst


def _stock_loss(step: PackedStep, sequences: Sequence[Example], num_targets: int) -> Tensor:
    base, width = unwrap_peft(step.model), max(_TRIAL_LENGTHS)

    def padded(rows: list[list[Any]]) -> Tensor:
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=base.device)

    tokens, weights = padded([one.input_ids for one in sequences]), padded([one.weights for one in sequences])
    mask = padded([[1] * len(one.input_ids) for one in sequences])
    routers = {"output_router_logits": True} if step.router_aux_loss_coef else {}
    in_bf16 = base.device.type == "cuda" and base.dtype == torch.bfloat16
    with without_cudnn(), torch.autocast("cuda", torch.bfloat16, enabled=in_bf16, cache_enabled=False):
        output = base(input_ids=tokens, attention_mask=mask, use_cache=False, **routers)
    logprobs = output.logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None])
    loss = step.loss(logprobs.flatten(), weights[:, 1:].flatten() / num_targets)
    if router_logits := output.get("router_logits"):
        return loss + step.router_aux_loss_coef * router_loss(router_logits, mask, base.config)
    return loss


def _gradient_norms(model: Model) -> dict[str, float]:
    named = {name: p.grad for name, p in unwrap_peft(model).named_parameters() if p.grad is not None}
    squares: Counter[str] = Counter()
    for name, norm in zip(
        named, torch.stack(torch._foreach_norm(list(named.values()), 2, torch.float32)).tolist(), strict=True
    ):
        squares[re.sub(r"\.\d+\.", ".*.", name)] += norm**2
    return {name: square**0.5 for name, square in squares.items()}


def _longest_packed_row(config: PreTrainedConfig, names_its_window: bool) -> int | None:
    """Past it, the model's own code would take a micro-batch for one sequence, or build a mask."""
    limits = [getattr(config, "attention_chunk_size", None)]
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    if not names_its_window:
        limits.append(getattr(config, "sliding_window", None))
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        limits.append(rope["original_max_position_embeddings"])
    elif rope.get("rope_type") == "dynamic":
        limits.append(config.max_position_embeddings)
    return min(filter(None, limits), default=None)
