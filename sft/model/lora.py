"""PEFT adapters on a live model: loading their checkpoints, and merging them out of place."""

import copy
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import load_peft_weights, set_peft_model_state_dict
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper
from transformers import PreTrainedModel

from sft.errors import InputError, one_line

Model: TypeAlias = PreTrainedModel | PeftModel
ReadWeight = Callable[[torch.Tensor], torch.Tensor]
"""Gives a weight's values, wherever they are: on its device, offloaded, or sharded over the ranks."""

_SECOND_COPY = re.compile(r"\.(modules_to_save|token_adapter)\.")
"""With resized embeddings PEFT also saves the insides of their wrappers, under names that it does not read back."""


def cast_adapter(model: Model, dtype: torch.dtype) -> None:
    """As TRL does on a quantized model. DoRA's magnitudes stay in float32, or their updates would be rounded away."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_magnitude_vector" not in name:
            parameter.data = parameter.data.to(dtype)


def has_adapter(model: Model) -> bool:
    return isinstance(model, PeftModel)


def adapter_parameters(model: Model) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad] if has_adapter(model) else []


def is_adapted(module: torch.nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def trains_output_row(model: Model, token: int) -> bool:
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        return token in head.token_adapter.token_indices[model.active_adapter]
    return any(parameter.requires_grad for parameter in head.parameters())


def are_trained_as_one(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    """Whether PEFT keeps two tied modules tied, while it trains them whole or some of their rows."""
    trained = [{p for p in module.parameters() if p.requires_grad} for module in (first, second)]
    return isinstance(first, AuxiliaryTrainingWrapper) and bool(trained[0]) and trained[0] == trained[1]


def unwrap_peft(model: Model) -> PreTrainedModel:
    """The transformers model inside a PEFT one. Its modules still carry the adapters."""
    return model.get_base_model() if has_adapter(model) else model


def set_adapter_base(model: Model, name: str, commit: str | None = None) -> None:
    """Say in the adapter's checkpoints what PEFT must load under it, from any working folder and at any later time."""
    if has_adapter(model) and name:  # A model that was built in memory has no name.
        config = model.active_peft_config
        config.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
        config.revision = commit or config.revision


def load_adapter(model: PeftModel, checkpoint: Path) -> None:
    set_adapter_weights(model, load_peft_weights(str(checkpoint), device="cpu"), str(checkpoint))


def set_adapter_weights(model: PeftModel, weights: dict[str, torch.Tensor], source: str) -> None:
    """PEFT would skip tensors that have no counterpart, without a word."""
    try:
        result = set_peft_model_state_dict(model, weights, adapter_name=model.active_adapter)
    except (KeyError, RuntimeError) as error:  # A module to save is missing, or a shape differs.
        raise _does_not_fit(source, f"{one_line(error):.300}") from error
    absent = set(result.missing_keys)
    loaded = {p for name, p in model.named_parameters(remove_duplicate=False) if name not in absent}
    missing = [name for name, p in model.named_parameters() if p.requires_grad and p not in loaded]
    unexpected = [name for name in result.unexpected_keys if not _SECOND_COPY.search(name)]
    if unmatched := [*unexpected, *missing]:
        raise _does_not_fit(source, f"{len(unmatched)} tensors have no counterpart, such as {unmatched[0]}")


def check_mergeable(model: Model) -> None:
    """Refuse a model whose weights cannot be streamed to an engine, or saved whole in a checkpoint."""
    base = unwrap_peft(model)
    if getattr(base, "is_quantized", False):
        adapted = [module for module in base.modules() if isinstance(module, BaseTunerLayer)]
        adapted = [module for module in adapted if not isinstance(module, TrainableTokensLayer)]
        if not getattr(base, "is_loaded_in_4bit", False) or not all(map(_is_plain_lora, adapted)):
            raise InputError(
                "Only 4-bit bitsandbytes layers under LoRA or DoRA can reach the engine. Train this model unquantized."
            )
    if not has_adapter(model):
        if getattr(model, "_hf_peft_config_loaded", False):
            raise InputError(
                "An adapter from add_adapter() cannot be resumed. Pass peft_config, or use get_peft_model()."
            )
        return
    if model.active_peft_config.is_prompt_learning:
        raise InputError("A learned prompt cannot be merged into the weights. Use an adapter such as LoRA.")
    saved = {tensor.data_ptr() for tensor in _adapter_state(model).values()}
    if lost := [name for name, p in model.named_parameters() if p.requires_grad and p.data_ptr() not in saved]:
        raise InputError(f"{lost[0]} is trained but would be in no checkpoint. Add it to modules_to_save.")


