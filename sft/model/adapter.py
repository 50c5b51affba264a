"""An adapter that `--model` names: which base model it belongs on, and merging it so as to give PEFT's logits."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftConfig, get_peft_model
from peft.utils import load_peft_weights
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sft.errors import InputError, one_line
from sft.model.lora import is_adapted, set_adapter_weights
from sft.model.revision import Repo, split_revision
from sft.model.targets import layers_in_4_bits
from sft.run.adapter import CONFIG_FILE, WEIGHT_FILES
from sft.run.inherit import ModelRef, locate_model
from sft.settings import ModelSettings
from sft.settings.base import flags_where

QUANTIZATION_FILE = "base_quantization_config.json"
"""In an exported QLoRA adapter, the `BitsAndBytesConfig` of the base model that it was scored on."""


@dataclass(frozen=True)
class SavedAdapter:
    repo: Repo
    base_vocab_size: int
    """The base model's own. `ModelInfo.config` also counts the tokens that the adapter adds."""
    trained_in_4_bits: bool
    merges_in_place: bool
    """The first release also wrote through tied weights. A run that began on such a merge must go on from it."""


def read_adapter_config(adapter: Repo) -> PeftConfig:
    """Refuses an adapter that cannot become plain weights, which are all that an engine takes."""
    try:
        config = PeftConfig.from_pretrained(adapter.name, revision=adapter.commit)
    except (TypeError, ValueError, KeyError) as error:
        raise InputError(f"{adapter.name}/{CONFIG_FILE} cannot be read ({one_line(error):.200}). Restore it.") from None
    if config.task_type not in (None, "CAUSAL_LM"):
        raise InputError(f"{adapter.name} is an adapter for {config.task_type}. Name one for CAUSAL_LM.")
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        raise _not_mergeable(adapter.name, "what it does depends on a token's position")
    return config


def find_base(adapter: Repo, settings: ModelSettings, commit: str | None) -> Repo:
    """The model that the adapter was trained on. `commit` is the one that an earlier call found on the Hub."""
    config, trained = read_adapter_config(adapter), locate_model(adapter.name)
    for flag in sorted(flags_where(ModelSettings, patches_base_model=True)):
        if (value := trained.flags.get(flag)) not in (None, getattr(settings, flag)):
            raise InputError(f"{adapter.name} was trained with --{flag} {value}. Add that, or use its run's best/.")
    name, recorded = config.base_model_name_or_path, None
    if trained.run and is_trained_by_flags(trained):
        if trained.run.base.is_dir():
            return Repo(str(trained.run.base))
        recorded = split_revision(trained.run.revisions().model)[1]
        if not Path(name).is_dir():  # The model may have moved together with the run.
            name = trained.flags["model"]
    if not name or (name.startswith((".", "/")) and not Path(name).is_dir()):
        raise InputError(
            f"{adapter.name} is an adapter for {name or 'no named model'}, which is not here. "
            f"Set base_model_name_or_path in its {CONFIG_FILE}."
        )
    revision = commit or recorded or config.revision
    if Repo(name, revision).find(CONFIG_FILE):
        raise InputError(
            f"{adapter.name} was trained on top of another adapter. Use its run's best/, which holds both."
        )
    base = Repo.pinned(name, revision, "config.json")
    if recorded and not base.has_revision(recorded):
        raise InputError(f"{name} has changed since {adapter.name} was trained on it. Restore it, or use best/.")
    return base


def is_trained_by_flags(model: ModelRef) -> bool:
    """Whether it is a checkpoint of `sft train`, whose record says what it was trained on."""
    return model.is_checkpoint and model.record is not None and model.record.has_flags


def merge_saved_adapter(
    base: PreTrainedModel, adapter: SavedAdapter, vocab_size: int, device: torch.device
) -> PreTrainedModel:
    """`vocab_size` counts the adapter's tokens. `device` is where training would round the weights to 4 bits."""
    name, config = adapter.repo.name, read_adapter_config(adapter.repo)
    if not (file := next(filter(None, map(adapter.repo.find, WEIGHT_FILES)), None)):
        raise InputError(f"{name} has no {WEIGHT_FILES[0]}. Use a whole copy.")
    weights = load_peft_weights(str(file.parent), device="cpu")
    _resize_embeddings(base, saved_vocab_size(base, weights) or vocab_size, adapter.base_vocab_size)
    config.inference_mode, config.base_model_name_or_path = False, None
    model = get_peft_model(base, config).eval()
    set_adapter_weights(model, weights, name)
    if adapter.trained_in_4_bits:
        _round_to_4_bits(base, device)
    ties = {} if adapter.merges_in_place else _untie(base)
    try:
        with warnings.catch_warnings():  # `_tie_again` settles that.
            warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
            merged = model.merge_and_unload()
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise _not_mergeable(name, f"{one_line(error):.200}") from error
    _tie_again(merged, ties)
    return merged.requires_grad_(True)


def _not_mergeable(name: str, reason: str) -> InputError:
    return InputError(f"{name} cannot be merged into its base model ({reason}). Use an adapter such as plain LoRA.")


def saved_vocab_size(base: PreTrainedModel, weights: dict[str, torch.Tensor]) -> int | None:
    """PEFT saves embeddings that were resized. They may be padded past the tokenizer's length, or cut down to it."""
    embeddings = (base.get_input_embeddings(), base.get_output_embeddings())
    for name, module in base.named_modules():
        if module in embeddings:
            for key in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
                if (saved := weights.get(f"base_model.model.{name}.{key}")) is not None:
                    return len(saved)
    return None


@torch.no_grad()
def _resize_embeddings(model: PreTrainedModel, size: int, own_size: int) -> None:
    """New rows are the mean of the others, as in transformers but without its noise, so that a load is repeatable."""
    if size in (own_size, len(model.get_input_embeddings().weight)):
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in module.parameters():
            parameter[own_size:] = parameter[:own_size].mean(0, dtype=torch.float32)


def _round_to_4_bits(model: PreTrainedModel, device: torch.device) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for layer in layers_in_4_bits(model).values():
        rows = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        quantized = quantize_4bit(rows.contiguous().to(device), compress_statistics=True, quant_type="nf4")
        rows.copy_(dequantize_4bit(*quantized))
    torch.cuda.empty_cache()


def _untie(base: PreTrainedModel) -> dict[str, str]:
    """Give each adapted layer its own weights, or a merge would also change those that share them. Returns the ties."""
    users: dict[torch.Tensor, int] = {}
    for _, parameter in base.named_parameters(remove_duplicate=False):
        users[parameter] = users.get(parameter, 0) + 1
    for module in base.modules():
        if is_adapted(module) and hasattr(module, "get_base_layer"):
            layer = module.get_base_layer()
            for name, parameter in list(layer.named_parameters(recurse=False)):
                if users.get(parameter, 1) > 1:
                    setattr(layer, name, torch.nn.Parameter(parameter.detach().clone()))
    return dict(base.all_tied_weights_keys)


def _tie_again(model: PreTrainedModel, ties: dict[str, str]) -> None:
    """Weights that the merge left equal stay tied, so that the model keeps its size."""
    if not ties:
        return
    stay_tied = all(torch.equal(model.get_parameter(name), model.get_parameter(first)) for name, first in ties.items())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = stay_tied
    if stay_tied:
        for name, first in ties.items():
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, model.get_parameter(first))
    else:
        model.all_tied_weights_keys = {}
