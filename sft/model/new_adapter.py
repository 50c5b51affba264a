"""The adapter that a run trains: a new one from the flags, or the one that `--adapter` names."""

import json
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import load_peft_weights
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sft.errors import InputError, one_line
from sft.model.adapter import read_adapter_config, saved_vocab_size
from sft.model.lora import Model, adapter_parameters, has_adapter, set_adapter_weights, unwrap_peft
from sft.model.revision import Repo
from sft.model.targets import choose_targets, expert_weights, short_names
from sft.settings.adapter import AdapterSettings

_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def add_adapter(model: PreTrainedModel, settings: AdapterSettings, token_ids: Sequence[int] = ()) -> Model:
    """The model with a new adapter, which also trains the embeddings of `token_ids`. Without a rank, the model."""
    if not (rank := settings.lora or settings.qlora):
        return model
    config = LoraConfig(
        r=rank,
        lora_alpha=settings.lora_alpha or 2 * rank,
        lora_dropout=settings.lora_dropout or 0.0,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
        task_type="CAUSAL_LM",
        **choose_targets(model, settings, token_ids),
    )
    try:
        return _inject(model, config)
    except (TypeError, ValueError) as error:
        if config.target_parameters and (config.use_dora or config.lora_dropout):
            raise InputError(
                f"PEFT cannot adapt experts with {'--use_dora' if config.use_dora else '--lora_dropout'}. Remove it, "
                "or leave the experts out, as with --lora_target_modules q_proj,k_proj,v_proj,o_proj."
            ) from None
        raise InputError(f"PEFT cannot make this adapter ({one_line(error):.300}). Change its options.") from error


def add_saved_adapter(
    model: PreTrainedModel, folder: Path, token_ids: Sequence[int], tokenizer: PreTrainedTokenizerBase
) -> PeftModel:
    """The model with the adapter in `folder`, to train further."""
    config, weights = read_adapter_config(Repo(str(folder))), load_peft_weights(str(folder), device="cpu")
    if not isinstance(config, LoraConfig) or config.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
        raise _cannot_continue(folder, "it is not LoRA on an unchanged base model")
    if not config.modules_to_save and saved_vocab_size(model, weights):
        raise _cannot_continue(folder, "it replaces the base model's embeddings")
    rows = config.trainable_token_indices or []
    trained = {row for each in (rows.values() if isinstance(rows, dict) else [rows]) for row in each}
    trains_tables = saved_vocab_size(model, weights) is not None
    if (
        any(row >= len(tokenizer) for row in trained)
        or not (trains_tables or trained.issuperset(token_ids))
        or ((trained or trains_tables) and not _has_tokens_of(folder, tokenizer))
    ):
        raise InputError(
            f"{folder} was trained with other tokens. Give the --add_tokens that it had, in that order, and no others."
        )
    config.inference_mode, config.task_type, config.base_model_name_or_path = False, "CAUSAL_LM", None
    config.revision = None
    try:
        adapted = _inject(model, config)
    except (TypeError, ValueError) as error:
        raise InputError(f"{folder} does not fit --model ({one_line(error):.200}). Name its base model.") from error
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise _cannot_continue(folder, "TRL does not train LoRA on the LM head")
    with warnings.catch_warnings(action="ignore"):  # On the meta device, torch warns that nothing is copied.
        set_adapter_weights(adapted, weights, str(folder))
    return adapted


def check_qlora_has_no_experts(model: Model, resumes: bool) -> None:
    """A run that `resumes` was begun when QLoRA left the experts as they are, in 16 bits."""
    if expert_weights(unwrap_peft(model)) and (model.active_peft_config.target_parameters or not resumes):
        raise InputError(
            "--qlora cannot train this mixture of experts, because bitsandbytes does not quantize experts. Use --lora."
        )


def describe_trained_weights(model: Model) -> str:
    total = sum(parameter.numel() for parameter in model.parameters())
    if not has_adapter(model):
        return f"All {total:,} weights train."
    config, trained = model.active_peft_config, sum(parameter.numel() for parameter in adapter_parameters(model))
    kind = " with ".join(["DoRA" if config.use_dora else "LoRA", *(["rsLoRA's scale"] if config.use_rslora else [])])
    targets = [
        f"{name.removesuffix('.base_layer')}.{module.parameter_name}" if isinstance(module, ParamWrapper) else name
        for name, module in model.named_modules()
        if isinstance(module, LoraLayer)
    ]
    parts = [f"rank {config.r}, alpha {config.lora_alpha}, dropout {config.lora_dropout:g}"]
    parts.append(f"on {', '.join(short_names(targets))}")
    if config.modules_to_save:
        parts.append(f"all of {', '.join(short_names(config.modules_to_save))}")
    if rows := config.trainable_token_indices:
        count = max(map(len, rows.values())) if isinstance(rows, dict) else len(rows)
        parts.append(f"the embeddings of {count} token{'s' if count > 1 else ''}")
    return f"Adapter: {kind}, {'; '.join(parts)}. {trained:,} of {total:,} weights train ({trained / total:.2%})."


def _has_tokens_of(folder: Path, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokens that were added to the folder's tokenizer, if it has one, have the same ids in this one."""
    if not (file := folder / "tokenizer.json").exists():
        return True
    try:
        added = {token["content"]: token["id"] for token in json.loads(file.read_bytes())["added_tokens"]}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} cannot be read ({one_line(error):.200}). Restore it.") from None
    return added.items() <= tokenizer.get_vocab().items()


def _inject(model: PreTrainedModel, config: LoraConfig) -> PeftModel:
    adapted = get_peft_model(model, config)
    # PEFT would save resized embeddings whole. The adapter holds every row that the base model lacks.
    adapted.save_pretrained = partial(adapted.save_pretrained, save_embedding_layers=False)
    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        vars(head)["bias"] = head.original_module.bias  # TRL's loss reads it, and PEFT passes on only the weight.
    return adapted


def _cannot_continue(folder: Path, reason: str) -> InputError:
    return InputError(
        f"{folder} cannot be trained further, because {reason}. Give it as --model, to merge it and train on top."
    )
