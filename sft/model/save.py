"""Writing the model as a folder that transformers and vLLM load."""

import copy
import json
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.dynamic_module_utils import custom_object_save

from sft import files
from sft.data.chat.renderer import CHAT_FEATURES_KEY, Renderer
from sft.data.vision import find_processor_files
from sft.distributed.sharding import class_of
from sft.model.lora import Model, unwrap_peft
from sft.model.weights import Bucket, tied_copies


def save_config_and_tokenizer(model: Model, renderer: Renderer, folder: Path) -> None:
    """All but the weights. The engine starts from this too, so it cannot differ from `best/`."""
    folder.mkdir(parents=True, exist_ok=True)
    base = unwrap_peft(model)
    config = copy.deepcopy(base.config)
    config.architectures = [class_of(base).__name__]
    config.dtype = base.dtype
    vars(config).pop("quantization_config", None)
    for part in (config, config.get_text_config()):
        part.use_cache = True
        if not tied_copies(model):
            part.tie_word_embeddings = False
    if base._auto_class is not None:
        custom_object_save(object.__new__(class_of(base)), folder, config=config)
    config.save_pretrained(folder)
    save_generation_config(model, renderer, folder)
    if renderer.image_processor:
        renderer.image_processor.save(folder)
    elif config.get_text_config() is not config:  # vLLM wants a vision model's processor even for text.
        for path in _processor_files(base.name_or_path):
            shutil.copyfile(path, folder / path.name)
    save_tokenizer(renderer, folder)


def save_generation_config(model: Model, renderer: Renderer, folder: Path) -> None:
    generation = copy.deepcopy(unwrap_peft(model).generation_config)
    generation.update(eos_token_id=renderer.stop_token_ids, use_cache=True, _from_model_config=False)
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        generation.attn_temperature_tuning = True  # vLLM reads Llama 4's setting here, and not in config.json.
    generation.to_json_file(folder / "generation_config.json")


def save_tokenizer(renderer: Renderer, folder: Path) -> None:
    """With what it takes to be prompted as in training, by a server or by a later evaluation."""
    tokenizer = copy.copy(renderer.tokenizer)
    tokenizer.chat_template = renderer.serving_template() or tokenizer.chat_template
    tokenizer.init_kwargs = tokenizer.init_kwargs | {CHAT_FEATURES_KEY: asdict(renderer.features)}
    tokenizer.save_pretrained(folder)


def save_weights(buckets: Iterable[Bucket], folder: Path) -> None:
    """Each bucket becomes one shard."""
    weight_map: dict[str, str] = {}
    size = 0
    for number, bucket in enumerate(buckets, 1):
        shard = f"model-{number:05}.safetensors"
        save_bucket(bucket, folder / shard)
        weight_map |= dict.fromkeys(bucket, shard)
        size += sum(tensor.nbytes for tensor in bucket.values())
    if number == 1:
        (folder / shard).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def save_bucket(bucket: Bucket, path: Path) -> None:
    tensors = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in bucket.items()}
    save_file(tensors, path, metadata={"format": "pt"})


def link_weights(weights: Iterable[Path], folder: Path) -> None:
    """Give `folder` these files without taking more disk. One whose mode is not a new file's is copied."""
    mode = files.new_file_mode(folder)
    for path in weights:
        if stat.S_IMODE(path.stat().st_mode) == mode:
            with suppress(OSError):  # Not every file system has hard links.
                (folder / path.name).hardlink_to(path.resolve())
                continue
        shutil.copyfile(path, folder / path.name)


def read_buckets(folder: Path) -> Iterator[Bucket]:
    return (load_file(path) for path in folder.glob("*.safetensors"))


@cache
def _processor_files(source: str) -> list[Path]:
    return find_processor_files(source)
