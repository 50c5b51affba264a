"""Everything about a model but its weights: config, tokenizer and stop tokens."""

import copy
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from sft.data.chat.template_patches import patch_defaults
from sft.data.vision import ImageProcessor
from sft.errors import InputError, one_line, suggestion
from sft.model.adapter import QUANTIZATION_FILE, SavedAdapter, find_base, is_trained_by_flags
from sft.model.added_tokens import AddedTokens, add_tokens
from sft.model.revision import Repo, split_revision
from sft.run.adapter import CONFIG_FILE
from sft.run.folder import RunFolder
from sft.run.inherit import best_if_run, locate_model
from sft.settings import ModelSettings, Settings
from sft.settings.base import flags_where

logger = logging.getLogger(__name__)

_UNLIMITED = 2**31


@dataclass(frozen=True)
class ModelInfo:
    base: str
    """The Hub id or folder of the weights. For an adapter, of its base model."""
    base_commit: str | None
    adapter: SavedAdapter | None
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    template_hash: str
    """A plus and the hash of `--chat_template`, or nothing."""
    format_1_revision: str
    """What the first release recorded for this model. It may be another model's too."""
    keeps_format_1_revision: bool
    added_tokens: AddedTokens | None = None
    """`config` and `tokenizer` count them, and the weights do not."""

    def with_tokens(self, tokens: Sequence[str]) -> "ModelInfo":
        if not tokens:
            return self
        config = copy.deepcopy(self.config)
        tokenizer, added = add_tokens(tokens, self.tokenizer, config)
        return replace(self, config=config, tokenizer=tokenizer, added_tokens=added)

    @cached_property
    def revision(self) -> str:
        """See `sft.model.revision`. For a folder, this reads all the weights."""
        if self.keeps_format_1_revision:
            return self.format_1_revision
        adapter = f"{self.adapter.repo.revision()}@" if self.adapter else ""
        return adapter + Repo(self.base, self.base_commit).revision() + self.template_hash


def load_model_info(settings: ModelSettings, revision: str | None = None) -> ModelInfo:
    """Read the small files of `--model`. `revision` is what an earlier call gave, to which Hub models are pinned."""
    name = settings.model
    if Path(name).is_file() or (name.startswith((".", "/")) and not Path(name).is_dir()):
        raise InputError(f"--model {name} is not a folder. Name a model's folder or a Hub id.")
    try:
        adapter, base = _find_repos(settings, revision)
        config = AutoConfig.from_pretrained(
            base.name, revision=base.commit, trust_remote_code=settings.trust_remote_code
        )
        tokenizer_repo = adapter if adapter and adapter.find("tokenizer_config.json") else base
        tokenizer = AutoTokenizer.from_pretrained(
            tokenizer_repo.name,
            revision=tokenizer_repo.commit,
            trust_remote_code=settings.trust_remote_code,
            mistral_format=False,  # vLLM installs mistral-common, whose tokenizers have no chat template.
        )
        if takes_images(config):
            _use_processor_template(tokenizer, tokenizer_repo)
        # The first release knew a Hub adapter by its base model's commit alone.
        format_1_revision = str(base.commit) if adapter and adapter.commit else (adapter or base).format_1_revision()
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"Cannot load --model {name} ({one_line(error):.300}). {_describe_missing_folder(Path(name))}Check the "
            "name, HF_TOKEN if it is gated, and --trust_remote_code if it brings its own code."
        ) from error
    generation = text_config = config.get_text_config()
    with suppress(OSError):  # Not every model has a generation_config.json.
        generation = GenerationConfig.from_pretrained(base.name, revision=base.commit)
    if settings.yarn_factor:
        _apply_yarn(text_config, settings.yarn_factor, settings.yarn_original_length)
        tokenizer.model_max_length = max(tokenizer.model_max_length, context_length(config))
    template_hash = ""
    if settings.chat_template:
        tokenizer.chat_template = _read_template(Path(settings.chat_template))
        template_hash = "+" + hashlib.sha256(tokenizer.chat_template.encode()).hexdigest()[:16]
    if settings.template_args:
        _set_template_defaults(tokenizer, settings.template_args)
    is_format_1 = revision == format_1_revision + template_hash
    saved_adapter = None
    if adapter:
        trained = locate_model(adapter.name)
        in_4_bits = bool(trained.flags.get("qlora") or adapter.find(QUANTIZATION_FILE)) and not is_format_1
        saved_adapter = SavedAdapter(adapter, text_config.vocab_size, in_4_bits, merges_in_place=is_format_1)
        keeps_size = is_format_1 or (is_trained_by_flags(trained) and not trained.flags.get("add_tokens"))
        if tokenizer_repo is adapter and not keeps_size:  # As AutoPeftModel does.
            text_config.vocab_size = max(text_config.vocab_size, len(tokenizer))
    replace_pad_token_without_embedding(tokenizer, config)
    return ModelInfo(
        base=base.name,
        base_commit=base.commit,
        adapter=saved_adapter,
        config=config,
        tokenizer=tokenizer,
        stop_ids=stop_ids_of(generation),
        template_hash=template_hash,
        format_1_revision=format_1_revision + template_hash,
        keeps_format_1_revision=is_format_1,
    )


