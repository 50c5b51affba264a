"""Whether the padding-free step computes what the stock model does: by its config beforehand, and by a trial."""

import inspect
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from sft.model.forward import without_cudnn
from sft.model.kv_cache import is_recurrent, layer_types
from sft.model.lora import Model, has_adapter, is_adapted, unwrap_peft
from sft.training.objectives import Example
from sft.training.step.attention import MAX_FLASH_HEAD_DIM
from sft.training.step.decoder import text_decoder
from sft.training.step.loss import router_loss
from sft.training.step.micro_batch import pack
from sft.training.step.packed import PackedStep
from sft.training.step.recurrent import has_convolution

logger = logging.getLogger(__name__)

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
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.1}
_NOISE_MARGIN = 3
_MAX_ERROR = 0.5
"""A gradient that is missing altogether has an error of up to 1."""


def why_not_packed(model: Model, trainer_fields: Mapping[str, Any], longest_row: int) -> str | None:
    """What a short trial could not show. `model` may be on the meta device. `trainer_fields` are `--trainer`'s."""
    base = unwrap_peft(model)
    config = base.config.get_text_config()
    if getattr(base.config, "auto_map", None) and base._auto_class is not None:
        return "the model brings its own code"
    if any(_RANDOM.search(name) and isinstance(value, float) and value for name, value in vars(config).items()):
        return "the model uses dropout"
    if has_adapter(model) and getattr(model.active_peft_config, "lora_dropout", None):
        return "the adapter uses dropout"
    if is_adapted(base.get_output_embeddings()):
        return "the adapter trains the LM head, or some of its rows"
    if not base._supports_attention_backend and not base._supports_flash_attn and not base._supports_flex_attn:
        return f"{config.model_type} models take no other attention function"
    decoder = text_decoder(base)
    convolving = [module for module in decoder.modules() if has_convolution(module)]
    if any(map(is_adapted, convolving)):
        return "the adapter trains a convolution"
    if any(map(is_recurrent, layer_types(config))) and not convolving:
        return "this model's recurrent state would pass from one row to the next"
    if longest_row > (limit := _longest_packed_row(config, _names_its_window(decoder)) or longest_row):
        return f"a row has {longest_row} tokens, and past {limit} this model's attention depends on the whole batch"
    changed = [name for name in _CHANGES_THE_STEP if trainer_fields.get(name)]
    if trainer_fields.get("loss_type", "nll") not in ("nll", "chunked_nll"):
        changed.append("loss_type")
    return f"--trainer sets {changed[0]}" if changed else None


def suits_long_graphs(model: Model) -> bool:
    """Whether it has only dense layers whose attention FlashAttention takes. `model` may be on the meta device."""
    base = unwrap_peft(model)
    config, decoder = base.config.get_text_config(), text_decoder(base)
    head_dim = max(getattr(module, "head_dim", None) or 0 for module in decoder.modules())
    return is_dense(model) and head_dim <= MAX_FLASH_HEAD_DIM and not getattr(config, "attn_logit_softcapping", None)


def is_dense(model: Model) -> bool:
    """Whether it has no experts or convolutions."""
    return all(parameter.ndim <= 2 for parameter in text_decoder(unwrap_peft(model)).parameters())


def why_trial_fails(step: PackedStep, tokens: Sequence[int]) -> str | None:
    """`tokens` are some of the training rows'. The model is left without gradients."""
    error, part = trial_error(step, tokens)
    logger.debug("The step's %s differs from the stock model's by %.4f.", part, error)
    if error <= _TOLERANCE[step.model.dtype] or error <= min(_NOISE_MARGIN * rounding_noise(step, tokens), _MAX_ERROR):
        return None
    return f"its {part} differs from the stock model's by {error:.0%}"


def trial_error(step: PackedStep, tokens: Sequence[int]) -> tuple[float, str]:
    """The step's largest relative error, and of what: the loss, or the gradient of one kind of weight."""

    def run(sequences: list[Example]) -> Tensor:
        step.decoder.keep_gradients()
        (batch,) = pack(sequences, sum(sequence.num_targets for sequence in sequences), sum(_TRIAL_LENGTHS))
        return step.run(batch.to(step.model.device))

    return _compare(step, tokens, run)


