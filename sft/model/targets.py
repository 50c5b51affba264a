"""Which of a model's weights an adapter trains, from the names that the user gives or by default."""

import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sft.errors import InputError, suggestion
from sft.settings.adapter import ALL_LINEAR, AdapterSettings

_NOT_ADAPTED = {"llama4": ["router"], "llama4_text": ["router"], "nemotron_h": ["out_proj"]}
"""By model type, what `all-linear` would fail on. Llama 4's router returns two tensors."""
_ROUTER = re.compile(r"\.(router(\..*)?|gate|shared_expert_gate)$")
_LAYER = re.compile(r".*?\.\d+\.")
_UNFUSED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
"""What checkpoints, and so other tools' configs, call the experts' weights."""


def choose_targets(model: PreTrainedModel, settings: AdapterSettings, token_ids: Sequence[int]) -> dict[str, Any]:
    """Those fields of `LoraConfig` that say what trains. The embeddings' rows of `token_ids` do."""
    saved = _modules_to_save(model, settings)
    tables = _embedding_tables(model)
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    stays_tied = is_tied and any(name in saved for name in tables)
    rows = [] if stays_tied else [name for name in tables[: 1 if is_tied else 2] if name not in saved]
    fields = {
        "modules_to_save": list(settings.lora_modules_to_save) or None,
        "ensure_weight_tying": stays_tied,
        "trainable_token_indices": {name: list(token_ids) for name in rows if token_ids} or None,
    }
    excluded = _NOT_ADAPTED.get(model.config.model_type)
    if settings.lora_target_modules == ALL_LINEAR:
        return fields | {"target_modules": ALL_LINEAR[0], "exclude_modules": excluded}

    inside_saved = tuple(f"{name}." for name in saved)
    layers = [name for name in linear_layers(model) if name.rpartition(".")[2] not in (excluded or ())]
    layers = [name for name in layers if not f"{name}.".startswith(inside_saved) and not _is_mamba_output(model, name)]
    experts = [name for name in expert_weights(model) if not name.startswith(inside_saved)]
    if settings.lora_target_modules:
        chosen = _named(settings.lora_target_modules, layers, experts)
    else:
        decoder = _decoder_prefix(model)
        chosen = {name for name in [*layers, *experts] if name.startswith(decoder) and not _ROUTER.search(name)}
    if not chosen:
        raise InputError("No layer is left for the adapter. Name fewer --lora_modules_to_save, or train all weights.")
    return fields | {
        "target_modules": _suffixes(chosen.intersection(layers), [name for name, _ in model.named_modules()]),
        "target_parameters": _suffixes(chosen.intersection(experts), experts) or None,
    }


def linear_layers(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """All but the LM head and an adapter's own."""
    head = set(model.get_output_embeddings().modules())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module not in head and ".lora_" not in name
    }


def layers_in_4_bits(model: PreTrainedModel) -> dict[str, Any]:
    """Those that bitsandbytes replaces under `--qlora`, whether they are adapted or not."""
    plain = ("Linear", "Conv1D", "Linear4bit")
    return {name: module for name, module in linear_layers(model).items() if type(module).__name__ in plain}


def expert_weights(model: PreTrainedModel) -> list[str]:
    """transformers stacks a layer's routed experts in one tensor, which is not a linear layer."""
    return [name for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]


def short_names(names: Iterable[str]) -> list[str]:
    """As a user would name them."""
    return sorted({".".join(name.split(".")[-2 if ".experts." in f".{name}" else -1 :]) for name in names})


def _is_mamba_output(model: PreTrainedModel, name: str) -> bool:
    """Mamba's kernels read that layer's weight and bypass its `forward`, so an adapter on it would never train."""
    parent, _, layer = name.rpartition(".")
    return layer == "out_proj" and all(hasattr(model.get_submodule(parent), part) for part in ("A_log", "D"))


def _named(targets: Sequence[str], layers: Sequence[str], experts: Sequence[str]) -> set[str]:
    """As in PEFT, a target is the end of a name. It may also hold wildcards."""
    spellings = {name: [name] for name in layers}
    for name in experts:
        module, _, weight = name.rpartition(".")
        spellings[name] = [name, module, *(f"{module}.{other}" for other in _UNFUSED_NAMES.get(weight, ()))]
    matches = {
        target: {name for name in spellings if any(fnmatchcase(f".{one}", f"*.{target}") for one in spellings[name])}
        for target in targets
    }
    if unmatched := [target for target in targets if not matches[target]]:
        known = short_names(spellings)
        raise InputError(
            f"--lora_target_modules: no layer that can be adapted is named {' or '.join(unmatched)}."
            f"{suggestion(unmatched[0], known)} This model has {', '.join(known)}. "
            "To train the embeddings or the LM head, use --lora_modules_to_save."
        )
    return set().union(*matches.values())


def _modules_to_save(model: PreTrainedModel, settings: AdapterSettings) -> list[str]:
    """PEFT takes every module whose name ends so, even inside a word: `norm` takes `input_layernorm`."""
    modules = {name: module for name, module in model.named_modules() if name and list(module.parameters())}
    wanted = settings.lora_modules_to_save
    if unmatched := [end for end in wanted if not any(name.endswith(end) for name in modules)]:
        known = short_names(name for name, module in modules.items() if list(module.parameters(recurse=False)))
        raise InputError(
            f"--lora_modules_to_save: no module with weights is named {' or '.join(unmatched)}."
            f"{suggestion(unmatched[0], known)} This model has {', '.join(known)}."
        )
    saved = [name for name in modules if name.endswith(wanted)]
    quantized = set(layers_in_4_bits(model).values()) if settings.qlora else set()
    for name in saved:
        if any(isinstance(part, torch.nn.ModuleList) for part in modules[name].modules()):
            raise InputError(f"--lora_modules_to_save: {name} holds a list of layers. Name modules inside them.")
        if quantized.intersection(modules[name].modules()):
            raise InputError(f"--qlora holds {name} in 4 bits, so it cannot be in --lora_modules_to_save. Use --lora.")
    return saved


def _embedding_tables(model: PreTrainedModel) -> list[str]:
    """The names of the input embeddings and of the LM head."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]


def _decoder_prefix(model: PreTrainedModel) -> str:
    """Of the innermost model that holds the embeddings. Vision and audio towers are outside it."""
    embeddings = model.get_input_embeddings()
    models = [(name, part) for name, part in model.named_modules() if isinstance(part, PreTrainedModel)]
    return [f"{name}." if name else "" for name, part in models if embeddings in part.modules()][-1]


def _suffixes(chosen: Collection[str], every: Sequence[str]) -> list[str]:
    """Names inside a layer, where they take no more than `chosen`. PEFT would read a bare `down_proj` as experts."""
    others = [f".{name}" for name in every if name not in chosen]
    inside = {name: _LAYER.sub("", name, count=1) for name in chosen}
    exact = {end for end in set(inside.values()) if not any(other.endswith(f".{end}") for other in others)}
    return sorted({end if end in exact else name for name, end in inside.items()})