def load_run_model_info(settings: Settings, run: RunFolder) -> tuple[Settings, ModelInfo]:
    """Of the model that the run began with, at that revision. The settings get the run's flags for it."""
    record = run.read_record()
    assert record
    flags = {name: record.settings.get(name) for name in ("model", *flags_where(Settings, patches_base_model=True))}
    flags |= record.adapter_settings.model_dump()
    settings = settings.model_copy(update=flags | {"output_dir": str(run.path)})
    if run.base.is_dir():
        info = load_model_info(settings.model_copy(update={"model": str(run.base)}))
        is_same = info.template_hash == split_revision(record.revisions.model)[2]
    else:
        info = load_model_info(settings, record.revisions.model)
        is_same = info.revision == record.revisions.model
    if not is_same:
        raise InputError(f"{settings.model} has changed since {run.path} was trained on it. Restore it.")
    return settings, info.with_tokens(settings.add_tokens)


def vocab_size_of(config: PreTrainedConfig) -> int:
    """The rows of the embeddings. A tokenizer may have more tokens than that."""
    return getattr(config.get_text_config(), "vocab_size", None) or _UNLIMITED


def replace_pad_token_without_embedding(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Padding is masked, so any token will do. The trainer also writes its id to the config, which must then load."""
    vocab_size = vocab_size_of(config)
    if (tokenizer.pad_token_id or 0) >= vocab_size:
        logger.info("The pad token %r has no embedding, so the end token pads.", tokenizer.pad_token)
        tokenizer.pad_token = tokenizer.eos_token
    for part in (config, config.get_text_config()):
        if (getattr(part, "pad_token_id", None) or 0) >= vocab_size:
            part.pad_token_id = None


def image_processor_of(model: ModelInfo) -> ImageProcessor | None:
    return ImageProcessor(model.base, model.base_commit, model.config) if takes_images(model.config) else None


def takes_images(config: PreTrainedConfig) -> bool:
    known = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return known and not getattr(config, "is_encoder_decoder", False)


def stop_ids_of(config: PreTrainedConfig) -> list[int]:
    ids = getattr(config, "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or [])


def context_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED


def _describe_missing_folder(path: Path) -> str:
    """A mistyped `runs/first` has the form of a Hub id."""
    if path.exists() or not path.parent.is_dir():
        return ""
    guess = suggestion(str(path), [str(other) for other in path.parent.glob("*/")], cutoff=0.8)
    return f"There is no such folder, so it was taken for a Hub id.{guess} "


def _find_repos(settings: ModelSettings, revision: str | None) -> tuple[Repo | None, Repo]:
    """The adapter, if `--model` is one, and the weights."""
    name, (adapter_commit, base_commit, _) = best_if_run(settings.model), split_revision(revision)
    if not Repo(name, adapter_commit).find(CONFIG_FILE):
        return None, Repo.pinned(name, base_commit, "config.json")
    adapter = Repo.pinned(name, adapter_commit, CONFIG_FILE)
    return adapter, find_base(adapter, settings, base_commit if adapter_commit or adapter.commit else None)


def _use_processor_template(tokenizer: PreTrainedTokenizerBase, repo: Repo) -> None:
    """Older models keep it in a file of its own, and their tokenizer's, if any, may not print images."""
    if not repo.find("chat_template.jinja") and (path := repo.find("chat_template.json")):
        tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read --chat_template {path} ({one_line(error)}). Name a UTF-8 file.") from None
    if "messages" not in template or path.suffix.lower() == ".json":
        raise InputError(f"--chat_template {path} is no chat template. Name a Jinja file that prints `messages`.")
    return template


def _set_template_defaults(tokenizer: PreTrainedTokenizerBase, arguments: dict[str, Any]) -> None:
    given = tokenizer.chat_template or ""
    templates = given if isinstance(given, dict) else {"default": given}  # Some have a second one for tools.
    words = set(re.findall(r"\w+", " ".join(templates.values())))
    if unread := [name for name in arguments if name not in words]:
        nearest = suggestion(unread[0], words)
        raise InputError(
            f"--template_args: the chat template never reads {unread[0]!r}.{nearest} Correct or remove it."
        )
    changed = {name: patch_defaults(template, arguments) for name, template in templates.items()}
    tokenizer.chat_template = changed if isinstance(given, dict) else changed["default"]


def _apply_yarn(config: PreTrainedConfig, factor: float, original: int | None) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("default", "yarn"):
        raise InputError("--yarn_factor needs a model with plain rotary positions, and this is not one. Remove it.")
    original = original or rope.get("original_max_position_embeddings") or config.max_position_embeddings
    config.rope_parameters = rope | {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
    }
    config.max_position_embeddings = int(factor * original)
