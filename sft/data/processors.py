"""Loading a vision-language model's processor, where torchvision may be missing."""

import importlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from sft.errors import InputError, one_line

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def processor_files(source: str, revision: str | None = None) -> list[Path]:
    found = []
    for name in PROCESSOR_FILES:
        with suppress(OSError, ValueError):  # A model has some of them, and one made in memory has none.
            found.append(Path(cached_file(source, name, revision=revision)))
    return found


def load_processor(source: str, revision: str | None, config: Any) -> Any:
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    try:
        _admit_pil_processors()
        kind = PROCESSOR_MAPPING.get(type(config), None)
        loader = _without_video(kind) if kind and "video_processor" in kind.get_attributes() else AutoProcessor
        # A processor's own code would not reach the engine or best/.
        return loader.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, ImportError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"The rows have images, and the processor of {source} cannot be loaded ({one_line(error):.400}). "
            "Install what it lacks, or use a model whose processor is part of transformers."
        ) from error


def _without_video(kind: Any) -> Any:
    """Every video processor needs torchvision, and no row holds a video."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts), "video_processor": None})


def _admit_pil_processors() -> None:
    """transformers 5.17 takes these to need torchvision, because their docstrings mention it."""
    for name in ("Idefics2", "Idefics3", "Ovis2", "SmolVLM"):
        family, name = name.lower(), f"{name}ImageProcessorPil"
        package = importlib.import_module(f"transformers.models.{family}")
        if getattr(getattr(package, name), "is_dummy", False):
            module = importlib.import_module(f"{package.__name__}.image_processing_pil_{family}")
            setattr(package, name, getattr(module, name))