def rounding_noise(step: PackedStep, tokens: Sequence[int]) -> float:
    """The stock model's own error if its embeddings are off by one rounding. Some models magnify that a lot."""

    def disturb(_: Any, __: Any, output: Tensor) -> Tensor:
        signs = torch.randint(2, output.shape, generator=torch.Generator().manual_seed(0)).to(output) * 2 - 1
        return output * (1 + signs * torch.finfo(output.dtype).eps)

    def run(sequences: list[Example]) -> Tensor:
        with step.model.get_input_embeddings().register_forward_hook(disturb):
            loss = _stock_loss(step, sequences)
        loss.backward()
        return loss

    return _compare(step, tokens, run)[0]


def _compare(step: PackedStep, tokens: Sequence[int], run: Callable[[list[Example]], Tensor]) -> tuple[float, str]:
    """A second copy of the gradients may not fit, so `run` adds its own to the negative of the stock model's."""
    model, source, sequences = step.model, cycle(tokens), []
    for length in _TRIAL_LENGTHS:
        weights = [float(min(at - 1, length - 1 - at) < _TRIAL_TARGETS) for at in range(length)]
        sequences.append(Example(list(islice(source, length)), weights))
    model.zero_grad()
    try:
        expected = _stock_loss(step, sequences)
        (-expected).backward()
        sizes = _gradient_norms(model)
        loss, differences = run(sequences), _gradient_norms(model)
    finally:
        model.zero_grad()
    # A gradient that is next to nothing, such as that of the keys' bias, is all rounding.
    floor = 0.05 * math.hypot(*sizes.values()) + 1e-12
    errors = {f"gradient of {name}": size / (sizes.get(name, 0) + floor) for name, size in differences.items()}
    errors["loss"] = abs(loss.item() - expected.item()) / (abs(expected.item()) + 0.1)
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    return errors[worst], worst


def _stock_loss(step: PackedStep, sequences: Sequence[Example]) -> Tensor:
    base, width = unwrap_peft(step.model), max(_TRIAL_LENGTHS)

    def padded(rows: list[list[Any]]) -> Tensor:
        return torch.tensor([row + [0] * (width - len(row)) for row in rows], device=base.device)

    tokens, weights = padded([one.input_ids for one in sequences]), padded([one.weights for one in sequences])
    mask = padded([[1] * len(one.input_ids) for one in sequences])
    routers = {"output_router_logits": True} if step.router_aux_loss_coef else {}
    in_bf16 = base.device.type == "cuda" and base.dtype == torch.bfloat16
    of_decoder: dict[str, Any] = {}  # Not every model passes its routers' logits on.
    with (
        without_cudnn(),
        _recomputing_merges(base),
        torch.autocast("cuda", torch.bfloat16, enabled=in_bf16, cache_enabled=False),
        text_decoder(base).register_forward_hook(lambda _, __, output: of_decoder.update(output)),
    ):
        output = base(input_ids=tokens, attention_mask=mask, use_cache=False, **routers)
    logits = output.logits[:, :-1].float() / step.loss.temperature
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])
    loss = step.loss(logprobs.flatten(), weights[:, 1:].flatten() / weights[:, 1:].sum())
    if router_logits := of_decoder.get("router_logits"):
        return loss + step.router_aux_loss_coef * router_loss(router_logits, mask, base.config)
    return loss


@contextmanager
def _recomputing_merges(model: PreTrainedModel) -> Iterator[None]:
    """PEFT would keep a merged copy of every layer's experts until the backward pass: nearly a second model."""
    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    with ExitStack() as stack:
        for outermost in set(wrappers) - {wrapper.base_layer for wrapper in wrappers}:
            outermost.forward = partial(checkpoint, outermost.forward, use_reentrant=False)
            stack.callback(delattr, outermost, "forward")
        yield


def _gradient_norms(model: Model) -> dict[str, float]:
    """Of each kind of weight, over all layers."""
    named = {name: p.grad for name, p in unwrap_peft(model).named_parameters() if p.grad is not None}
    norms = torch.stack(torch._foreach_norm(list(named.values()), 2, torch.float32)).tolist()
    by_kind: dict[str, float] = {}
    for name, norm in zip(named, norms, strict=True):
        kind = re.sub(r"\.\d+\.", ".*.", name)
        by_kind[kind] = math.hypot(by_kind.get(kind, 0), norm)
    return by_kind


def _names_its_window(decoder: PreTrainedModel) -> bool:
    """Whether the attention function is told of a sliding window. Some models have it only in their mask."""
    code = inspect.getmodule(type(decoder))
    if code and hasattr(code, "create_sliding_window_causal_mask"):
        return "sliding_window=" in inspect.getsource(code)
    return decoder._supports_flash_attn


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
