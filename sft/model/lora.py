"""PEFT adapters on a live model: making them, loading their checkpoints, and merging them out of place."""

import copy
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import load_peft_weights, set_peft_model_state_dict
from peft.utils.other import AuxiliaryTrainingWrapper
from transformers import PreTrainedConfig, PreTrainedModel

from sft.errors import InputError, one_line
from sft.settings import RecipeSettings

Model: TypeAlias = PreTrainedModel | PeftModel
ReadWeight = Callable[[torch.Tensor], torch.Tensor]
"""Gives a weight's values, wherever they are: on its device, offloaded, or sharded over the ranks."""

_SECOND_COPY = re.compile(r"\.(modules_to_save|token_adapter)\.")
"""With resized embeddings PEFT also saves the insides of their wrappers, under names that it does not read back."""
_NOT_ADAPTED = {"llama4": ["router"], "llama4_text": ["router"], "nemotron_h": ["out_proj"]}
"""By model type. Llama 4's router returns two tensors, and Mamba's kernels bypass the output layer's `forward`."""


def lora_config(settings: RecipeSettings, model: PreTrainedConfig) -> LoraConfig | None:
    """None if all weights are trained."""
    if rank := settings.lora or settings.qlora:
        return LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            exclude_modules=_NOT_ADAPTED.get(model.model_type),
            task_type="CAUSAL_LM",
        )
    return None


def add_adapter(model: Model, settings: RecipeSettings) -> Model:
    """The model with a new adapter. Without `--lora` or `--qlora`, the model."""
    if not (config := lora_config(settings, model.config)):
        return model
    adapted = get_peft_model(model, config)
    if settings.qlora and adapted.active_peft_config.target_parameters:
        raise InputError(
            "--qlora cannot train this mixture of experts, because bitsandbytes does not quantize experts. Use --lora."
        )
    return adapted


def cast_adapter(model: Model, dtype: torch.dtype) -> None:
    for parameter in adapter_parameters(model):
        parameter.data = parameter.data.to(dtype)


def has_adapter(model: Model) -> bool:
    return isinstance(model, PeftModel)


def adapter_parameters(model: Model) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad] if has_adapter(model) else []


def is_adapted(module: torch.nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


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
        if not getattr(base, "is_loaded_in_4bit", False) or not all(map(_is_plain_lora, adapted)):
            raise InputError(
                "Only 4-bit bitsandbytes layers under plain LoRA can reach the engine. Train this model unquantized."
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
    return linear and not module.lora_variant and not any(module.lora_bias.values())


def _merge_plain_lora(module: lora.LoraLayer, prefix: str, read: ReadWeight) -> Iterator[tuple[str, torch.Tensor]]:
    """The common case, which needs no copy of the module."""
    unmerged = [name for name in module.active_adapters if name in module.lora_A and name not in module.merged_adapters]
    for name, tensor in merged_tensors(module.get_base_layer(), prefix, read):
        if name == f"{prefix}weight":
            for adapter in unmerged:
                delta = module.get_delta_weight(adapter)
                tensor = (tensor.to(delta.device) + delta).to(tensor.dtype)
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
