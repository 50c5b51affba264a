"""A step's adapter alone, as a folder that PEFT and vLLM load on top of its base model."""

import json
import logging
import shutil
from pathlib import Path

from sft import files
from sft.errors import InputError
from sft.export.source import Source
from sft.model.adapter import QUANTIZATION_FILE, find_base
from sft.model.info import ModelInfo, load_model_info
from sft.model.load import nf4_config, training_dtype
from sft.model.prompting import InferenceRenderers, set_default_system_prompt
from sft.model.revision import Repo
from sft.run.adapter import CONFIG_FILE
from sft.settings import ModelSettings, resolve
from sft.settings.base import flags_where

logger = logging.getLogger(__name__)

_NOT_IN_VLLM = ("use_dora", "modules_to_save", "trainable_token_indices")


def write_adapter(source: Source, folder: Path) -> ModelInfo:
    """With the tokenizer, chat template and stop tokens that the step was scored with."""
    checkpoint, flags = source.run.checkpoint(source.step), source.record.settings
    logger.info("Exporting the adapter of step %d, from %s.", source.step, checkpoint)
    patches = {name: flags[name] for name in flags_where(ModelSettings, patches_base_model=True) if flags.get(name)}
    if patches and not source.run.base.is_dir():
        raise InputError(f"No base model holds the --yarn_factor of {source.run.path}. Use --format merged.")
    base = find_base(Repo(str(checkpoint)), resolve(ModelSettings, {"model": checkpoint, **patches}), None)
    source.copy_to(folder, "config.json", "model*.safetensors*", "README.md", "adapter_*", "*.py")
    for weights in checkpoint.glob("adapter_model.*"):
        shutil.copyfile(weights, folder / weights.name)
    name = base.name if base.commit else str(Path(base.name).resolve())
    config = json.loads((checkpoint / CONFIG_FILE).read_bytes())
    files.write_json(folder / CONFIG_FILE, config | {"base_model_name_or_path": name, "revision": base.commit})
    if not base.commit:
        logger.info("The adapter needs its base model, which it names as the folder %s.", name)
    if flags.get("qlora"):
        nf4_config(training_dtype()).to_json_file(folder / QUANTIZATION_FILE)
        logger.info("It was scored on that model in 4 bits. To load it so, give transformers %s.", QUANTIZATION_FILE)
    if flags.get("qlora") or any(map(config.get, _NOT_IN_VLLM)):
        logger.info("vLLM cannot serve this adapter as it was scored. For vLLM, export it with --format merged.")
    info = load_model_info(resolve(ModelSettings, {"model": folder, "trust_remote_code": source.trust_remote_code}))
    if flags.get("system") is not None:  # The first release saved its runs without it.
        set_default_system_prompt(flags["system"], InferenceRenderers(info).renderer(), folder)
    return info
