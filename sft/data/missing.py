"""Finding a mistyped path at once, before the libraries that would read it take seconds to import."""

from pathlib import Path

from sft.data.readers.sources import is_hub_dataset, missing_dataset
from sft.errors import InputError
from sft.settings import ModelSettings
from sft.settings.blocks import all_blocks
from sft.settings.export import is_gguf


def check_inputs_exist(settings: ModelSettings) -> None:
    """The datasets, the model, the chat template and the scorers' files. What may be a Hub id is not looked up."""
    flags = vars(settings)
    blocks = [block for _, block in all_blocks(flags)]
    for source in (block["path"] for block in blocks):
        file = Path(source.partition("::")[0])
        if not (Path(source).exists() or file.exists() or is_hub_dataset(source)):
            raise missing_dataset(file)
    model = settings.model
    if model.startswith((".", "/")) and not is_gguf(model) and not Path(model).is_dir():
        raise InputError(f"--model {model} is not a folder. Name a model's folder or a Hub id.")
    if (adapter := flags.get("adapter")) in ("lora", "qlora") and not Path(adapter).is_dir():
        raise InputError(f"--adapter names an existing adapter. To train a new one, use --{adapter} RANK instead.")
    if (template := settings.chat_template) and template.isidentifier() and not Path(template).exists():
        raise InputError(f"--chat_template: There is no file {template}. Give a Jinja file, or use the model's own.")
    named = [("model", model if is_gguf(model) else None), ("chat_template", settings.chat_template)]
    for own in (flags, *blocks):
        sources = (spec.strip().rpartition(":")[0] for spec in own.get("score", "").split(","))
        named += [("score", source) for source in sources if source.endswith(".py")]
    for flag, name in named:
        if name and not (file := Path(name).expanduser().absolute()).exists():
            raise InputError(f"--{flag}: There is no file {file}. Check the path.")