def merged_tensors(module: torch.nn.Module, prefix: str, read: ReadWeight) -> Iterator[tuple[str, torch.Tensor]]:
    """The module's state dict, with adapters merged and 4-bit weights dequantized, both out of place."""
    if _is_plain_lora(module):
        yield from _merge_plain_lora(module, prefix, read)
    elif isinstance(module, ModulesToSaveWrapper) and len(module.active_adapters) == 1:
        yield from merged_tensors(module.modules_to_save[module.active_adapters[0]], prefix, read)
    elif isinstance(module, TrainableTokensWrapper):
        yield from _merge_token_rows(module.token_adapter, prefix, read)
    elif is_adapted(module):
        yield from merged_tensors(_merge_a_copy(module, read), prefix, read)
    elif getattr(module._parameters.get("weight"), "quant_state", None):
        yield from _dequantize(module, prefix, read)
    else:
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, read(tensor.detach())
        for name, child in module._modules.items():
            if child is not None:
                yield from merged_tensors(child, f"{prefix}{name}.", read)


def _does_not_fit(source: str, reason: str) -> InputError:
    return InputError(
        f"The adapter in {source} does not fit its base model: {reason}. "
        "Check base_model_name_or_path and target_modules in adapter_config.json."
    )


def _adapter_state(model: PeftModel) -> dict[str, torch.Tensor]:
    return get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)


def _is_plain_lora(module: lora.LoraLayer) -> bool:
    linear = isinstance(module, lora.LoraLayer) and type(module).__name__ in ("Linear", "Linear4bit")
    if not linear or any(module.lora_bias.values()):
        return False
    # PEFT merges DoRA itself, but it would round a 4-bit layer again.
    return not module.lora_variant or (type(module).__name__ == "Linear4bit" and all(module.use_dora.values()))


def _merge_plain_lora(module: lora.LoraLayer, prefix: str, read: ReadWeight) -> Iterator[tuple[str, torch.Tensor]]:
    """The common case, which needs no copy of the module."""
    unmerged = [name for name in module.active_adapters if name in module.lora_A and name not in module.merged_adapters]
    for name, tensor in merged_tensors(module.get_base_layer(), prefix, read):
        if name == f"{prefix}weight":
            for adapter in unmerged:
                tensor = _add_delta(module, adapter, tensor)
        yield name, tensor


def _add_delta(module: lora.LoraLayer, adapter: str, weight: torch.Tensor) -> torch.Tensor:
    """Inside a generator, its temporaries would stay allocated while the result is being sent."""
    delta = module.get_delta_weight(adapter)
    merged = weight.to(delta.device) + delta
    if module.use_dora[adapter]:
        magnitude = module.lora_magnitude_vector[adapter].weight
        merged = torch.nn.functional.normalize(merged.float()) * magnitude[:, None]
    return merged.to(weight.dtype)


def _merge_token_rows(layer: TrainableTokensLayer, prefix: str, read: ReadWeight) -> Iterator[tuple[str, torch.Tensor]]:
    """What PEFT calls the delta replaces the rows."""
    for name, tensor in merged_tensors(layer.get_base_layer(), prefix, read):
        if name == f"{prefix}weight":
            for adapter in layer.active_adapters:
                rows = layer.trainable_tokens_delta[adapter].detach()
                places = torch.tensor(layer.token_indices[adapter], device=rows.device)
                tensor = tensor.to(rows.device).index_copy(0, places, rows.to(tensor.dtype))
        yield name, tensor


def _merge_a_copy(module: BaseTunerLayer, read: ReadWeight) -> torch.nn.Module:
    """The copy has whole weights on the device, where the live ones may be sharded or offloaded."""
    own = [p for p in module.parameters() if not hasattr(p, "quant_state")]
    copies = {id(p): torch.nn.Parameter(read(p.detach()).to(p.device, copy=True), False) for p in own}
    copied = copy.deepcopy(module, copies)
    if hasattr(copied, "unload_and_optionally_merge_module"):
        return copied.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    copied.merge()
    return copied.get_base_layer()


def _dequantize(module: lora.LoraLayer, prefix: str, read: ReadWeight) -> Iterator[tuple[str, torch.Tensor]]:
    from bitsandbytes.functional import dequantize_4bit

    weight = module.weight
    yield f"{prefix}weight", dequantize_4bit(read(weight.data).to(weight.device), weight.quant_state)
    if module.bias is not None:
        yield f"{prefix}bias", read(module.bias.detach())
